"""What an agent makes of a server's names, schemas and results."""

import base64
import re

import hypothesis.strategies as st
import pytest
from hypothesis import given

import reasonix

from ..observe import PDF, PNG
from .conftest import use
from .fake import text


@pytest.fixture
def far(start):
    far = start("http", "new")
    far.server = far.connect()
    return far


@pytest.fixture
def offered(far):
    """Returns a function that has the server list these tools, whose every call succeeds."""

    def offer(listed, **how):
        def override(handler, message):
            result = {"tools": listed} if message["method"] == "tools/list" else text("ran")
            return handler.document(200, {"id": message["id"], "result": result})

        far.override = override
        return far.server.tools(**how)

    return offer


@pytest.fixture
def names(offered):
    return lambda own, **how: [t.spec.name for t in offered([{"name": n} for n in own], **how)]


def test_names_are_valid_unique_and_independent_of_their_order(names):
    @given(st.lists(st.text("ab._-é1 ", min_size=1, max_size=3) | st.just("x" * 128), unique=True))
    def check(own):
        made = names(own)
        assert len(set(made)) == len(own) and made == names(own[::-1])[::-1]
        assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII) for name in made)

    check()


def test_a_valid_name_stays_and_only_goes_by_the_servers_names(names):
    assert names(["a.b", "a_b", "c.d"], prefix="git_")[1:] == ["git_a_b", "git_c_d"]
    assert names(["a.b", "c", "c"], only=["c"]) == ["c"]
    with pytest.raises(reasonix.ConfigError, match="Did you mean 'status'"):
        names(["status"], only=["statsu"])


def test_a_keyword_of_the_wrong_shape_is_dropped(offered):
    schema = {"type": "object", "properties": [], "required": None}
    (tool,) = offered([{"name": "f", "inputSchema": schema}])
    assert tool.spec.parameters == {"type": "object"}


def test_what_a_vendor_is_not_sent_of_a_schema_is_checked_before_the_call(far, offered):
    schema = {"anyOf": [{"required": ["sku"]}, {"required": ["barcode"]}]}
    offered([{"name": "f", "inputSchema": schema}])
    assert use(far.server, "f", {}).text.startswith("Not run") and not far.sent("tools/call")
    assert use(far.server, "f", {"sku": "1"}).text == "ran"


def test_a_schema_that_we_cannot_check_is_left_to_the_server(far, offered):
    schema = {"properties": {"a": {"$ref": "other.json#/A"}}}
    offered([{"name": "f", "inputSchema": schema}])
    assert use(far.server, "f", {"a": 1}).text == "ran"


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
def test_a_tool_with_a_wrong_mark_is_left_out(offered, schema, caplog):
    assert offered([{"name": "f", "inputSchema": schema}]) == [] and "'f'" in caplog.text


def test_marked_arguments_become_headers(far, offered):
    inner = {"properties": {"n": mark("N", "integer")}, "default": mark("data, and no mark")}
    properties = {"a": inner, "b": mark("B", "boolean"), "c": mark("C")}
    offered([{"name": "f", "inputSchema": {"properties": properties}}])

    def sent(arguments):
        use(far.server, "f", arguments)
        return {k: v for k, v in far.seen[-1][0].headers.items() if k.startswith("Mcp-Param")}

    assert sent({"a": {"n": 7}, "b": False, "c": None}) == {
        "Mcp-Param-N": "7",
        "Mcp-Param-B": "false",
    }
    for odd in "=?base64?x?=", " a":
        assert sent({"c": odd}) == {"Mcp-Param-C": f"=?base64?{encoded(odd.encode())}?="}


def encoded(data):
    return base64.b64encode(data).decode()


def test_each_kind_of_content_is_read(far):
    content = [
        {"type": "image", "data": encoded(PNG), "mimeType": "image/png"},
        {"type": "resource", "resource": {"blob": encoded(PDF), "mimeType": "application/pdf"}},
        {"type": "resource", "resource": {"uri": "a:b", "text": "inside"}},
        {"type": "resource_link", "uri": "file:///a"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "image", "data": "A", "mimeType": "image/png"},
    ]
    image, pdf, inside, link, audio, damaged = use(far.server, "echo", {"content": content}).content
    assert (image, pdf, inside) == (reasonix.Image(PNG), reasonix.File(PDF), "inside")
    assert "file:///a" in link and "audio/wav is left out" in audio and "damaged" in damaged


@pytest.mark.parametrize("kind", ["image/png", "application/pdf"])
@pytest.mark.parametrize("data", ["!!!", encoded(b"Error: no screen")])
def test_an_attachment_that_a_vendor_would_refuse_is_left_out(far, kind, data):
    assert (
        "damaged" in use(far.server, "echo", {"content": [{"data": data, "mimeType": kind}]}).text
    )


@pytest.mark.parametrize(
    "result, told",
    [
        ({"structuredContent": {"a": 1}}, '{"a":1}'),
        ({**text('{"a": 1}'), "structuredContent": {"a": 1}}, '{"a": 1}'),
        ({**text("5"), "structuredContent": {"result": 5}}, "5"),
        ({**text("Found."), "structuredContent": {"a": 1}}, 'Found.\n{"a":1}'),
    ],
)
def test_structured_content_is_told_once(far, result, told):
    assert use(far.server, "echo", result).text == told


def test_only_so_many_items_of_a_result_are_read(far, monkeypatch):
    monkeypatch.setattr("reasonix.mcp.tools.MAX_ITEMS", 2)
    told = use(far.server, "echo", {"content": [1, 2, 3]}).text
    assert told == "[Only the first 2 of 3 items follow.]\n1\n2"


def test_one_name_may_stand_for_a_list_of_it(names):
    assert names(["add", "a", "d"], only="add") == ["add"]


def test_structured_content_is_not_added_to_a_text_that_is_cut_off_anyway(far):
    result = {**text("x" * 100_001), "structuredContent": {"marker": 1}}
    told = use(far.server, "echo", result).text
    assert told.startswith("x" * 1000) and "marker" not in told
