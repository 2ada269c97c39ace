"""Asking a server which models it has."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlencode

from ..errors import ProtocolError
from ..formats import jsontext
from ..transport.call import Call
from ..transport.client import Client
from ..wires.decoder import WRONG_SHAPE
from ..wires.error_reader import ErrorReader
from .endpoint import Endpoint
from .reading import Reading

MAX_PAGES = 100

ReadPage = Callable[[Any], tuple[list[Any], Mapping[str, str]]]


class _Page(Reading):
    """Decodes a body that is one JSON document into its text."""

    def __init__(self, errors: ErrorReader) -> None:
        self._errors = errors
        self._texts: list[str] = []
        self.whole = self.ended = False

    def feed(self, events: list[tuple[str, str]]) -> None:
        if events:
            self._texts, self.whole, self.ended = [events[0][1]], True, True

    def feed_rest(self, events: list[tuple[str, str]], clean: bool) -> None:
        self.feed(events if clean else [])

    def take(self) -> list[str]:
        texts, self._texts = self._texts, []
        return texts


def list_models(client: Client, endpoint: Endpoint, read: ReadPage) -> list[str]:
    names: dict[str, None] = {}
    asked: list[Mapping[str, str]] = []
    query: Mapping[str, str] = {}
    while len(asked) < MAX_PAGES and query not in asked:
        asked.append(query)
        text, errors = _get(client, endpoint, f"/models?{urlencode(query)}".rstrip("?"))
        page = _read(text, read)
        if page is None:
            if (jsontext.parse_object(text) or {}).get("error"):
                raise errors.error(text)
            raise ProtocolError(
                f"{endpoint.name} did not send a list of models. Check the base URL."
            )
        names.update(dict.fromkeys(page[0]))
        query = page[1]
        if not query:
            return list(names)
    raise ProtocolError(f"the model list of {endpoint.name} does not end within {MAX_PAGES} pages")


def _get(client: Client, endpoint: Endpoint, path: str) -> tuple[str, ErrorReader]:
    made = []

    def prepare() -> tuple[Call, _Page]:
        call, errors = endpoint.call(path, None)
        made.append(errors)
        return call, _Page(errors)

    return "".join(client.open(prepare, threading.Event())), made[-1]


def _read(text: str, read: ReadPage) -> tuple[list[str], Mapping[str, str]] | None:
    try:
        page = jsontext.parse(text)
        if isinstance(page, dict) and page.get("error"):
            return None
        names, query = read(page)
    except WRONG_SHAPE:
        return None
    return (names, query) if all(isinstance(name, str) for name in names) else None
