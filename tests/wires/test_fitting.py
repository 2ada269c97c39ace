"""What a vendor would refuse never reaches it, and the answer comes back in the caller's terms."""

import collections
import json
import re
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import reasonix
from reasonix import Image, Message, Request, Tool, ToolCall, ToolCallDelta, ToolCallStart
from reasonix.codec.validation import Validator
from reasonix.testing import call, cite, cut, finish, refuse, think, token
from reasonix.wires.state import as_running, with_toolsets
from reasonix.wires.wire import HINTS

from ..codec.test_validation import PLAIN, VALUES, nested, nodes

CLAUDE, GEMINI = "anthropic/claude-sonnet-5-5", "gemini/gemini-3-pro"
MODELS = ["openai/m", "openai-responses/m", CLAUDE, GEMINI, "llamacpp/m"]
WIRES = ["openai", "openai-responses", "anthropic", "gemini"]
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
LONG = "mcp__warehouse.north__" + "count_the_kettles_" * 4
BRACKETS = {
    "type": "object",
    "properties": {"where[hue]": TEXT, "n": WHOLE},
    "required": ["where[hue]"],
}


def body_for(model, request="hi", **settings):
    with reasonix.connect(model, api_key="key") as provider:
        return provider.prepare(Request(request, **settings)).body


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects_in(item)


def subschemas(node):
    if isinstance(node, dict):
        yield node
        for keyword, rule in node.items():
            if keyword in ("properties", "patternProperties", "dependentSchemas", "$defs"):
                rule = list(rule.values())
            if keyword not in ("enum", "const", "default", "examples", "dependentRequired"):
                for child in rule if isinstance(rule, list) else [rule]:
                    yield from subschemas(child)


def offered(body):
    """Return the schemas of a body's tools by name, on any wire."""
    tools = body.get("tools") or body.get("toolConfig", {}).get("tools") or []
    tools = [each for tool in tools for each in tool.get("functionDeclarations", [tool])]
    found = {}
    for tool in (tool.get("function") or tool.get("toolSpec") or tool for tool in tools):
        for key in tool.keys() & {
            "parameters",
            "input_schema",
            "inputSchema",
            "parametersJsonSchema",
        }:
            found[tool["name"]] = tool[key]["json"] if key == "inputSchema" else tool[key]
    return found


def objections(body):
    """Return what the vendor of this body is known to refuse in its tools."""
    text = json.dumps([body.get("tools"), body.get("toolConfig")])
    claude = '"input_schema"' in text or '"toolSpec"' in text
    gemini = '"functionDeclarations"' in text
    said = []
    for name, schema in offered(body).items():
        faults = {
            "its name": not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name),
            "no object": schema.get("type") != "object" or "properties" not in schema,
            "a union at the top": schema.keys()
            & {"anyOf", "oneOf", "allOf", "enum", "const", "not"},
            "an argument's name": (claude or gemini)
            and not all(re.fullmatch(r"[\w.-]{1,64}", key, re.A) for key in schema["properties"]),
        }
        said += [f"{name}: {fault}" for fault, found in faults.items() if found]
        for node in subschemas(schema):
            patterns = " ".join([node.get("pattern", ""), *node.get("patternProperties", ())])
            bounds = node.get("exclusiveMinimum"), node.get("exclusiveMaximum")
            faults = {
                "an older draft": node.keys() & {"dependencies", "additionalItems", "definitions"}
                or not isinstance(node.get("items", {}), dict)
                or any(isinstance(bound, bool) for bound in bounds),
                "a pattern": re.search(r"\\[pP1-9]|\(\?<?[=!]", patterns),
                "no items": not claude and "array" in node.get("type", ()) and "items" not in node,
                "a reference": "$ref" in node
                and node["$ref"].removeprefix("#/$defs/") not in schema.get("$defs", ()),
                "more beside a reference": gemini and "$ref" in node and len(node) > 1,
            }
            said += [f"{name}: {fault}" for fault, found in faults.items() if found]
    return said


def as_sent(model, schema, **options):
    [sent] = offered(body_for(model, tools=[Tool("t", "", schema, **options)])).values()
    return sent


def having(field, **more):
    return {"type": "object", "properties": {"a": field}, **more}


def fits(schema, value):
    return not Validator(schema, "it").problems(value)


