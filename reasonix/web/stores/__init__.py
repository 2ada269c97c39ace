"""Where runs are kept."""

from __future__ import annotations

import os

from ...checks import database_name
from ...formats.redis import is_url
from .store import Batch, State, Store

__all__ = ["Batch", "State", "Store", "locate", "open_store"]


def locate(where: str | os.PathLike[str]) -> str:
    """Return a URL, or a path that still names the file after a change of directory."""
    name = database_name(where, "a store is the path of an SQLite file, or a redis:// URL")
    return name if is_url(name) else os.path.abspath(os.path.expanduser(name))


def open_store(where: str) -> Store:
    """Return a store for this process, which connects when it is first used."""
    if is_url(where):
        from .redis import RedisStore

        return RedisStore(where)
    from .sqlite import SQLiteStore

    return SQLiteStore(where)
