"""Text files as editors and spreadsheets save them."""

from __future__ import annotations

import codecs
import contextlib
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO, TextIO

from ..errors import ConfigError

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16, whose mark it starts with.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}

# The patterns are compiled when first used: these take milliseconds, and few programs need them.
_NON_ASCII_WORD = r"(?<![A-Za-z])[A-Za-z]*[^\0-\x7f][A-Za-z\x80-\U0010ffff]*"
#: What Western text puts between words, and what it puts only before or after one.
_BETWEEN = "[\xa0\xad«»‘’“”–—…•·´€®™©°×]"
_BEFORE, _AFTER = "¿¡„‚‹£¥§±µ¼½¾", "›¢£¥ªº¹²³¼½¾†‡‰"
_QUOTES = "\xa0«»‘’“”„…–—"
_LETTER = "À-ÖØ-öø-ÿŠšŒœŽžŸ"
_WESTERN_WORD = rf"(?!.*[{_LETTER}]{{4}})(?=.*[A-Za-z])[A-Za-z{_LETTER}]+|º[CF]|(.)\1*|"
#: Western words that have no plain letter: Icelandic ones, and a language's extra letters.
_WITHOUT_PLAIN_LETTERS = f"[Þþ][{_LETTER}]{{1,2}}|[ÄÖÜäöüß]+|[ÅÄÖÆØåäöæø]+"


def encoding_of(file: BinaryIO) -> str:
    """Return the encoding that a BOM names; else UTF-16 or UTF-8 if it fits; else Windows-1252."""
    start = file.read(4096)
    for mark, encoding in _BOMS.items():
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


def sure_encoding_of(file: BinaryIO, declared: str | None = None) -> str | None:
    """Return the encoding that a BOM names, else `declared`, else one that the text bears out.

    Any bytes decode as Windows-1252, so None says that they do not read as a Western language.
    """
    encoding = encoding_of(file)
    if declared is not None and encoding not in _BOMS.values():
        try:
            "a".encode(declared)
        except (LookupError, ValueError):
            raise ConfigError(f"{declared!r} is not an encoding. Try gbk or cp1251.") from None
        return codecs.lookup(declared).name
    file.seek(0)
    return None if encoding == "cp1252" and not _reads_as_western(file) else encoding


def _reads_as_western(file: BinaryIO) -> bool:
    """Other scripts come out as words of accents alone, or with signs between their letters."""
    words = odd = 0
    while words < 10_000 and (block := file.read(2**16)):
        for word in re.findall(_NON_ASCII_WORD, block.decode("cp1252", "replace")):
            words += 1
            odd += not _is_western(word)
    return odd * 5 <= words


def _is_western(word: str) -> bool:
    unquoted = word.strip(_QUOTES)
    if re.fullmatch(_WITHOUT_PLAIN_LETTERS, unquoted):
        return True
    if re.search(f"[{_LETTER}]", word) and not re.search("[A-Za-z]", word):
        return len(unquoted) == 1  # More would be a Chinese character, or a Russian word.
    parts = [part.lstrip(_BEFORE).rstrip(_AFTER) for part in re.split(_BETWEEN, word)]
    return all(re.fullmatch(_WESTERN_WORD, part) for part in parts)


def decode(data: bytes) -> str:
    return data.decode(encoding_of(io.BytesIO(data)), "replace")


def unfenced(lines: Iterable[str]) -> Iterator[str]:
    """Blank the Markdown fence around a file that was pasted from a chat or a web page."""
    first, fenced = True, False
    for line in lines:
        if first and line.strip():
            first, fenced = False, line.startswith("```")
        yield "\n" if fenced and line.startswith("```") else line


def read(path: str | os.PathLike[str], *, sure: bool = False) -> str:
    """With `sure`, a file whose encoding is in doubt is refused."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise ConfigError(f"cannot read {os.fspath(path)}: {error.strerror}") from None
    if sure and sure_encoding_of(io.BytesIO(data)) is None:
        raise ConfigError(f"{os.fspath(path)} is not UTF-8 or Windows-1252. Save it as UTF-8.")
    return "".join(unfenced(io.StringIO(decode(data), newline=None)))


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], encoding: str = "utf-8") -> Iterator[TextIO]:
    """Write a file that appears whole or not at all. A new one is for its owner alone."""
    import shutil
    import tempfile

    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ConfigError(f"{os.fspath(path)} is not a regular file")
    folder, name = os.path.split(target)
    descriptor, draft = tempfile.mkstemp(prefix=f".{name}.", suffix=".part", dir=folder)
    try:
        with open(descriptor, "w", encoding=encoding, errors="replace", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