RARE = st.sampled_from([r"^\p{L}$", "^(?!b)", r"(a)\1", "^a"])
LEAVES = st.one_of(
    nodes(PLAIN),
    st.booleans(),
    st.fixed_dictionaries({"pattern": RARE}),
    st.fixed_dictionaries({"patternProperties": st.dictionaries(RARE, nodes(PLAIN), max_size=1)}),
    st.fixed_dictionaries({"minimum": st.just(1), "exclusiveMinimum": st.booleans()}),
    st.fixed_dictionaries(
        {"items": st.lists(nodes(PLAIN), max_size=2)}, optional={"additionalItems": st.booleans()}
    ),
    st.fixed_dictionaries(
        {"dependencies": st.fixed_dictionaries({"a": st.just(["b"]) | nodes(PLAIN)})}
    ),
)
SCHEMAS = nested(st.recursive(LEAVES, nested, max_leaves=4))
FIELDS = SCHEMAS | LEAVES


@pytest.fixture(scope="module")
def providers():
    return [reasonix.connect(model, api_key="key") for model in MODELS]


@given(SCHEMAS, st.text(min_size=1), st.text(), st.booleans())
def test_no_vendor_objects_to_any_tool(providers, schema, name, argument, strict):
    jsonschema = pytest.importorskip("jsonschema")
    schema["properties"] = {**schema.get("properties", {}), argument: TEXT}
    request = Request("hi", tools=[Tool(name, "", schema, strict=strict)], schema=schema)
    for provider in providers:
        body = provider.prepare(request).body
        assert objections(body) == []
        jsonschema.Draft202012Validator.check_schema(*offered(body).values())


@given(FIELDS, st.lists(VALUES, min_size=6, max_size=6))
def test_what_fits_a_schema_fits_what_is_sent_for_it(providers, field, values):
    schema = having(field)
    request = Request("hi", tools=[Tool("t", "", schema)])
    for provider in providers:
        sent = offered(provider.prepare(request).body)["t"]
        assert all(fits(sent, {"a": value}) for value in values if fits(schema, {"a": value}))
    assert request.tools[0].parameters == schema


@pytest.mark.parametrize(
    "field, expected",
    [
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"type": "object"}, {"type": "object", "properties": {}, "additionalProperties": True}),
        ({"items": [TEXT], "additionalItems": False}, {"prefixItems": [TEXT], "maxItems": 1}),
        ({"items": [TEXT], "additionalItems": WHOLE}, {"prefixItems": [TEXT], "items": WHOLE}),
        ({"minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}),
        ({"dependencies": {"a": ["b"]}}, {"dependentRequired": {"a": ["b"]}}),
        ({"pattern": r"^[\w-]+\.(?:a|b)$"}, {"pattern": r"^[\w-]+\.(?:a|b)$"}),
        ({"pattern": "(?=a)", "description": "It."}, {"description": 'It. {"pattern":"(?=a)"}'}),
        ({"pattern": "(a"}, {"description": '{"pattern":"(a"}'}),
        ({"type": "text", "required": None}, {"description": '{"type":"text"}'}),
        ({"$ref": "https://x.test/a"}, {"description": '{"$ref":"https://x.test/a"}'}),
        (True, {}),
    ],
)
def test_each_rule_is_translated_or_moves_into_the_description(field, expected):
    assert as_sent("openai/m", having(field)) == having(expected)


def test_llama_cpp_gets_only_anchored_patterns():
    assert "pattern" not in as_sent("llamacpp/m", having({"pattern": "a"}))["properties"]["a"]


@pytest.mark.parametrize(
    "reference, rest",
    [
        ("#/definitions/n", {"definitions": {"n": WHOLE, "unused": TEXT}}),
        ("#n", {"$defs": {"x": {"$anchor": "n", **WHOLE}}}),
        ("n", {"$id": "https://x.test/a", "$defs": {"x": {"$id": "n", **WHOLE}}}),
        ("#n", {"$schema": "draft-04", "definitions": {"x": {"id": "#n", **WHOLE}}}),
    ],
)
def test_every_reference_points_into_defs(reference, rest):
    expected = having({"$ref": "#/$defs/n"}) | {"$defs": {"n": WHOLE}}
    assert as_sent(CLAUDE, having({"$ref": reference}, **rest)) == expected


