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
        ('"a|b"', {"type": "string", "enum": ["a", "b"]}),
        ('5"|6"|kids\'', {"type": "string", "enum": ['5"', '6"', "kids'"]}),
        ("'why?'|'how?'", {"type": "string", "enum": ["why?", "how?"]}),
        ("at 9:30|10:00", {"type": "string", "enum": ["at 9:30", "10:00"]}),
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
        ("a:x|y b:u|v", "comma"),
        ("a: why?|how?", "quotes"),
        ("a: [x|y", "bracket"),
        ("a: int|null", r"int\?"),
    ],
)
def test_a_mistake_is_named(text, said):
    with pytest.raises(ConfigError, match=said):
        parse(text)


def test_other_scripts_and_their_punctuation():
    assert parse("情绪：好｜坏，理由；मूड：int？") == parse("情绪: 好|坏, 理由, मूड: int?")


def test_json_and_files_are_not_short(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").touch()
    assert not any(map(is_short, [' {"a": 1}', "mine", "gone.json", "a/b", r"C:\s", "s.txt"]))
    assert all(map(is_short, ["reason", "a, b", "a: yes|n/a"]))


PIECES = [*"ab1-é:,;|?[] \n'\"", "int", "list", "a: ", "b|c"]


@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.text())
def test_any_text_is_a_schema_that_we_can_check_or_our_error(text):
    is_short(text)
    schema = None
    with contextlib.suppress(ConfigError):
        schema = parse(text)
    assert schema is None or Output(schema).schema["required"] == list(schema["properties"])


#: Letters of several scripts; then also digits, and marks that combine with a letter.
WORD = st.builds(str.__add__, st.sampled_from("aZßяמ好मก"), st.text("aZß好0٣_ूั\u0301", max_size=3))
SCALARS = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}


def choices(values, type):
    lists = st.lists(values, min_size=2, max_size=3, unique=True)
    return lists.map(lambda each: (" | ".join(map(str, each)), {"type": type, "enum": each}))


#: Each is a kind as it is typed, and its schema.
ITEM = st.one_of(
    st.sampled_from([(word, {"type": type}) for word, type in SCALARS.items()]),
    choices(st.builds(str.__add__, WORD, st.sampled_from(["", "'", '"', "/a b"])), "string"),
    choices(st.integers(-(10**14), 10**14), "integer"),
)
VALUE = ITEM | ITEM.map(lambda it: (f"[{it[0]}]", {"type": "array", "items": it[1]}))
KIND = VALUE | VALUE.map(lambda it: (f"{it[0]}?", {"anyOf": [it[1], {"type": "null"}]}))


@given(st.dictionaries(WORD, KIND, min_size=1, max_size=3), st.sampled_from([",", " ; ", "\r\n"]))
def test_fields_are_read_as_they_were_meant(fields, separator):
    text = separator.join(f"{name}: {typed}" for name, (typed, _) in fields.items())
    meant = [(name, schema) for name, (_, schema) in fields.items()]
    assert is_short(text) and list(parse(text)["properties"].items()) == meant
