"""A function's docstring, split into its description and those of its parameters."""

from __future__ import annotations

import inspect
import re

_TITLES = "Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments"
_SECTION = re.compile(rf"^(?:{_TITLES})(?::|\n-{{3,}})[ \t]*\n", re.MULTILINE)
_SECTION_END = re.compile(r"^\S.*(?::|\n-{3,})[ \t]*$|(?<=\n\n)(?=\S[^:\n]*$(?!\n[ \t]))", re.M)
_ENTRY = re.compile(r"^([ \t]*)(\w+)(.*)((?:\n\1[ \t]+.*)*)", re.MULTILINE)
_SPHINX = re.compile(r"^:(param|type) (?:[^:\n]* )?(\w+):(.*(?:\n[ \t]+.*)*)\n?", re.MULTILINE)


def parse(doc: str) -> tuple[str, dict[str, str]]:
    """Read the Google, NumPy and Sphinx styles.

    Parameters leave the description, so that it does not name those that a partial binds.
    """
    text = inspect.cleandoc(doc)
    notes = {name: note for kind, name, note in _SPHINX.findall(text) if kind == "param"}
    text = _SPHINX.sub("", text)
    while section := _SECTION.search(text):
        after = _SECTION_END.search(text, section.end())
        end = after.start() if after else len(text)
        for _, name, line, more in _ENTRY.findall(text[section.end() : end]):
            numpy = "---" in section[0]
            notes[name] = more if numpy else re.sub(r"^\s*(\(.*?\))?\s*:", "", line) + more
        text = text[: section.start()] + text[end:]
    return text.strip(), {name: " ".join(note.split()) for name, note in notes.items()}
