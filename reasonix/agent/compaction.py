"""Compaction: when a history is too long, and what replaces it.

Nothing here changes a history. It only returns a new one, so a failed summary loses nothing.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

import attrs

from .. import observe
from ..errors import APIError, ConnectError, ProtocolError, StreamInterruptedError
from ..messages import Message, calls_of
from ..providers import estimate
from ..providers.facts import window_of
from ..request import Request
from ..results import Reply
from ..routing.replay import Replayer
from ..wires.state import SUMMARY_LABEL, is_signed_summary
from . import history, summary

#: With ``compact=True``, the share of the context window that a request may fill.
SHARE_OF_WINDOW = 0.8
#: A run compacts early once more only if that frees this share of the request.
LEAST_GAIN = 0.1

_FAILURES = (APIError, ConnectError, ProtocolError, StreamInterruptedError)


class Compactor:
    """Serves one run, and compacts at most once between two whole turns."""

    def __init__(self, compact: bool | int, replayer: Replayer, cancel: threading.Event) -> None:
        self._compact = compact
        self._replayer = replayer
        self._cancel = cancel
        self._tried = False
        self._has_compacted = False
        self._early = True  # Until a summary has failed: it would be paid for in every turn.
        self._counted = 0, 0  # The server's count of tokens, and how many messages that covers.
        self._calls_by: str | None = replayer.provider.name  # Who made the newest tool turn.

    def note_turn(self, request: Request, reply: Reply) -> None:
        self._tried = False
        if calls_of(reply.message):
            self._calls_by = reply.provider
        usage = reply.usage
        if usage is not None and not usage.estimated:
            tokens = usage.input_tokens + usage.output_tokens - usage.reasoning_tokens
            self._counted = tokens, len(request.messages) + 1

    def if_near_limit(self, request: Request, messages: Sequence[Message]) -> list[Message] | None:
        """Return a shorter history, or None. `request` is the one that `messages` would make."""
        limit = self._limit(request) if self._early else None
        if limit is None or self._size(request) < limit:
            return None
        # If what stays is itself over the limit, each turn would pay for a summary in vain.
        gain = sum(estimate.message_tokens(m) for m in _old(messages) if not _is_summary(m))
        if self._has_compacted and gain < LEAST_GAIN * self._size(request):
            return None
        try:
            return self.shorter(request, messages)
        except _FAILURES as error:  # The request may still fit.
            observe.log.warning("a summary failed (%s); going on without", observe.summary(error))
            self._early = False
            return None

    def shorter(self, request: Request, messages: Sequence[Message]) -> list[Message] | None:
        """Return a history with a summary; None if nothing is left to sum up, or it just was."""
        question, start = _kept(messages)
        old = _old(messages)
        if self._tried or all(map(_is_summary, old)):
            return None
        self._tried = True
        before = request.messages[: len(request.messages) - len(messages) + start]
        made = summary.write(attrs.evolve(request, messages=before), self._replayer, self._window())
        self._counted, self._has_compacted = (0, 0), True
        system = [message for message in messages[:start] if message.role == "system"]
        asked = [messages[question]] if 0 <= question < start else []
        observe.event("compaction", replaced=len(old))
        return [*system, *self._joined(made, asked, messages[start:])]

    def _joined(
        self, made: summary.Summary, asked: list[Message], kept: Sequence[Message]
    ) -> list[Message]:
        if not is_signed_summary(made.message):
            if made.writer != self._calls_by:  # Their model may bind its thinking to the history.
                kept = _without_thinking(kept)
            return [Message("user", f"{SUMMARY_LABEL}\n\n{made.message.text}"), *asked, *kept]
        if not made.is_of_whole:  # Their thinking is bound to turns that the vendor did not sum up.
            return [made.message, *asked, *_without_thinking(kept)]
        # Thinking stays valid only right after the summary, so the question comes after that turn.
        results = [i + 1 for i, message in enumerate(kept) if message.role == "tool"]
        end = results[-1] if results else 0
        return [made.message, *kept[:end], *asked, *kept[end:]]

    def _limit(self, request: Request) -> float | None:
        if self._compact is not True:
            return self._compact
        window = self._window()
        if window is None:
            return None
        return max(window / 2, min(window * SHARE_OF_WINDOW, window - (request.max_tokens or 0)))

    def _window(self) -> int | None:
        provider = self._replayer.provider
        try:
            provider._learn(self._cancel)
        except _FAILURES:  # A broker is down. The next request meets that too, and can fall back.
            return None
        return window_of(provider)

    def _size(self, request: Request) -> int:
        tokens, covered = self._counted
        # Signatures are long as text, but are few tokens or none.
        plain = [attrs.evolve(m, state=None) if m.state else m for m in request.messages]
        since = sum(map(estimate.message_tokens, plain[covered:]))
        return max(tokens + since, estimate.input_tokens(attrs.evolve(request, messages=plain)))


def _kept(messages: Sequence[Message]) -> tuple[int, int]:
    """Return the place of the caller's last message, or -1, and that of the end that stays."""
    question = max((i for i, message in enumerate(messages) if _is_callers(message)), default=-1)
    tool_turns = [i for i in range(question + 1, len(messages)) if calls_of(messages[i])]
    if tool_turns and tool_turns[-1] > question + 1:
        return question, tool_turns[-1]
    return question, max(question, 0)


def _old(messages: Sequence[Message]) -> list[Message]:
    question, start = _kept(messages)
    return [m for i, m in enumerate(messages[:start]) if i != question and m.role != "system"]


def _without_thinking(messages: Sequence[Message]) -> list[Message]:
    return [attrs.evolve(m, reasoning="", state=None) if calls_of(m) else m for m in messages]


def _is_callers(message: Message) -> bool:
    return message.role == "user" and not (history.is_correction(message) or _is_summary(message))


def _is_summary(message: Message) -> bool:
    is_labelled = message.role == "user" and message.text.startswith(SUMMARY_LABEL)
    return is_labelled or is_signed_summary(message)