def test_a_union_at_the_top_offers_the_fields_of_every_branch():
    def branch(kind, field):
        return {"properties": {"kind": {"const": kind}, field: TEXT}, "required": ["kind", field]}

    union = [{"$ref": "#/$defs/cat"}, branch("dog", "bark"), {"type": "null"}]
    sent = as_sent("openai/m", {"oneOf": union, "$defs": {"cat": branch("cat", "purr")}})
    kinds = {"anyOf": [{"const": "cat"}, {"const": "dog"}]}
    assert sent["properties"] == {"kind": kinds, "purr": TEXT, "bark": TEXT}
    assert sent["required"] == ["kind"] and json.loads(sent["description"]) == {"oneOf": union}


def test_gemini_gets_no_required_property_that_leads_back_to_its_object():
    itself = {"$ref": "#/$defs/tree"}
    fields = {"left": {"anyOf": [itself, WHOLE]}, "rest": {"type": "array", "items": itself}}
    tree = {"type": "object", "properties": fields, "required": ["left", "rest"]}
    sent = as_sent(GEMINI, having(itself, required=["a"]) | {"$defs": {"tree": tree}})
    assert (sent["required"], sent["$defs"]["tree"]["required"]) == (["a"], ["rest"])


@pytest.mark.parametrize(
    "schema, strict",
    [
        (having({**TEXT, "pattern": "(?=a)"}, required=["a"]), True),
        (having(TEXT), False),
        (having({"enum": list(range(1001))}, required=["a"]), False),
    ],
)
def test_a_strict_tool_that_openai_would_refuse_is_an_ordinary_one(schema, strict):
    body = body_for("openai-responses/m", tools=[Tool("t", "", schema, strict=True)])
    assert body["tools"][0]["strict"] is strict and objections(body) == []


def test_a_strict_tools_call_is_held_to_the_rules_that_the_vendor_did_not_get(server):
    server.play([call("t", {"a": "1"}), call("t", {"a": "é"})])
    tool = Tool("t", "", having({"pattern": r"^\p{L}$"}), strict=True)
    chunks = list(server.connect().stream("hi", tools=[tool]))
    assert [each.arguments for each in chunks if isinstance(each, ToolCall)] == [{"a": "é"}]
    assert [each.raw for each in chunks[-1].reply.invalid_tool_calls] == ['{"a":"1"}']


@pytest.mark.parametrize("model", ["openai/m", "openai-responses/m", "deepseek/m"])
def test_an_answer_that_is_no_object_is_asked_for_in_words(model):
    text = json.dumps(body_for(model, schema={"type": "array", "items": TEXT}))
    assert "must match" in text and "format" not in text


@pytest.mark.parametrize("model", MODELS)
def test_openais_response_formats_mean_what_they_mean_there(model):
    schema = having(TEXT)
    described = {"name": "n", "schema": schema, "strict": True}
    formats = (
        {"type": "json_schema", "json_schema": described},
        {"type": "json_schema", **described},
    )
    for given_format in (*formats, described):
        assert body_for(model, schema=given_format) == body_for(model, schema=schema)
    any_object = body_for(model, schema={"type": "object"})
    assert body_for(model, schema={"type": "json_object"}) == any_object
    assert body_for(model, schema={"type": "text"}) == body_for(model)
    with pytest.raises(reasonix.ConfigError, match="no schema in it"):
        body_for(model, schema={"type": "json_schema"})


@pytest.mark.parametrize("vendor", [*WIRES, "bedrock"])
def test_aliases_are_undone_in_the_answer_and_made_again_in_the_history(server, vendor):
    def use_it(request):
        [(name, schema)] = offered(request.json).items()
        return call(name, {schema["required"][0]: "red", "n": 1}, id="c1")

    server.play(use_it, "ok")
    provider, tools = server.connect(vendor), [Tool(LONG, "", BRACKETS)]
    chunks = list(provider.stream("hi", tools=tools, tool_choice=LONG))
    made = ToolCall(chunks[-2].id, LONG, {"where[hue]": "red", "n": 1})
    assert chunks[0] == ToolCallStart(made.id, LONG) and chunks[-2] == made
    fragments = [each.fragment for each in chunks if isinstance(each, ToolCallDelta)]
    assert json.loads("".join(fragments)) == made.arguments
    message = chunks[-1].reply.message
    assert message.tool_calls == (made,)

    provider.complete([Message("user", "hi"), message, Message.tool_result(made, "3")], tools=tools)
    [(name, schema)] = offered(server.requests[0].json).items()
    for request in server.requests:
        assert objections(request.json) == [] and LONG.encode() not in request.body
        assert request.body.count(name.encode()) >= 2
    assert server.requests[1].body.count(schema["required"][0].encode()) == 3


