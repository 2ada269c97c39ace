"""Asking a server which models it has."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlencode

from ..errors import ProtocolError
from ..transport.client import Client
from ..wires.decoder import WRONG_SHAPE
from .documents import Fetched, fetch
from .endpoint import Endpoint

MAX_PAGES = 100

ReadPage = Callable[[Any], tuple[list[Any], Mapping[str, str]]]


def list_models(client: Client, endpoint: Endpoint, read: ReadPage) -> list[str]:
    names: dict[str, None] = {}
    asked: list[Mapping[str, str]] = []
    query: Mapping[str, str] = {}
    while len(asked) < MAX_PAGES and query not in asked:
        asked.append(query)
        path = f"/models?{urlencode(query)}".rstrip("?")
        page, query = _read(fetch(client, endpoint, path, cancel=threading.Event()), read)
        names.update(dict.fromkeys(page))
        if not query:
            return list(names)
    raise ProtocolError(f"the model list of {endpoint.name} does not end within {MAX_PAGES} pages")


def _read(page: Fetched, read: ReadPage) -> tuple[list[str], Mapping[str, str]]:
    page.raise_for_error()
    try:
        names, query = read(page.value)
        if all(isinstance(name, str) for name in names):
            return names, query
    except WRONG_SHAPE:
        pass
    raise ProtocolError(f"{page.errors.name} did not send a list of models. Check the base URL.")
