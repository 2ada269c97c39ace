import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonix.codec import pattern as module
from reasonix.codec.pattern import Budget, Pattern


def finds(pattern, text):
    return Pattern(pattern).search(text, Budget())


CHARACTERS = st.sampled_from(["a", "b", "B", ".", "[ab]", "[^a]", r"\d", r"\W", r"[\s1-]", r"\."])
REPEATS = st.sampled_from(["*", "+", "?", "*?", "{2}", "{1,2}", "{,2}", "{2,}", "{0}"])
ANCHORS = st.sampled_from(["^", r"\Z", r"\b", "(?m:^)", "(?m:$)", "(?<=a)", "(?<![ab]b)"])
PATTERNS = st.recursive(
    CHARACTERS | ANCHORS,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).map("".join),
        st.builds("({}|{})".format, inner, inner),
        st.builds("(?:{}){}".format, inner, REPEATS),
        st.builds("(?{}{})".format, st.sampled_from(["=", "!", "i:", "s:", "-i:"]), inner),
    ),
    max_leaves=8,
)


@given(PATTERNS, st.lists(st.text("abB1 .\n", max_size=6), min_size=5, max_size=5))
def test_it_agrees_with_re(pattern, texts):
    for text in texts:
        assert finds(pattern, text) == bool(re.search(pattern, text))


@given(st.text(r"ab1()[]{}|*+?^$\.,-<>=!:pPuxL", max_size=12), st.text("ab1", max_size=5))
def test_any_text_is_a_pattern_or_a_value_error(pattern, text):
    try:
        compiled = Pattern(pattern)
    except ValueError:
        return
    assert compiled.search(text, Budget()) in (True, False)


@pytest.mark.parametrize(
    "pattern, good, bad",
    [
        (r"^\p{L}+$", "Åsa李", "a1"),
        (r"^[\p{Lu}\p{Nd}-]+\P{Letter}$", "É-٣!", "é!"),
        (r"^\p{Script=Greek}\p{Han}\p{ASCII}\pL\p{LC}$", "λ李a李a", "a李a李a"),
        (r"^(?<year>\d{4})-(?P<month>\d\d)$", "2030-01", "2030-01\n"),
        (r"^\u{1F600}\uD83D\uDE00\x41\u0042\cJ\t\0$", "😀😀AB\n\t\0", "😀"),
        (r"^(?=.*[A-Z])(?!.*\s).{8,}$", "Password", "Pass word"),
        (r"(?<=^a+)b", "aab", "cab"),
        (r"(?i)^[^a]é$", "bÉ", "AÉ"),
        (r"^[^]$", "\n", "ab"),
        (r"^[]a]{x}\B", "]{x}", "b{x}"),
        (r"^[\w-.]+[a-\d]$", "a-.-", "a-.b"),
        (r"^.{1,10000}$", "a" * 10000, "a" * 10001),
    ],
    ids=range(12),
)
def test_the_syntax_of_both_ecmascript_and_python(pattern, good, bad):
    assert finds(pattern, good) and not finds(pattern, bad)


@pytest.mark.parametrize(
    "pattern, said",
    [
        (r"(a)\1", "back-reference"),
        (r"(?>a)", "kind of group"),
        (r"a++", "repeat follows"),
        (r"(a", "not closed"),
        (r"a)", "closes nothing"),
        (r"[a", "ends too early"),
        (r"[b-a]", "counts down"),
        (r"a{2,1}", "counts down"),
        (r"\q", "no known escape"),
        (r"\p{Klingon}", "Klingon"),
        (r"((a{99}){99}){99}", "too large"),
        (r"(){99999999999}", "too large"),
        ("(" * 60 + ")" * 60, "nested"),
    ],
)
def test_what_cannot_be_matched_in_linear_time_is_refused(pattern, said):
    with pytest.raises(ValueError, match=said):
        Pattern(pattern)


@pytest.mark.parametrize("pattern", [r"^([A-Za-z]+ ?)+$", r"(a|aa)*b", r"^(?=(a+)+b)", r"a*a*a*b"])
def test_the_work_on_a_pattern_that_backtracks_does_not_grow_with_the_text(pattern):
    budget = Budget()
    assert not Pattern(pattern).search("a" * 5000 + ".", budget)
    assert module.MAX_WORK - budget.left < 200