def test_a_cut_call_gets_its_name_back_and_never_runs(server):
    server.play(lambda request: [call(*offered(request.json), '{"wh'), finish("length")])
    reply = server.connect("anthropic").complete("hi", tools=[Tool(LONG, "", BRACKETS)])
    assert not reply.tool_calls and [each.name for each in reply.invalid_tool_calls] == [LONG]


def test_names_that_differ_only_in_what_is_refused_stay_apart():
    tools = [Tool(name) for name in ("a.b", "a/b", "a_b", "1a", LONG + "x", LONG + "y")]
    body = body_for("openai/m", tools=tools)
    assert len(offered(body)) == 6 and "a_b" in offered(body) and objections(body) == []


def test_a_cache_mark_follows_its_tool_to_the_alias():
    hints = {"tool_cache": {LONG: {"type": "ephemeral", "ttl": "1h"}}}
    body = body_for(CLAUDE, tools=[Tool(LONG)], extra={HINTS: hints})
    assert body["tools"][0]["cache_control"]["ttl"] == "1h"


@pytest.mark.parametrize(
    "pieces, text, sequence",
    [
        (["allow</", "v", "> and on"], "allow", "</v>"),
        (["a <", "/b", " c </"], "a </b c </", None),
        (["one END </v>"], "one ", "END"),
        (["END"], "", "END"),
    ],
)
def test_stop_sequences_cut_an_answer_on_responses(server, pieces, text, sequence):
    server.play([think("hm"), *pieces])
    chunks = list(server.connect("openai-responses").stream("hi", stop=["</v>", "END"]))
    reply = chunks[-1].reply
    assert "".join(each.text for each in chunks if isinstance(each, reasonix.Text)) == text
    assert (reply.text, reply.stop_sequence, reply.finish_reason) == (text, sequence, "stop")
    assert reply.reasoning == "hm" and not reply.usage.estimated


def test_only_the_calls_before_a_stop_sequence_are_made(server):
    server.play([call("before"), "a END b", think("late"), call("after")], ["a END", cut()])
    provider = server.connect("openai-responses")
    chunks = list(provider.stream("hi", stop="END"))
    assert [each.name for each in chunks if hasattr(each, "name")] == ["before"] * 2
    assert not re.search("after|late", reasonix.dumps(chunks[-1].reply))
    with pytest.raises(reasonix.StreamInterruptedError):
        provider.complete("hi", stop="END")


@pytest.mark.parametrize("vendor", ["openai", "gemini"])
def test_a_wire_that_cannot_name_its_stop_sequence_leaves_the_cut_to_us(server, vendor):
    server.play("a END b")
    reply = server.connect(vendor).complete("hi", stop="END", extra={HINTS: {"name_stop": True}})
    assert (reply.text, reply.stop_sequence) == ("a ", "END")
    assert b"END" not in server.requests[0].body


def test_log_probabilities_and_citations_end_at_the_stop_sequence(server):
    before, after = cite("a", "https://a.test/"), cite("b", "https://b.test/")
    server.play([before, "END", after], [token("a", -1.0), token("END", -2.0)])
    provider = server.connect("openai-responses")
    assert [each.url for each in provider.complete("hi", stop="END").citations] == [
        "https://a.test/"
    ]
    assert [each.token for each in provider.complete("hi", stop="END", logprobs=0).logprobs] == [
        "a"
    ]


def test_a_strict_tool_whose_schema_cannot_be_checked_is_still_called(server):
    server.play(call("t", {"a": 1}))
    tools = [Tool("t", "", having({"$dynamicRef": "#a"}), strict=True)]
    assert server.connect().complete("hi", tools=tools).tool_calls[0].arguments == {"a": 1}


def test_a_schema_may_be_made_of_subclasses():
    assert as_sent(CLAUDE, having(collections.OrderedDict(TEXT))) == having(TEXT)


def test_the_lowest_token_limits():
    assert body_for("openai-responses/m", max_tokens=1)["max_output_tokens"] == 16
    body = body_for(CLAUDE, max_tokens=0)
    assert body["max_tokens"] == 0 and "stream" not in body


