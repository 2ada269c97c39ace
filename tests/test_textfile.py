"""Replacing a file whole."""

import os

import pytest

import reasonix
from reasonix import textfile


def test_a_file_that_cannot_be_replaced_loses_neither_version(tmp_path, monkeypatch):
    path = tmp_path / "out.csv"
    path.write_text("old")

    def replace(source, target, replace=os.replace):
        if os.path.basename(target) == path.name:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(reasonix.ReasonixError, match=r"such as Excel.*out\.new-1\.csv"):  # noqa: SIM117
        with textfile.replacing(path) as file:
            file.write("new")
    found = {each.name: each.read_text() for each in tmp_path.iterdir()}
    assert found == {"out.csv": "old", "out.new-1.csv": "new"}


def test_a_folder_is_not_replaced(tmp_path):
    with pytest.raises(reasonix.ConfigError, match="not a regular file"):  # noqa: SIM117
        with textfile.replacing(tmp_path):
            pass
    assert tmp_path.is_dir()
