"""Text files as editors and spreadsheets save them."""

from __future__ import annotations

import codecs
import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO, TextIO

from ..errors import ConfigError

BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16, whose mark it starts with.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def encoding_of(file: BinaryIO) -> str:
    """Return the encoding that a BOM names; else UTF-16 or UTF-8 if it fits; else Windows-1252."""
    start = file.read(4096)
    for mark, encoding in BOMS.items():
        if start.startswith(mark):
            return encoding
    for offset, encoding in (1, "utf-16-le"), (0, "utf-16-be"):
        if start[offset::2].count(0) > len(start) / 4:
            return encoding
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    broken = sound = 0
    for block in itertools.chain([start], iter(lambda: file.read(2**20), b""), [b""]):
        text = decoder.decode(block, final=not block)
        broken += text.count("\ufffd") - block.count("\ufffd".encode())
        sound += len(text) - len(text.encode("ascii", "ignore"))
    # One stray byte must not turn all the accents of a UTF-8 file into nonsense.
    return "cp1252" if broken > sound - broken else "utf-8"


def decode(data: bytes) -> str:
    return data.decode(encoding_of(io.BytesIO(data)), "replace")


def unfenced(lines: Iterable[str]) -> Iterator[str]:
    """Blank the Markdown fence around a file that was pasted from a chat or a web page."""
    first, fenced = True, False
    for line in lines:
        if first and line.strip():
            first, fenced = False, line.startswith("```")
        yield "\n" if fenced and line.startswith("```") else line


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise ConfigError(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def read(path: str | os.PathLike[str]) -> str:
    """Return the text of a JSON or TOML file, in which a fence can mean nothing."""
    return "".join(unfenced(io.StringIO(decode(read_bytes(path)), newline=None)))


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """Write a file that appears whole or not at all. A new one is for its owner alone."""
    import shutil
    import tempfile

    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ConfigError(f"{os.fspath(path)} is not a regular file")
    folder, name = os.path.split(target)
    descriptor, draft = tempfile.mkstemp(prefix=f".{name}.", suffix=".part", dir=folder)
    try:
        with open(descriptor, "w", encoding="utf-8", errors="replace", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
