"""Going on from where a cut turn stopped, by sending its text as the start of the answer.

Vendors refuse a start that ends in white space, and it derails models. So that is held back from
the model, which mostly writes it again; and then it is held back from the caller, who has it.
"""

from __future__ import annotations

import io

import attrs

from ..chunks import Chunk, Reasoning, Text
from ..errors import Unfinished
from ..messages import Message, parts_of, prefill
from ..providers import estimate
from ..request import Request
from ..results import Citation, Reply
from ..wires.state import layout_of

#: Fields of `extra` that constrain the answer. A server would apply them to the rest alone.
_GRAMMARS = {
    "response_format", "json_schema", "grammar", "format", "structured_outputs",
    "guided_json", "guided_regex", "guided_choice", "guided_grammar",
}  # fmt: skip


def can_prefill(request: Request) -> bool:
    """Tell whether the answer is plain text. Citations and logprobs are lost with a cut."""
    return (
        request.schema is None
        and request.tool_choice in (None, "auto", "none")
        and request.logprobs is None
        and not request.search
        and request.messages[-1].role != "assistant"
        and not _GRAMMARS.intersection(request.extra or ())
    )


class Prefix:
    """What the caller has been shown of a turn, over all the attempts since the last `Restart`."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._text = io.StringIO(newline="")
        self._reasoning = io.StringIO(newline="")
        self._plain = True
        # What was shown before this attempt, and the white space of it that may come again.
        self._old_text = self._old_reasoning = self._expected = ""

    def continuation(self) -> Request | None:
        """Return the request for the rest of the turn, if it can go on."""
        text, reasoning = self._text.getvalue().rstrip(), self._reasoning.getvalue()
        limit = self._request.max_tokens
        if limit is not None:
            limit -= estimate.text_tokens(reasoning + text)
        if not (self._plain and text) or (limit is not None and limit < 1):
            return None
        # A wire whose reasoning is signed refuses this one, which has lost its signature.
        start = attrs.evolve(prefill(text), reasoning=reasoning)
        messages = (*self._request.messages, start)
        return attrs.evolve(self._request, messages=messages, max_tokens=limit)

    def begin_attempt(self) -> None:
        self._old_text, self._old_reasoning = self._text.getvalue(), self._reasoning.getvalue()
        self._expected = _final_space(self._old_text)

    def add(self, chunk: Chunk) -> Chunk | None:
        """Note a chunk, and return what is new in it."""
        if isinstance(chunk, Text):
            if self._expected:
                repeated = _overlap(self._expected, chunk.text)
                if repeated == len(chunk.text):
                    self._expected = self._expected[repeated:]
                    return None
                chunk, self._expected = Text(chunk.text[repeated:]), ""
            self._text.write(chunk.text)
        elif isinstance(chunk, Reasoning):
            self._reasoning.write(chunk.text)
        else:
            self._plain = False
        return chunk

    def joined(self, reply: Reply) -> Reply:
        """Return the whole turn, given the last attempt's `reply`."""
        if not self._old_text:
            return reply
        repeated = _overlap(_final_space(self._old_text), reply.text)
        text, shift = self._old_text + reply.text[repeated:], len(self._old_text) - repeated
        media = [part for part in parts_of(reply.message) if not isinstance(part, str)]
        message = attrs.evolve(
            reply.message,
            content=(text, *media) if media else text,
            reasoning=self._old_reasoning + reply.reasoning,
        )
        citations = tuple(_shifted(citation, shift) for citation in reply.citations)
        return attrs.evolve(reply, message=_widened(message, shift), citations=citations)

    def explain(self, error: Unfinished) -> None:
        """Make the error's `partial` all that the caller has, and not the last attempt's alone."""
        if text := self._text.getvalue():
            reasoning = self._reasoning.getvalue()
            state = {"vendor": ""} if reasoning else None  # As in any partial: it is unsigned.
            message = Message("assistant", text, reasoning=reasoning, state=state)
            error.partial = attrs.evolve(error.partial or Reply(message), message=message)


def _final_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def _overlap(one: str, other: str) -> int:
    """Return how many characters the two begin with alike."""
    differences = (index for index, (a, b) in enumerate(zip(one, other)) if a != b)
    return next(differences, min(len(one), len(other)))


def _shifted(citation: Citation, shift: int) -> Citation:
    start, end = (None if at is None else at + shift for at in (citation.start, citation.end))
    return attrs.evolve(citation, start=start, end=end)


def _widened(message: Message, extra: int) -> Message:
    """Make room in the layout, which counts characters, for `extra` more at the text's start."""
    layout = [dict(slot) for slot in layout_of(message)]
    if not layout:
        return message
    first = next((slot for slot in layout if "text" in slot), None)
    if first is None:
        calls = (index for index, slot in enumerate(layout) if "call" in slot)
        layout.insert(next(calls, len(layout)), {"text": extra, "with": {}})
    else:
        first["text"] += extra
    return attrs.evolve(message, state={**(message.state or {}), "layout": layout})
