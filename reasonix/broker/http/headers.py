"""A request's head. http.server reads it with the email package, which is slow, and lenient in ways
that a proxy in front of us may not share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .error import HTTPError, invalid

MAX_HEADERS = 100

_WORD = r"[\w!#$%&'*+.^`|~-]+"
_REQUEST_LINE = re.compile(rf"({_WORD}) +(\S+) +(HTTP/1\.[01])\r?\n", re.ASCII).fullmatch
_HEADER = re.compile(rf"({_WORD}):([^\r\n\0]*)\r?\n", re.ASCII).fullmatch


class Headers(Mapping[str, str]):
    """Names ignore letter case. The values of a name that comes twice are joined by a comma."""

    def __init__(self, values: dict[str, str]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __contains__(self, name: object) -> bool:
        return str(name).lower() in self._values

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name.lower(), default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def read_head(readline: Callable[[], bytes]) -> tuple[str, str, str, Headers]:
    """Return the method, the path, the version of HTTP and the headers."""
    first = readline()
    if not first.strip():  # Some clients end a body with a line break that they do not count.
        first = readline()
    request = _REQUEST_LINE(first.decode("latin-1"))
    if request is None:
        raise invalid("this is not valid HTTP")
    values: dict[str, str] = {}
    for _ in range(MAX_HEADERS + 1):
        line = readline().decode("latin-1")
        if line in ("\r\n", "\n"):
            return request[1], request[2], request[3], Headers(values)
        header = _HEADER(line)
        if header is None:
            raise invalid("this is not valid HTTP")
        name, value = header[1].lower(), header[2].strip(" \t")
        values[name] = f"{values[name]}, {value}" if name in values else value
    raise HTTPError(431, "head_too_large", f"the head has over {MAX_HEADERS} headers")
