"""A response body, as its bytes arrive.

``iter_content`` waits for a full buffer or for the end, so we read from the http.client response
that urllib3 wraps, which is the same in urllib3 1.26 and 2. That also keeps urllib3 from pooling
the connection by itself while a cancel can still reach it.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import re
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .attempt import Attempt
from .framing import NotAnAnswer
from .receiver import Receiver

if TYPE_CHECKING:
    import requests

PIECE = 64 * 1024
MAX_CHUNK_LINE = 4096

_SIZE_LINE = re.compile(rb"(?:\r?\n)?([0-9a-fA-F]{1,15})[ \t]*(?:;[^\n]*)?\r?\n").fullmatch
_TRAILERS = re.compile(rb"(?:[^\r\n]+\r?\n)*\r?\n").match


class Body:
    """Iterates over decoded pieces. It raises if the body stops short of its declared end."""

    def __init__(self, response: requests.Response, attempt: Attempt[Any]) -> None:
        self.status, self.headers = response.status_code, response.headers
        self._response = response
        self._source: Any = getattr(response.raw, "_fp", response.raw)
        self._attempt = attempt
        self._complete = False

    def descriptor(self) -> int | None:
        """Return the socket's descriptor, if a socket is behind this body."""
        with contextlib.suppress(AttributeError, OSError, ValueError):
            return self._source.fileno() if self._is_http() else None
        return None

    def __iter__(self) -> Iterator[bytes]:
        if self._response._content_consumed:  # type: ignore[attr-defined]  # A hook has read it.
            return iter([self._response.content])
        if not hasattr(self._source, "read1"):
            return self._response.iter_content(1)  # Any larger size waits until it is full.
        encoding = self._response.headers.get("Content-Encoding", "").strip().lower()
        if encoding in ("gzip", "x-gzip", "deflate"):
            return inflate(self._pieces())
        if encoding not in ("", "identity", "none", "utf-8"):
            raise NotAnAnswer(f"the body has the encoding {encoding!r:.20}, unasked for")
        return self._pieces()

    def close(self, *, unharmed: bool) -> None:
        """Return the connection to its pool if the whole body was read, else close it."""
        with contextlib.suppress(Exception):  # An adapter's fault must not spoil a whole answer.
            if unharmed and self._complete and self._response.status_code >= 200:
                self._source.close()
                self._response.raw.release_conn()
            else:
                self._response.close()

    def _is_http(self) -> bool:
        return isinstance(self._source, http.client.HTTPResponse)

    def _pieces(self) -> Iterator[bytes]:
        source = self._source
        if hasattr(source, "our_socket") and source.chunked:
            receiver = Receiver(source.our_socket, source.fp, self._attempt)
            yield from dechunk(receiver.read)
            receiver.release()
        else:
            while piece := source.read1(PIECE):
                yield piece
            if self._is_http() and source.length:
                raise EOFError("the body is shorter than its Content-Length")
        self._complete = True


def dechunk(read: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yield all that each `read` of a chunked body brought.

    http.client returns one chunk a call, which costs a trip through the queue for each token.
    """
    data, left = b"\r\n", 0  # So that the first size follows a line's end, as the others do.
    while True:
        more = read(PIECE)
        if not more:
            raise EOFError("the connection closed inside the body")
        data += more
        at, pieces = left, [data[:left]]
        while True:
            start = data.find(b"\n", at + 2, at + MAX_CHUNK_LINE) + 1
            size = _size_in(data[at:start])
            if not size:
                break
            at = start + size
            pieces.append(data[start:at])
        left = max(0, at - len(data))
        if body := b"".join(pieces):
            yield body
        if size == 0 and _TRAILERS(data, start):
            return
        data = data[at:]
        if len(data) > MAX_CHUNK_LINE or (size is None and start):
            raise EOFError("the body's chunked framing is broken")


@functools.lru_cache(maxsize=512)  # A stream's chunks have few sizes.
def _size_in(line: bytes) -> int | None:
    found = _SIZE_LINE(line)
    return int(found[1], 16) if found else None


def inflate(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Decompress in bounded steps, so that a small body cannot fill memory."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    for data in pieces:
        piece = b""
        while data or len(piece) == PIECE:
            if inflater.eof:  # gzip allows one member after another.
                inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                piece = inflater.decompress(data, PIECE)
            except zlib.error:
                raise NotAnAnswer("the body's compression is broken") from None
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if piece:
                yield piece
