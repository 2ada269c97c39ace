"""Printing what a model or a server wrote, so that it stays text."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from .. import textfile
from ..chunks import Chunk, Done, Reasoning, Restart, Text, ToolResult
from ..messages import is_paused
from ..results import Usage

# One character at a time, so a sequence that is split between two chunks cannot slip through.
_HARMLESS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_HARMLESS |= {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}

_ENDINGS = {
    "length": "the answer is incomplete: it reached the length limit (--max-tokens)",
    "content_filter": "the answer was refused, or stopped by a content filter",
    "other": "the answer may be incomplete: the server stopped for a reason of its own",
}


def harmless(text: str) -> str:
    """Return `text` with its control characters escaped, so that a terminal does not obey them."""
    return text.translate(_HARMLESS)


def note(message: str) -> None:
    """Print a line for the user on stderr."""
    print(f"reasonix: {harmless(message)}", file=sys.stderr, flush=True)


def keep_and_tell(path: str, why: str) -> None:
    """Give another name to a file that is about to be replaced, and tell the user `why`."""
    note(f"{path} {why}, so it is kept as {textfile.keep_aside(path)}")


def note_ending(finish_reason: str | None) -> None:
    """Tell the user if an answer did not come to its natural end."""
    if finish_reason in _ENDINGS:
        note(_ENDINGS[finish_reason])


def dollars(usage: Usage) -> str:
    """Return a cost such as $0.0042, with ~ before an estimate; empty if it is unknown."""
    if usage.cost is None:
        return ""
    places = max(2, 1 - usage.cost.adjusted()) if usage.cost else 2  # Two digits that count.
    return f"{'~' if usage.estimated else ''}${usage.cost:,.{places}f}"


def describe_usage(usage: Usage) -> str:
    """Return the tokens in words, and the cost if it is known."""
    about = "about " if usage.estimated else ""
    tokens = (
        f"{about}{usage.input_tokens} input tokens ({usage.cached_tokens} cached), "
        f"{usage.output_tokens} output tokens ({usage.reasoning_tokens} reasoning)"
    )
    return tokens if usage.cost is None else f"{tokens}, {dollars(usage)}"


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` in aligned columns."""
    cells = [[harmless(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def _obeys_escape_codes() -> bool:
    if sys.platform == "win32":
        from .. import windows

        return windows.enable_escape_codes(sys.stdout)
    return True


class Screen:
    """Prints a run: on a terminal as it happens, and to a pipe only each turn that is whole."""

    def __init__(self) -> None:
        self._live = sys.stdout.isatty()
        self._dims = self._live and _obeys_escape_codes()
        self._line_open = False
        self._thinking = False
        #: The answer's text that the user has seen of the turn under way.
        self.shown: list[str] = []

    def __enter__(self) -> Screen:
        return self

    def __exit__(self, *exception: object) -> None:
        self._end_line()

    def show(self, chunk: Chunk) -> None:
        if isinstance(chunk, (Text, Reasoning)) and self._live:
            thinking = isinstance(chunk, Reasoning)
            if thinking != self._thinking:
                self._end_line()
            self._thinking = thinking
            if not thinking:  # First, since Ctrl-C may come as soon as the text is seen.
                self.shown.append(chunk.text)
            self._write(chunk.text, dim=thinking and self._dims)
        elif isinstance(chunk, Restart) and self._live:
            self._end_line()
            self.shown = []
            print(f"--- cut off; disregard the above, starting again (try {chunk.attempt}) ---")
        elif isinstance(chunk, Done):
            if not self._live:
                self._write(chunk.reply.text)
            self._end_line()
            self.shown = []
            if not is_paused(chunk.reply.message):
                note_ending(chunk.reply.finish_reason)
        elif isinstance(chunk, ToolResult) and chunk.message.is_error:
            note(f"{chunk.call.name} failed: {chunk.message.text}")

    def _write(self, text: str, *, dim: bool = False) -> None:
        if text := harmless(text):
            self._line_open = not text.endswith("\n")
            print(f"\x1b[2m{text}\x1b[0m" if dim else text, end="", flush=True)

    def _end_line(self) -> None:
        if self._line_open:
            self._write("\n")
