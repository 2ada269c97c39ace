import pytest

from reasonix.catalog.traits import Traits, traits


@pytest.mark.parametrize(
    "model, off, has_levels, prefill, schema, own_summary",
    [
        ("claude-3-5-sonnet-20241022", "disabled", False, True, False, False),
        ("claude-sonnet-4-20250514", "disabled", False, True, False, False),
        ("anthropic/claude-opus-4.1", "disabled", False, True, False, False),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "disabled", False, True, True, False),
        ("Claude-Haiku-4-5@20251001", "disabled", False, True, True, False),
        ("claude-opus-4-6", "disabled", True, False, True, False),
        ("claude-sonnet-5", "disabled", True, False, True, False),
        ("claude-opus-5-20260601", "disabled", True, False, True, False),
        ("claude-fable-5", None, True, False, True, False),
        ("claude-sonnet-5-5", "between_tools", True, False, True, True),
        ("claude-haiku-5-5", "disabled", True, False, True, True),
        ("claude-opus-5-5", None, True, False, True, True),
    ],
)
def test_claude_in_any_spelling(model, off, has_levels, prefill, schema, own_summary):
    found = traits(model)
    assert (found.thinking_off, bool(found.levels)) == (off, has_levels)
    assert (found.prefill, found.schema, found.own_summary) == (prefill, schema, own_summary)


@pytest.mark.parametrize(
    "new, newest",
    [
        ("claude-sonnet-7", "claude-opus-5-5"),
        ("claude-ballad-12-1", "claude-opus-5-5"),
        ("gemini-12-flash", "gemini-3.8-flash"),
        ("gemini-flash-latest", "gemini-3.8-flash"),
        ("gpt-7-nova", "gpt-6-luna"),
    ],
)
def test_a_new_name_is_taken_for_the_newest_of_its_family(new, newest):
    assert traits(new) == traits(newest) != Traits()


def test_any_other_name_gets_the_defaults():
    assert traits("my-deployment") == traits("gpt-oss-20b") == Traits()
