"""The channel to a server on streamable HTTP: one POST for each message."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Generator, Mapping

from ..config import urls
from ..errors import (
    APIError,
    AuthError,
    CancelledError,
    ConnectError,
    ProtocolError,
    RateLimitError,
    ReasonixError,
    StreamInterruptedError,
)
from ..providers.auth import Key, is_header_value
from ..providers.endpoint import Endpoint
from ..providers.reading import Reading
from ..transport.call import Call, Head
from ..transport.cancel import LinkedEvent
from ..transport.client import Client
from ..transport.framing import Event, Framer, NotAnAnswer, sse
from ..transport.framing.document import Document
from ..transport.policy import Retry, Timeouts
from ..transport.retry import cancelled
from . import rpc
from .rpc import Json
from .threads import in_background

#: Seconds for a message that nobody waits on: a cancel, or the end of a session.
FAREWELL = 2.0
#: How often in a row a broken stream is asked to go on without bringing anything new.
MAX_RESUMES = 3

_SESSION = "Mcp-Session-Id"


def endpoint_at(url: str, headers: Mapping[str, str]) -> Endpoint:
    scheme, host, path, query = urls.split(url)
    return Endpoint(
        f"the MCP server at {host}", f"{scheme}://{host}{path}", query, Key(None), headers
    )


class HttpChannel:
    def __init__(self, endpoint: Endpoint, respond: rpc.Respond) -> None:
        self._endpoint = endpoint
        self._respond = respond
        self._client = Client(Retry(), Timeouts(idle=None, total=None), None)
        self._session: dict[str, str] = {}
        self._closed = threading.Event()
        self._in_progress: set[LinkedEvent] = set()
        self.usable = True

    def request(self, message: Json, headers: Mapping[str, str], stop: threading.Event) -> Json:
        ours = LinkedEvent(stop)
        self._in_progress.add(ours)
        try:
            if self._closed.is_set():
                ours.set()
            return self._exchange(message, headers, ours)
        except CancelledError:
            if stop.is_set():
                raise
            raise ConnectError(f"{self._endpoint.name} was closed.") from None
        finally:
            self._in_progress.discard(ours)

    def _exchange(self, message: Json, headers: Mapping[str, str], stop: threading.Event) -> Json:
        stream, method = _Stream(message["id"]), message["method"]
        # Only a call can act twice. Its answer may be fetched again, but it is never sent again.
        messages = self._open(
            stream, "POST", rpc.encode(message), headers, stop, repeatable=method != "tools/call"
        )
        if method == "initialize" and stream.session:
            self._session = {_SESSION: stream.session}
        try:
            return self._response(stream, messages, headers, stop)
        except APIError as error:  # It refused a resumption or a reply of ours, but may have acted.
            raise StreamInterruptedError(str(error), reason="eof") from None

    def _response(
        self,
        stream: _Stream,
        messages: Generator[Json, None, None],
        headers: Mapping[str, str],
        stop: threading.Event,
    ) -> Json:
        fruitless = 0
        while True:
            before = stream.last_id
            with contextlib.suppress(StreamInterruptedError):
                if response := self._follow(messages, headers, stop):
                    return response
            fruitless = fruitless + 1 if stream.last_id == before else 0
            # The stateless revision, whose requests have this header, cannot resume.
            if not stream.last_id or fruitless >= MAX_RESUMES or "Mcp-Method" in headers:
                said = f"{self._endpoint.name} ended its stream without an answer."
                raise StreamInterruptedError(said, reason="eof")
            if stop.wait(stream.retry):
                raise cancelled(self._endpoint.name)
            resume = {**headers, "Last-Event-ID": stream.last_id}
            messages = self._open(stream, "GET", None, resume, stop)

    def notify(self, message: Json, headers: Mapping[str, str], stop: threading.Event) -> None:
        self._send("POST", rpc.encode(message), headers, stop)

    def abandon(self, notice: Json, headers: Mapping[str, str]) -> None:
        if "Mcp-Method" not in headers:  # On the stateless revision, the closed socket says it.
            in_background(lambda: self.notify(notice, headers, _farewell()))

    def listen(self, headers: Mapping[str, str], stop: threading.Event) -> None:
        opened = LinkedEvent(stop, FAREWELL)

        def hear() -> None:
            try:
                messages = self._open(_Stream(None), "GET", None, headers, self._closed)
            finally:
                opened.set()
            self._follow(messages, headers, self._closed)

        in_background(hear)
        opened.wait()

    def last_words(self) -> str:
        return ""

    def close(self) -> None:
        first = not self._closed.is_set()
        self.usable = False
        self._closed.set()
        for request in self._in_progress.copy():
            request.set()
        if first and self._session:
            with contextlib.suppress(ReasonixError):
                self._send("DELETE", None, {}, _farewell())
        self._client.close()

    def _follow(
        self,
        messages: Generator[Json, None, None],
        headers: Mapping[str, str],
        stop: threading.Event,
    ) -> Json | None:
        with contextlib.closing(messages):
            for message in messages:
                if not rpc.is_request(message):
                    return message
                self.notify(self._respond(message), headers, stop)
        return None

    def _send(
        self, method: str, body: bytes | None, headers: Mapping[str, str], stop: threading.Event
    ) -> None:
        with contextlib.suppress(StreamInterruptedError, ProtocolError):  # The head says it all.
            list(self._open(_Stream(None), method, body, headers, stop))

    def _open(
        self,
        stream: _Stream,
        method: str,
        body: bytes | None,
        headers: Mapping[str, str],
        stop: threading.Event,
        *,
        repeatable: bool = True,
    ) -> Generator[Json, None, None]:
        sent = {"Accept": "application/json, text/event-stream", **self._session, **headers}

        def prepare() -> tuple[Call, _Body]:
            reader = _Body(stream)
            reader.call, _ = self._endpoint.call(
                "", body, sent, method=method, framing=reader.framer, repeatable=repeatable
            )
            return reader.call, reader

        try:
            return self._client.open(prepare, stop)
        except APIError as error:
            if error.status == 404 and _SESSION in sent:
                self.usable = False
                raise rpc.SessionExpired(str(error), status=404) from None
            raise


class _Stream:
    """The answer to the request `wanted`, which may take several bodies."""

    def __init__(self, wanted: object) -> None:
        self.wanted = wanted
        self.session: str | None = None
        self.last_id = ""
        self.retry = 1.0
        self.unasked = 0

    def is_answered_by(self, message: Json) -> bool:
        """An error needs no id: the server may not have read ours."""
        if "method" in message:
            return False
        return message["id"] == self.wanted or (message["id"] is None and "error" in message)


class _Body(Reading):
    """Decodes one body into the server's requests and, last, the response."""

    call: Call
    max_event = rpc.MAX_MESSAGE

    def __init__(self, stream: _Stream) -> None:
        self._stream = stream
        self._parser: sse.Parser | None = None
        self._out: list[Json] = []
        self._response: list[Json] = []
        self.whole = self.ended = False

    def refusal(self, head: Head, body: bytes) -> ReasonixError:
        name, redact, text = self.call.name, self.call.redact, body.decode("utf-8", "replace")
        said = f"{name} answered HTTP {head.status}: {' '.join(redact(text).split())[:500]}."
        if head.status in (401, 403):
            advice = "If it needs a token, pass headers={'Authorization': 'Bearer ...'}."
            return AuthError(f"{said} {advice}", status=head.status)
        if head.status == 429:
            return RateLimitError(said, status=429, retry_after=head.retry_after)
        if head.location:
            target = redact(re.split("[?#]", head.location)[0])[:200]
            said += f" It redirects to {target}; if you trust that, use it as the URL."
        for message in rpc.decode(text):
            if isinstance(message.get("error"), dict):
                return rpc.refused(message["error"], name, redact, head.status)
        return APIError(said, status=head.status, retry_after=head.retry_after)

    def begin(self, head: Head) -> None:
        session = head.headers.get(_SESSION, "")
        self._stream.session = session if is_header_value(session) else None
        if "event-stream" in head.headers.get("Content-Type", "").lower():
            self._parser = sse.Parser(self.max_event)

    def framer(self, max_event: int) -> Framer:
        return self._parser or Document(max_event)

    def feed(self, events: list[Event]) -> None:
        stream, parser = self._stream, self._parser
        for message in (each for _, data in events for each in rpc.decode(data)):
            stream.unasked += 1
            if rpc.is_request(message):
                self._out.append(message)
            elif not self.whole and stream.is_answered_by(message):
                self._response, self.whole, self.ended = [message], True, True
        if stream.unasked > rpc.MAX_UNASKED:
            raise NotAnAnswer(f"it sent over {rpc.MAX_UNASKED} messages and no answer")
        if parser is not None and parser.last_id and is_header_value(parser.last_id):
            stream.last_id = parser.last_id
        if parser is not None and parser.retry is not None:
            stream.retry = parser.retry

    def feed_rest(self, events: list[Event], clean: bool) -> None:
        if clean and self._parser is None:
            self.feed(events)
            if self._stream.wanted is not None and not self.whole:
                sample = self.call.redact(events[0][1][:4096])[:200]
                raise ProtocolError(f"{self.call.name} sent no MCP answer: {sample!r}")
            self.whole = True

    def take(self) -> list[Json]:
        out, self._out = self._out, []
        return out

    def close(self) -> None:
        self._out += self._response


def _farewell() -> threading.Event:
    return LinkedEvent(threading.Event(), FAREWELL)
