"""The encoding of text that goes to a model, where a wrong guess would be paid for."""

from __future__ import annotations

import codecs
import io
import re
from typing import BinaryIO

from ..errors import ConfigError
from ..formats import textfile

_NON_ASCII_WORD = r"(?<![A-Za-z])[A-Za-z]*[^\0-\x7f][A-Za-z\x80-\U0010ffff]*"
#: What Western text puts between words, and what it puts only before or after one.
_BETWEEN = "[\xa0\xad«»‘’“”–—…•·´€®™©°×]"
_BEFORE, _AFTER = "¿¡„‚‹£¥§±µ¼½¾", "›¢£¥ªº¹²³¼½¾†‡‰"
_QUOTES = "\xa0«»‘’“”„…–—"
_LETTER = "À-ÖØ-öø-ÿŠšŒœŽžŸ"
_WESTERN_WORD = rf"(?!.*[{_LETTER}]{{4}})(?=.*[A-Za-z])[A-Za-z{_LETTER}]+|º[CF]|(.)\1*|"
#: Western words that have no plain letter: Icelandic ones, and a language's extra letters.
_WITHOUT_PLAIN_LETTERS = f"[Þþ][{_LETTER}]{{1,2}}|[ÄÖÜäöüß]+|[ÅÄÖÆØåäöæø]+"


def read_prompt(path: str) -> str:
    """Return a file's text as it was written, Markdown fences included."""
    data = textfile.read_bytes(path)
    if sure_encoding_of(io.BytesIO(data)) is None:
        raise ConfigError(f"{path} is not UTF-8 or Windows-1252. Save it as UTF-8.")
    return io.StringIO(textfile.decode(data), newline=None).read()


def sure_encoding_of(file: BinaryIO, declared: str | None = None) -> str | None:
    """Return the encoding that a BOM names, else `declared`, else one that the text bears out.

    Any bytes decode as Windows-1252, so None says that they do not read as a Western language.
    """
    encoding = textfile.encoding_of(file)
    if declared is not None and encoding not in textfile.BOMS.values():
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
