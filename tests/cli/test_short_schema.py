import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonix import ConfigError
from reasonix.agent.output import Output
from reasonix.cli.short_schema import is_short, parse

STRING = {"type": "string"}


def test_fields_keep_their_order_and_are_all_required():
    assert parse("mood: happy|unhappy, stars: int, reason") == {
        "type": "object",
        "properties": {
            "mood": {"type": "string", "enum": ["happy", "unhappy"]},
            "stars": {"type": "integer"},
            "reason": STRING,
        },
        "required": ["mood", "stars", "reason"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    "kind, schema",
    [
        ("Float", {"type": "number"}),
        ("bool,", {"type": "boolean"}),
        ("1 | 2|2", {"type": "integer", "enum": [1, 2]}),
        ("01|02", {"type": "string", "enum": ["01", "02"]}),
        ("'very good'|n/a", {"type": "string", "enum": ["very good", "n/a"]}),
        ("list", {"type": "array", "items": STRING}),
        ("list[int]", {"type": "array", "items": {"type": "integer"}}),
        ("[a|b]", {"type": "array", "items": {"type": "string", "enum": ["a", "b"]}}),
        ("str?", {"anyOf": [STRING, {"type": "null"}]}),
    ],
)
def test_each_kind(kind, schema):
    assert parse(f" größe :{kind}")["properties"] == {"größe": schema}


@pytest.mark.parametrize(
    "text, said",
    [
        (" , ", "no field"),
        ("a, a", "twice"),
        (": int", "name"),
        ("stars: itn", "'itn'"),
        ("a: x||y", "empty choice"),
        ("a: x|y b: int", "comma"),
        ("a: [x|y", "bracket"),
        ("a: int|null", r"int\?"),
    ],
)
def test_a_mistake_is_named(text, said):
    with pytest.raises(ConfigError, match=said):
        parse(text)


def test_json_and_files_are_not_short(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").touch()
    assert not any(map(is_short, [' {"a": 1}', "mine", "gone.json", "a/b", r"C:\s", "s.txt"]))
    assert all(map(is_short, ["reason", "a, b", "a: yes|n/a"]))


@given(st.lists(st.sampled_from([*"ab1é:,|?[] \n'", "int", "list"])).map("".join) | st.text())
def test_any_text_is_a_schema_that_we_can_check_or_our_error(text):
    is_short(text)
    schema = None
    with contextlib.suppress(ConfigError):
        schema = parse(text)
    assert schema is None or Output(schema).schema["required"] == list(schema["properties"])
