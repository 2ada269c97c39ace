"""A schema's ``pattern`` as a tree. It reads ECMAScript's syntax, and Python's where that adds."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from typing import Union

import attrs

MAX_NESTING = 50

Test = Callable[[str], object]


@attrs.frozen(eq=False)
class Character:
    test: Test


@attrs.frozen(eq=False)
class Anchor:
    """`finder` matches, with no width and no backtracking, wherever this holds."""

    finder: str


@attrs.frozen(eq=False)
class Look:
    body: Node
    ahead: bool
    negated: bool


@attrs.frozen(eq=False)
class Series:
    parts: list[Node]


@attrs.frozen(eq=False)
class Alternatives:
    options: list[Node]


@attrs.frozen(eq=False)
class Repeat:
    body: Node
    least: int
    most: int | None


Node = Union[Character, Anchor, Look, Series, Alternatives, Repeat]

_ANCHORS = {
    **dict.fromkeys(("^", r"\A"), r"\A"),
    **dict.fromkeys(("$", r"\Z", r"\z"), r"\Z"),
    r"\b": r"\b",
    r"\B": r"(?!\b)",
}
_LINE_ANCHORS = {"^": "(?m:^)", "$": "(?m:$)"}
_SIMPLE_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "b": "\b"}
_CODE = r"\\(?:x(H{2})|u(H{4})|U(H{8})|u\{(H{1,6})\})".replace("H", "[0-9A-Fa-f]")
_CATEGORY = re.compile("L[ultmoC]?|M[nce]?|N[dlo]?|P[cdseifo]?|S[mcko]?|Z[slp]?|C[cfson]?")
_CATEGORY_NAMES = {
    "Letter": "L", "Uppercase_Letter": "Lu", "Lowercase_Letter": "Ll", "Cased_Letter": "LC",
    "Mark": "M", "Number": "N", "Decimal_Number": "Nd", "Punctuation": "P", "Symbol": "S",
    "Currency_Symbol": "Sc", "Separator": "Z", "Space_Separator": "Zs", "Control": "Cc",
}  # fmt: skip
_PROPERTIES: dict[str, Test] = {
    "Any": bool,
    "ASCII": str.isascii,
    "White_Space": str.isspace,
    "Uppercase": str.isupper,
    "Lowercase": str.islower,
}
# Python has no table of scripts, but the names of their letters begin with these words.
_SCRIPTS = {
    name: name.upper()
    for name in (
        *("Latin", "Greek", "Cyrillic", "Armenian", "Georgian", "Hebrew", "Arabic"),
        *("Devanagari", "Bengali", "Tamil", "Thai", "Hangul", "Hiragana", "Katakana"),
    )
} | {"Han": "CJK (?:UNIFIED|COMPATIBILITY|RADICAL)|IDEOGRAPHIC (?:ITERATION MARK|NUMBER ZERO)"}


def parse(pattern: str) -> Node:
    """Raise ValueError if `pattern` is wrong, or needs backtracking."""
    parser = _Parser(pattern)
    flags = parser.take(r"\(\?([imsu]+)\)")
    tree = parser.alternatives(flags[1] if flags else "", 0)
    if parser.take(r"\)"):
        raise ValueError("a ) closes nothing")
    return tree


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._at = 0

    def take(self, syntax: str) -> re.Match[str] | None:
        found = re.compile(syntax, re.DOTALL).match(self._pattern, self._at)
        self._at = found.end() if found else self._at
        return found

    def alternatives(self, flags: str, depth: int) -> Node:
        if depth > MAX_NESTING:
            raise ValueError(f"its groups are nested over {MAX_NESTING} deep")
        options: list[Node] = []
        while not options or self.take(r"\|"):
            parts = []
            while not self.take(r"(?=[|)]|\Z)"):
                parts.append(self._repeated(self._atom(flags, depth)))
            options.append(Series(parts))
        return Alternatives(options)

    def _repeated(self, body: Node) -> Node:
        # Whether a repeat is lazy makes no difference to whether there is a match.
        if simple := self.take(r"([*+?])\??"):
            return Repeat(body, *_SIMPLE_REPEATS[simple[1]])
        counted = self.take(r"\{(?=,?[0-9])([0-9]*)(,?)([0-9]*)\}\??")
        if counted is None:
            return body
        least = int(counted[1] or 0)
        most = int(counted[3]) if counted[3] else None
        if most is not None and most < least:
            raise ValueError(f"{counted[0]} counts down")
        return Repeat(body, least, most if counted[2] else least)

    def _atom(self, flags: str, depth: int) -> Node:
        if anchor := self.take(r"[$^]|\\[AZzbB]"):
            by_line = _LINE_ANCHORS.get(anchor[0]) if "m" in flags else None
            return Anchor(by_line or _ANCHORS[anchor[0]])
        if self.take(r"\("):
            return self._group(flags, depth + 1)
        if self.take(r"[*+?]|\{[0-9]+,?[0-9]*\}"):
            raise ValueError("a repeat follows nothing, or another repeat")
        if self.take(r"\."):
            return Character(bool if "s" in flags else "\n".__ne__)
        if opening := self.take(r"\[(\^?)"):
            test = _in_any_case(self._set(), flags)
            return Character(_negated(test) if opening[1] else test)
        member = self._member()
        return Character(_in_any_case(member.__eq__ if isinstance(member, str) else member, flags))

    def _group(self, flags: str, depth: int) -> Node:
        look = self.take(r"\?(<?)([=!])")
        if not look and (switch := self.take(r"\?([ims]*)(?:-([ims]+))?:")):
            flags = "".join(set(flags + switch[1]) - set(switch[2] or ""))
        elif not look and not self.take(r"\?P?<\w+>") and self.take(r"\?"):
            raise ValueError(f"the kind of group at {self._at - 2} is not supported")
        body = self.alternatives(flags, depth)
        if not self.take(r"\)"):
            raise ValueError("a ( is not closed")
        return Look(body, ahead=not look[1], negated=look[2] == "!") if look else body

    def _set(self) -> Test:
        ranges: list[tuple[str, str]] = []
        tests: list[Test] = []
        # In ECMAScript [^] is anything. In Python a ] that comes first is itself.
        if self.take(r"\](?=[^\[]*\])"):
            ranges.append(("]", "]"))
        while not self.take(r"\]"):
            low = self._member()
            if not isinstance(low, str):
                tests.append(low)
                continue
            high = str(self._member()) if self.take(r"-(?!\]|\\[dDwWsSpP])") else low
            if high < low:
                raise ValueError(f"the range {low}-{high} counts down")
            ranges.append((low, high))
        return lambda c: any(a <= c <= b for a, b in ranges) or any(test(c) for test in tests)

    def _member(self) -> str | Test:
        """Return one character, or the test of a class of them."""
        if plain := self.take(r"([^\\])|\\([^0-9A-Za-z])"):
            return plain[1] or plain[2]
        if shorthand := self.take(r"\\[dDwWsS]"):
            return re.compile(shorthand[0]).match
        if named := self.take(r"\\([pP])(?:\{(?:\w+=)?(\w+)\}|([A-Z]))"):
            test = _property(named[2] or named[3])
            return test if named[1] == "p" else _negated(test)
        if pair := self.take(r"(?i:\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2}))"):
            return bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be")
        if code := self.take(_CODE):
            return chr(min(int("".join(code.groups("")), 16), 0x110000))
        if octal := self.take(r"\\(0[0-7]{0,2})"):
            return chr(int(octal[1], 8))
        if control := self.take(r"\\(?:([nrtfvab])|c([A-Za-z]))"):
            return _CONTROLS[control[1]] if control[1] else chr(ord(control[2]) % 32)
        if self.take(r"\\[1-9k]"):
            raise ValueError("a back-reference cannot be checked in linear time")
        unknown = self.take(r"\\.")
        raise ValueError(f"{unknown[0]} is no known escape" if unknown else "it ends too early")


def _property(name: str) -> Test:
    name = _CATEGORY_NAMES.get(name, name)
    if _CATEGORY.fullmatch(name):
        prefixes = ("Lu", "Ll", "Lt") if name == "LC" else name
        return lambda character: unicodedata.category(character).startswith(prefixes)
    if name in _SCRIPTS:
        script = re.compile(f"(?:FULLWIDTH |HALFWIDTH )?(?:{_SCRIPTS[name]})(?: |$)")
        return lambda character: script.match(unicodedata.name(character, ""))
    if name not in _PROPERTIES:
        raise ValueError(f"the Unicode property {name:.40} is not supported")
    return _PROPERTIES[name]


def _negated(test: Test) -> Test:
    return lambda character: not test(character)


def _in_any_case(test: Test, flags: str) -> Test:
    if "i" not in flags:
        return test
    return lambda c: any(test(form) for form in (c, c.lower(), c.upper()) if len(form) == 1)
