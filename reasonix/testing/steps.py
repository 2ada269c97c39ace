"""The steps that a scripted reply is made of."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar, Union

from ..attachments import Image
from ..errors import ConfigError
from ..results import Usage

R = TypeVar("R")


class Step(NamedTuple):
    kind: str
    args: tuple[Any, ...] = ()


Steps = Union[str, Step, Iterable[Union[str, Step]]]
Scripted = Union[Steps, Callable[[Any], Steps]]

ENDINGS = ("finish", "fail", "refuse", "cut", "reset", "hang")


def say(text: str) -> Step:
    """Send a piece of the answer. A plain string does the same."""
    return Step("say", (text,))


def think(text: str) -> Step:
    """Send a piece of reasoning, signed where the wire has signatures."""
    return Step("think", (text,))


def call(name: str, arguments: Mapping[str, Any] | str = "{}", *, id: str | None = None) -> Step:
    """Call a tool. A string is sent as it is, so it can be half a call or broken JSON."""
    return Step(
        "call", (id, name, arguments if isinstance(arguments, str) else json.dumps(arguments))
    )


def cite(text: str, url: str, title: str | None = None, quote: str | None = None) -> Step:
    """Send a piece of the answer, and the source that it rests on."""
    return Step("cite", (text, url, title, quote))


def token(text: str, logprob: float, top: Mapping[str, float] | None = None) -> Step:
    """Send a token of the answer, with its log probability and those of its alternatives."""
    return Step("token", (text, logprob, dict(top or {})))


def image(data: bytes) -> Step:
    """Send an image that the model has made: a PNG, JPEG, GIF or WebP."""
    return Step("image", (Image(data),))


def raw(data: bytes) -> Step:
    """Send these bytes in the body. ``raw(b"")`` sends the response head alone."""
    return Step("raw", (data,))


def pause(until: float | threading.Event) -> Step:
    """Wait for an event, or for some seconds."""
    return Step("pause", (until,))


def finish(reason: str = "stop", usage: Usage = Usage(10, 5)) -> Step:  # noqa: B008
    """End the turn whole, with ``"stop"``, ``"length"``, ``"content_filter"`` or ``"paused"``.

    OpenAI's wires never pause. A ``cost`` in ``usage`` is reported as the vendor's.
    """
    if reason not in ("stop", "length", "content_filter", "paused"):
        raise ConfigError(
            "a scripted turn finishes with 'stop', 'length', 'content_filter' or 'paused'"
        )
    return Step("finish", (reason, usage))


def refuse(status: int, message: str = "refused", headers: Mapping[str, str] | None = None) -> Step:
    """Answer with an HTTP error. Only pauses can come before it."""
    return Step("refuse", (status, message, dict(headers or {})))


def fail(status: int = 503, message: str = "overloaded") -> Step:
    """Report an error inside the stream."""
    return Step("fail", (status, message))


def cut() -> Step:
    """End the body cleanly, with the turn unfinished."""
    return Step("cut")


def reset() -> Step:
    """Reset the connection. As the first step, it comes before the response head."""
    return Step("reset")


def hang() -> Step:
    """Stay silent until the client leaves. As the first step, it comes before the response head."""
    return Step("hang")


def error_body(status: int, message: str) -> dict[str, Any]:
    return {"error": {"code": status, "message": message}}


def _check_reply(reply: object) -> None:
    if isinstance(reply, (str, Step)):
        return
    if isinstance(reply, (list, tuple)):
        wrong = [step for step in reply if not isinstance(step, (str, Step))]
    elif isinstance(reply, Iterable) and not isinstance(reply, (bytes, Mapping)):
        return  # A look at a generator would use it up.
    else:
        wrong = [reply]
    if wrong:
        raise ConfigError(
            f"a scripted reply is made of strings and steps, such as cut(); not {wrong[0]!r:.40}"
        )


UNSCRIPTED = refuse(400, "no reply is scripted: call play()")


class Script(Generic[R]):
    """Replies in order, and the requests that they answered."""

    def __init__(self, *replies: Scripted) -> None:
        self._lock = threading.Lock()  # Guards requests and _calls.
        self._calls = 0
        self.play(*replies)

    def play(self, *replies: Scripted) -> None:
        """Start over with these replies, and forget the requests so far."""
        for reply in replies:
            if not callable(reply):
                _check_reply(reply)
        self._replies = replies or (UNSCRIPTED,)
        #: The requests so far, oldest first.
        self.requests: list[R] = []

    def _answer(self, request: R) -> Iterator[Step]:
        """Record `request`, and return its steps. The last of them is an ending."""
        with self._lock:
            reply = self._replies[min(len(self.requests), len(self._replies) - 1)]
            self.requests.append(request)
        if callable(reply):
            reply = reply(request)
            _check_reply(reply)
        return self._completed([reply] if isinstance(reply, (str, Step)) else reply)

    def _completed(self, steps: Iterable[str | Step]) -> Iterator[Step]:
        for given in steps:
            step = say(given) if isinstance(given, str) else given
            if step.kind == "call" and step.args[0] is None:
                with self._lock:
                    self._calls += 1
                    step = Step("call", (f"call_{self._calls}", *step.args[1:]))
            yield step
            if step.kind in ENDINGS:
                return
        yield finish()