BUILD, WAIT = ToolCall("b", "build"), ToolCall("w", "wait")
RUNNING = [
    Message("user", "hi"),
    Message("assistant", tool_calls=[BUILD]),
    as_running(Message.tool_result(BUILD, "Started.")),
    Message("assistant", tool_calls=[WAIT]),
    Message.tool_result(WAIT, "Over."),
    Message.tool_result(BUILD, "Exit 4711."),
    Message.tool_result(BUILD, "One too many."),
]


def test_claude_gets_the_results_of_a_running_call_as_they_came():
    body = body_for(CLAUDE, RUNNING, extra={"tools": [{"type": "wait_20261101", "name": "wait"}]})
    results = [each for each in objects_in(body) if "tool_use_id" in each]
    statuses = [(each["tool_use_id"], each.get("status")) for each in results]
    assert statuses == [("b", "running"), ("w", None), ("b", None)]


@pytest.mark.parametrize("model", MODELS)
def test_elsewhere_a_later_result_goes_as_text(model):
    text = json.dumps(body_for(model, RUNNING))
    assert "Exit 4711." in text and "One too many" not in text and "running" not in text


def test_a_toolsets_name_is_on_its_call_and_its_result():
    turn = with_toolsets(Message("assistant", tool_calls=[WAIT]), {"w": "browser"})
    result = Message("tool", tool_call_id="w", state={"browser_state": {"tabs": []}})
    _, asked, answered = body_for(CLAUDE, [Message("user", "hi"), turn, result])["messages"]
    assert [each["content"][0]["toolset_name"] for each in (asked, answered)] == ["browser"] * 2
    assert answered["content"][0]["content"] == [{"type": "browser_state", "tabs": []}]


@pytest.mark.parametrize("model", MODELS)
def test_results_keep_their_own_calls_though_the_ids_repeat(model):
    history = [Message("user", "hi")]
    for names in (["A"], ["B", "C"], ["D"]):
        calls = [ToolCall("0", f"call{name}") for name in names]
        history.append(Message("assistant", tool_calls=calls))
        history += [Message.tool_result(each, f"from{each.name}") for each in calls]
    by_id = {}
    for node in objects_in(body_for(model, history)):
        for key in node.keys() & {"id", "call_id", "tool_call_id", "tool_use_id"}:
            by_id.setdefault(node[key], []).extend(re.findall("call([A-D])", json.dumps(node)))
    assert [set(names) for names in by_id.values()] == [{"A"}, {"B"}, {"C"}, {"D"}]


def png(width, height, size=0):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height) + bytes(size)


def jpeg(width, height):
    return b"\xff\xd8\xff\xe0\0\4..\xff\xff\xc2\0\x11\x08" + struct.pack(">HH", height, width)


def webp(kind, header):
    return b"RIFF\0\0\0\0WEBP" + kind + bytes(4) + header


def shown(*pictures):
    shots = [each if isinstance(each, Image) else Image(each) for each in pictures]
    asked = Message("assistant", tool_calls=[BUILD])
    return [Message("user", "hi"), asked, Message.tool_result(BUILD, ["Here.", *shots])]


@pytest.mark.parametrize(
    "picture",
    [
        png,
        jpeg,
        lambda width, height: b"GIF89a" + struct.pack("<HH", width, height),
        lambda width, height: webp(b"VP8 ", bytes(6) + struct.pack("<HH", width, height)),
        lambda width, height: webp(b"VP8L", struct.pack("<xI", width - 1 | height - 1 << 14)),
        lambda width, height: webp(b"VP8X", struct.pack("<4xHxHx", width - 1, height - 1)),
    ],
)
def test_a_tools_picture_over_claudes_size_in_pixels_becomes_a_note(picture):
    text = json.dumps(body_for(CLAUDE, shown(picture(40, 8001), picture(40, 8000))))
    assert "it is 40 by 8001 pixels" in text and text.count('"base64"') == 1
    assert "cannot be shown" not in json.dumps(body_for("openai/m", shown(picture(40, 8001))))


@pytest.mark.parametrize(
    "model, picture, said",
    [
        (CLAUDE, png(1, 1, 7_900_000), "7,900,024 bytes"),
        ("openrouter/anthropic/claude-sonnet-5-5", png(1, 1, 4_000_000), "limit is 3,932,160"),
        (GEMINI, png(1, 1, 15_000_000), "limit is 15,000,000"),
        ("openai/m", Image(b"<svg/>", media_type="image/svg+xml"), "takes no image/svg+xml"),
    ],
    ids=range(4),
)
def test_so_does_one_of_too_many_bytes_or_another_type(model, picture, said):
    assert said in json.dumps(body_for(model, shown(picture)))


