"""The route that joins a door's reader and writer."""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping

from ....chunks import Chunk, Reasoning, Text
from ....errors import ReasonixError
from ....formats.openai_dicts import field
from ....providers.provider import Provider
from ....request import Request
from ....results import Reply
from ....wires.wire import Json
from ...http.error import HTTPError
from ..route import Route, StreamRoute, http_error
from .answer import Writer
from .fields import read_body
from .intake import IGNORED_HEADER, Intake


class Door(Route):
    """Reads a request. What its fields mean depends on the model, so that happens in `fit`."""

    #: The name of the wire that has this door's protocol.
    wire: str
    request: Request

    def __init__(self, body: bytes, headers: Mapping[str, str]) -> None:
        super().__init__(body, headers)
        self._asked = read_body(body)
        self._headers = headers
        self.model = field(self._asked, "model", str, "")

    @abc.abstractmethod
    def read(self, asked: Json, intake: Intake) -> Request:
        """Return the request that `asked` holds, and hand all else in it to `intake`."""

    def fit(self, provider: Provider, allowed_extra: Collection[str]) -> None:
        asked, self._asked = self._asked, {}  # A long stream should not keep a large body twice.
        intake = Intake(self.wire, provider, allowed_extra)
        self.request = intake.fit(self.read(asked, intake))
        if ignored := intake.ignored():
            self.response_headers[IGNORED_HEADER] = ignored


class TurnDoor(Door, StreamRoute):
    """A door that answers with a turn. Its `read` also sets `writer`."""

    writer: Writer

    def __init__(self, body: bytes, headers: Mapping[str, str]) -> None:
        super().__init__(body, headers)
        self.streams = field(self._asked, "stream", bool, False)

    def opened(self) -> bytes:
        return self.writer.opening()

    def chunk(self, chunk: Chunk) -> bytes:
        if isinstance(chunk, Text):
            return self.writer.text(chunk.text)
        return self.writer.reasoning(chunk.text) if isinstance(chunk, Reasoning) else b""

    def done(self, reply: Reply) -> bytes:
        try:
            return self.writer.closing(reply)
        except HTTPError as error:
            return self.writer.failure(error)

    def failed(self, error: ReasonixError) -> bytes:
        return self.writer.failure(http_error(error))

    def answer(self, reply: Reply) -> Json:
        return self.writer.body(reply)
