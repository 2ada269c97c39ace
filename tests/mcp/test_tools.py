"""Names, marked arguments and results, with no server."""

import base64
import re
import types

import hypothesis.strategies as st
import pytest
from hypothesis import given

import reasonix
from reasonix.mcp import headers, results, tools

from ..observe import PDF, PNG
from .fake import text


def offered(listed, only=None, prefix=""):
    return tools.offered(listed, only, prefix, types.SimpleNamespace(name="the server"))


def names(given, **how):
    return [tool.spec.name for tool in offered([{"name": name} for name in given], **how)]


@given(st.lists(st.text("ab._-é1 ", min_size=1, max_size=3) | st.just("x" * 128), unique=True))
def test_names_are_valid_unique_and_independent_of_their_order(given):
    made = names(given, prefix="")
    assert len(set(made)) == len(given) and made == names(given[::-1])[::-1]
    assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII) for name in made)


def test_a_valid_name_stays_and_only_goes_by_the_servers_names():
    assert names(["a.b", "a_b", "c.d"], prefix="git_")[1:] == ["git_a_b", "git_c_d"]
    assert names(["a.b", "c", "c"], only=["c"]) == ["c"]
    with pytest.raises(reasonix.ConfigError, match="Did you mean 'status'"):
        names(["status"], only=["statsu"])


def test_a_keyword_of_the_wrong_shape_is_dropped():
    schema = {"type": "object", "properties": [], "required": None}
    (tool,) = offered([{"name": "f", "inputSchema": schema}])
    assert tool.spec.parameters == {"type": "object"}


def mark(name, kind="string"):
    return {"type": kind, "x-mcp-header": name}


@pytest.mark.parametrize(
    "schema",
    [
        mark("A"),
        {"properties": {"a": mark("a b")}},
        {"properties": {"a": mark("A", "number")}},
        {"properties": {"a": mark("A"), "b": mark("a")}},
        {"properties": {"a": {"items": mark("A")}}},
        {"anyOf": [{"properties": {"a": mark("A")}}]},
    ],
)
def test_a_tool_with_a_wrong_mark_is_left_out(schema, caplog):
    assert offered([{"name": "f", "inputSchema": schema}]) == [] and "'f'" in caplog.text


def test_marked_arguments_become_headers():
    inner = {"properties": {"n": mark("N", "integer")}, "default": mark("data, and no mark")}
    marks = headers.marks_of(
        {"properties": {"a": inner, "b": mark("B", "boolean"), "c": mark("C")}}
    )
    sent = headers.headers_for(marks, {"a": {"n": 7}, "b": False, "c": None})
    assert sent == {"Mcp-Param-N": "7", "Mcp-Param-B": "false"}
    assert headers.as_header("=?base64?x?=") != "=?base64?x?=" and headers.as_header(" a") != " a"


def encoded(data):
    return base64.b64encode(data).decode()


def test_each_kind_of_content_is_read():
    content = [
        {"type": "image", "data": encoded(PNG), "mimeType": "image/png"},
        {"type": "resource", "resource": {"blob": encoded(PDF), "mimeType": "application/pdf"}},
        {"type": "resource", "resource": {"uri": "a:b", "text": "inside"}},
        {"type": "resource_link", "uri": "file:///a"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "image", "data": "A", "mimeType": "image/png"},
    ]
    image, pdf, inside, link, audio, damaged = results.read({"content": content}, str)
    assert (image, pdf, inside) == (reasonix.Image(PNG), reasonix.File(PDF), "inside")
    assert "file:///a" in link and "audio/wav is left out" in audio and "damaged" in damaged


@pytest.mark.parametrize("kind", ["image/png", "application/pdf"])
@pytest.mark.parametrize("data", ["!!!", encoded(b"Error: no screen")])
def test_an_attachment_that_a_vendor_would_refuse_is_left_out(kind, data):
    assert "damaged" in results.read({"content": [{"data": data, "mimeType": kind}]}, str)


@pytest.mark.parametrize(
    "result, told",
    [
        ({"structuredContent": {"a": 1}}, '{"a":1}'),
        ({**text('{"a": 1}'), "structuredContent": {"a": 1}}, '{"a": 1}'),
        ({**text("5"), "structuredContent": {"result": 5}}, "5"),
        ({**text("Found."), "structuredContent": {"a": 1}}, 'Found.\n{"a":1}'),
    ],
)
def test_structured_content_is_told_once(result, told):
    assert results.read(result, str) == told