def test_a_users_own_picture_and_one_with_no_header_are_sent():
    messages = [*shown(b"\x89PNG"), Message("user", Image(png(40, 9000)))]
    assert json.dumps(body_for(CLAUDE, messages)).count('"base64"') == 2


@pytest.mark.parametrize(
    "vendor, said",
    [
        (
            "anthropic",
            "exceed max allowed size for many-image requests: 2000 pixels",
        ),
        ("anthropic", "image exceeds 5 MB maximum: 5000 bytes > 400 bytes"),
        (
            "openai-responses",
            "35721 patches after processing, exceeding the limit of 30000.",
        ),
    ],
)
def test_a_refusal_that_states_a_limit_teaches_it(server, vendor, said):
    server.play(refuse(400, said), "ok")
    assert (
        server.connect(vendor).complete(shown(png(6048, 6048, 999), *[png(9, 9)] * 20)).text == "ok"
    )
    assert [request.body.count(b"cannot be shown") for request in server.requests] == [0, 1]


@pytest.mark.parametrize("model", [GEMINI, "openrouter/google/gemini-3-pro"])
@pytest.mark.parametrize("beside", [{"minimum": 1}, {"anyOf": [{"minimum": 1}]}])
def test_rules_beside_a_reference_still_hold_at_gemini(model, beside):
    schema = as_sent(model, having({"$ref": "#/$defs/n", **beside}, **{"$defs": {"n": WHOLE}}))
    assert all(len(node) == 1 for node in subschemas(schema) if "$ref" in node)
    assert [fits(schema, {"a": value}) for value in (1, 0, 1.5)] == [True, False, False]


def test_two_definitions_of_one_name_stay_apart():
    fields = {"a": {"$ref": "#/$defs/id"}, "b": {"$ref": "#/definitions/id"}}
    given = {"properties": fields, "$defs": {"id": TEXT}, "definitions": {"id": WHOLE}}
    schema = as_sent("openai/m", {"type": "object", **given})
    assert fits(schema, {"a": "x", "b": 1})
    assert not fits(schema, {"a": 1}) and not fits(schema, {"b": "x"})


def test_branches_that_share_a_definition_share_its_fields():
    base = {"$ref": "#/$defs/base"}
    branches = [{**base, "properties": {name: TEXT}} for name in "bc"]
    given = {"anyOf": branches, "$defs": {"base": having(WHOLE, required=["a"])}}
    schema = as_sent("openai/m", given)
    assert (schema["properties"], schema["required"]) == ({"a": WHOLE, "b": TEXT, "c": TEXT}, ["a"])


def test_parameters_that_are_no_object_are_told_in_words():
    schema = as_sent("openai/m", TEXT)
    assert schema["type"] == "object" and '"type":"string"' in schema["description"]


def test_a_strict_tool_has_no_all_of():
    given = having({"allOf": [WHOLE]}, required=["a"], additionalProperties=False)
    assert as_sent("openai/m", given, strict=True)["properties"] == {"a": {"anyOf": [WHOLE]}}


def test_a_call_of_another_tool_passes_beside_one_that_was_renamed(server):
    server.play(call("plain", {"n": 1}))
    reply = server.connect().complete("hi", tools=[Tool(LONG), Tool("plain")])
    assert [(each.name, each.arguments) for each in reply.tool_calls] == [("plain", {"n": 1})]


def test_a_jpeg_whose_size_is_not_found_is_sent():
    endless = b"\xff\xd8" + b"\xff\xe0\0\2" * 1001
    assert json.dumps(body_for(CLAUDE, shown(endless))).count('"base64"') == 1


def test_a_definition_that_two_others_use_is_no_cycle():
    def closed(**fields):
        rules = {"required": list(fields), "additionalProperties": False}
        return {"type": "object", "properties": fields, **rules}

    a, b, leaf = ({"$ref": f"#/$defs/{name}"} for name in ("a", "b", "leaf"))
    definitions = {"a": closed(x=leaf), "b": closed(y=leaf), "leaf": closed(n=WHOLE)}
    body = body_for(CLAUDE, schema=closed(a=a, b=b) | {"$defs": definitions})
    assert body["output_config"]["format"]["schema"]["$defs"] == definitions
