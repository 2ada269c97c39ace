"""From a response's events to chunks: the part that all wires share."""

from __future__ import annotations

import json
from typing import Any

from ..chunks import Chunk
from ..errors import ProtocolError, ReasonixError, StreamInterruptedError, is_transient
from .error_reader import ErrorReader
from .scanner import NOT_JSON, Scanner, scan
from .turn import MAX_REPLY, OverLimit, Turn
from .wire import Events

#: What reading JSON of an unexpected shape raises.
WRONG_SHAPE = (AttributeError, LookupError, TypeError, ValueError, RecursionError)

_KEEP_ALIVES = {"", "ping", "keep-alive", "keepalive", "heartbeat"}


class Failure(Exception):
    """Raised by a wire for an error that it finds in an event; it carries the error's JSON."""

    @classmethod
    def aborted(cls, reason: str, detail: object = None, status: int = 500) -> Failure:
        """The failure that a finish reason reports. With the status 500, it may work next time."""
        said = f"generation failed with the reason {reason} {detail or ''}"
        return cls({"message": said, "code": reason, "status": status})


class TurnDecoder:
    """Feeds one wire's `Events`, and turns whatever goes wrong into our errors."""

    def __init__(self, events: Events, errors: ErrorReader) -> None:
        self.turn: Turn = events.turn
        self._events = events
        self._errors = errors
        self._scanner = Scanner()

    @property
    def whole(self) -> bool:
        return self.turn.whole

    @property
    def ended(self) -> bool:
        return self.turn.ended

    def feed(self, events: list[tuple[str, str]]) -> None:
        turn, parse, read = self.turn, self._scanner.object_in, self._events.read
        for name, data in events:
            if turn.ended:
                return
            event = parse(data)
            try:
                if event is not None and name not in ("error", "") and not event.get("error"):
                    read(event)
                else:
                    self._read_unusual(name, data)
                continue
            except Failure as failure:
                error = self._failed(failure.args[0])
            except OverLimit:
                error = self._not_an_answer(f"a reply over the limit of {MAX_REPLY >> 20} MiB")
            except WRONG_SHAPE:
                error = self._not_an_answer("an event that is not a model's answer", data)
            turn.announce_all()
            raise error

    def feed_rest(self, events: list[tuple[str, str]], clean: bool) -> None:
        """An unterminated event counts only if it is all there, and is an error or the end mark."""
        turn = self.turn
        if self._events.can_rejoin():
            return
        for name, data in events:
            complete = _is_complete(data)
            if name == "error" and not complete and (not clean or data.startswith("{")):
                turn.withdraw()  # Half an error tells us only that the turn is not whole.
            elif name == "error" or (complete and (clean or not name)):
                before = len(turn.out)
                self.feed([(name, data)])
                if not turn.whole:
                    del turn.out[before:]
        turn.announce_all()

    def close(self) -> None:
        try:
            self.turn.close(self._events.flush)
        except (OverLimit, *WRONG_SHAPE):
            raise self._not_an_answer("a reply that is too large or too deeply nested") from None

    def take(self) -> list[Chunk]:
        chunks, self.turn.out = self.turn.out, []
        return chunks

    def _read_unusual(self, name: str, data: str) -> None:
        text = data.strip()
        if name == "error":
            raise Failure(text)
        if text == "[DONE]":
            self._events.done()
        elif text.lower() not in _KEEP_ALIVES and (name in ("", "message") or text[0] in "{["):
            value = json.loads(text, strict=False)
            for event in value if isinstance(value, list) else [value]:  # Gemini without SSE.
                if event is not None:
                    if event.get("error"):
                        raise Failure(event)
                    self._events.read(event)
            if not name:
                self._events.done()

    def _failed(self, error: Any) -> ReasonixError:
        text = error if isinstance(error, str) else json.dumps(error, ensure_ascii=False)
        cause = self._errors.error(text, request_id=self.turn.request_id)
        if not is_transient(cause):
            return cause
        interruption = StreamInterruptedError(str(cause), reason="upstream")
        interruption.__cause__ = cause
        return interruption

    def _not_an_answer(self, what: str, data: str = "") -> ProtocolError:
        sample = f": {self._errors.redact(data)[:200]!r}" if data else ""
        return ProtocolError(f"{self._errors.name} sent {what}{sample}")


def _is_complete(data: str) -> bool:
    """Tell whether `data` is more than the start of a JSON value."""
    try:
        return data.strip() == "[DONE]" or isinstance(scan(data.strip(), 0)[0], (dict, list))
    except NOT_JSON:
        return False
