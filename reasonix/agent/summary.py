"""Getting a summary of a history, with a request that must itself fit."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from ..errors import ContextOverflowError, ProtocolError, Unfinished
from ..formats import jsontext
from ..messages import Message, calls_of, is_paused, parts_of
from ..providers import estimate
from ..request import Request
from ..results import CUT_SHORT, Reply
from ..routing.replay import Replayer
from ..wires.state import is_signed_summary, summary_request

#: How often a request that is too long is halved.
MAX_HALVINGS = 8
#: How many summaries may be cut off. Each is paid for, unlike a request that is refused.
MAX_CUT_OFF = 3
#: A summary is asked to have a word for every ten tokens, within these bounds.
LEAST_WORDS, MOST_WORDS = 100, 2000
#: A smaller ``max_tokens`` was meant for answers, and would cut a summary or its reasoning.
LEAST_MAX_TOKENS = 8192
#: In a shrunk request, a message is left out rather than cut to fewer characters.
LEAST_EXCERPT = 200

_INSTRUCTIONS = (
    "Write a brief summary of the conversation so far, in at most {words} words. It will replace "
    "the conversation, so keep all that is needed to go on: what the user wants, facts, names and "
    "numbers, decisions, which tools were called and what they found or changed, and what is left "
    "to do. Call no tool, and write nothing but the summary."
)


class Summary(NamedTuple):
    message: Message
    #: False if the model saw only excerpts.
    is_of_whole: bool
    #: The name of the provider that wrote it.
    writer: str | None


def write(request: Request, replayer: Replayer, window: int | None) -> Summary:
    """Return a summary of the messages of `request`.

    The first try only adds a message to them, so that it hits the prompt cache. Further tries have
    excerpts in one message, which holds no signature that the cuts would break.
    """
    system = [message for message in request.messages if message.role == "system"]
    entries = [_entry(message) for message in request.messages if message.role != "system"]
    whole = sum(map(len, entries))
    share = _share_that_fits(request, window)
    cut_off = 0
    for halvings in range(MAX_HALVINGS + 1):
        room = int(whole * share) >> halvings
        is_whole = room == whole
        shown = request.messages if is_whole else (*system, _excerpts(entries, room))
        tokens = sum(map(estimate.message_tokens, shown))
        words = min(max(LEAST_WORDS, tokens // 10), MOST_WORDS)
        try:
            reply = _ask(request, shown, words, replayer)
        except ContextOverflowError:
            if halvings == MAX_HALVINGS or room < LEAST_EXCERPT:
                raise
            continue
        if _is_usable(reply):
            return Summary(reply.message, is_whole, reply.provider)
        if beginning := _beginning_of_endless(reply, words):
            return Summary(Message("assistant", beginning), is_whole, reply.provider)
        cut_off += 1  # Most likely the window filled up while it wrote.
        if reply.finish_reason != "length" or cut_off == MAX_CUT_OFF:
            break
    raise ProtocolError(
        f"{replayer.provider.name} wrote no whole summary, so the history was not compacted"
    )


def _share_that_fits(request: Request, window: int | None) -> float:
    """Only what is far too long is not tried whole: the estimate is rough, and a refusal free."""
    tokens = estimate.input_tokens(request)
    return 1.0 if window is None or tokens < 2 * window else 0.6 * window / tokens


def _ask(template: Request, messages: Sequence[Message], words: int, replayer: Replayer) -> Reply:
    last = summary_request(_INSTRUCTIONS.format(words=words))
    if template.schema is not None:  # A wire may have made it a part of the system text.
        last = attrs.evolve(last, state={**(last.state or {}), "schema": template.schema})
    is_ample = (template.max_tokens or 0) >= LEAST_MAX_TOKENS
    request = attrs.evolve(
        template,
        messages=(*messages, last),
        max_tokens=template.max_tokens if is_ample else None,
        tool_choice="none" if template.tool_choice == "none" else None,
        temperature=None,  # At 0 a small model repeats itself until its window is full.
        schema=None,
        stop=(),
        logprobs=None,
    )
    reply = _reply(request, replayer)
    if calls_of(reply.message) and request.tools:  # To forbid that at once would miss the cache.
        return _reply(attrs.evolve(request, tool_choice="none"), replayer)
    return reply


def _reply(request: Request, replayer: Replayer) -> Reply:
    """Return the reply. Its text goes nowhere else: it would pass for a part of the answer."""
    with contextlib.closing(replayer.turn(request)) as chunks:
        try:
            while True:
                next(chunks)
        except StopIteration as end:
            reply: Reply = end.value
        except Unfinished as error:
            error.partial = None
            raise
    return reply


def _is_usable(reply: Reply) -> bool:
    if reply.finish_reason in CUT_SHORT or calls_of(reply.message):
        return False
    if is_signed_summary(reply.message):
        return True
    return bool(reply.text.strip()) and not is_paused(reply.message)


def _beginning_of_endless(reply: Reply, words: int) -> str | None:
    """A small model may write until its window is full. It had its words, and would do so again."""
    pieces = reply.text.split(maxsplit=2 * words)
    if reply.finish_reason != "length" or len(pieces) <= 2 * words:
        return None
    return f"{reply.text.removesuffix(pieces[-1])}[The rest of the summary is left out.]"


def _entry(message: Message) -> str:
    parts = [p if isinstance(p, str) else f"[{p.media_type}]" for p in parts_of(message)]
    parts += [f"[calls {c.name} with {jsontext.compact(c.arguments)}]" for c in message.tool_calls]
    return f"{message.role}{' (error)' if message.is_error else ''}: {' '.join(parts)}"


def _excerpts(entries: list[str], room: int) -> Message:
    """Cut the longest entries in the middle. If they are too many, those after the first go."""
    count = max(2, room // LEAST_EXCERPT)
    if len(entries) > count and _longest_that_fits(entries, room) < LEAST_EXCERPT:
        left_out = len(entries) - count
        entries = [entries[0], f"[{left_out} messages left out]", *entries[left_out + 1 :]]
    longest = _longest_that_fits(entries, room)
    text = "\n\n".join(_cut(entry, longest) for entry in entries)
    return Message("user", f"These are excerpts of the conversation so far:\n\n{text}")


def _longest_that_fits(entries: list[str], room: int) -> int:
    lengths = sorted(map(len, entries), reverse=True)
    while lengths and lengths[-1] * len(lengths) <= room:
        room -= lengths.pop()
    return room // len(lengths) if lengths else max(map(len, entries))


def _cut(entry: str, length: int) -> str:
    if len(entry) <= length:
        return entry
    return f"{entry[: length - length // 3]} [...] {entry[len(entry) - length // 3 :]}"
