"""A store whose package is not installed says what to install."""

import sys

import pytest

import reasonix
from reasonix.web import Runs


def test_postgres_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(reasonix.ConfigError, match=r'pip install "reasonix\[postgres\]"'):
        reasonix.Journal("postgresql://127.0.0.1:9/runs")


def test_psycopg_without_libpq_is_not_called_missing(monkeypatch, tmp_path):
    (tmp_path / "psycopg.py").write_text("raise ImportError('no pq wrapper available')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "psycopg", raising=False)
    with pytest.raises(reasonix.ConfigError, match=r'libpq.*pip install "psycopg\[binary\]"'):
        reasonix.Journal("postgresql://127.0.0.1:9/runs")


def test_redis_names_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(reasonix.ConfigError, match="pip install redis"):
        Runs("redis://127.0.0.1:9")
