"""The Responses door, with the openai SDK and without."""

import base64
import json

import pytest

from reasonix import Citation, File, Image, Logprob, Message, Reasoning, Text, ToolCall
from reasonix.testing import call, cut, fail, finish, think

from ..observe import PDF, PNG
from .conftest import HI, SCHEMA, WIRES, Says, events, ignored, post, refused

WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
PICTURE = {"type": "input_image", "image_url": "https://x.test/a.png"}

both_ways = pytest.mark.parametrize("stream", [False, True])


def ask(client, stream, items=(HI,), **more):
    asked = {"model": "m", "input": list(items), **more}
    if not stream:
        return client.responses.create(**asked)
    with client.responses.stream(**asked) as answer:
        return answer.get_final_response()


def output(broker, stream, **body):
    response = post(broker, "responses", stream=stream, **body)
    if not stream:
        return response.json()["output"]
    return [e["item"] for e in events(response) if e["type"] == "response.output_item.done"]


@both_ways
@pytest.mark.parametrize("vendor", WIRES)
def test_a_tool_loop_goes_on_at_another_replica(server, behind, gpt, vendor, stream):
    server.play([think("deep"), "Let me see.", call("weather", {"city": "Oslo"})], "Cold.")
    first = ask(gpt(behind(vendor)), stream, tools=[WEATHER])
    thought, *_, made = first.output
    assert (thought.summary[0].text, first.output_text) == ("deep", "Let me see.")
    assert (json.loads(made.arguments), first.usage.total_tokens) == ({"city": "Oslo"}, 15)
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "4 degrees"}
    second = ask(gpt(behind(vendor)), stream, [HI, *first.output, result], tools=[WEATHER])
    assert (second.output_text, second.status) == ("Cold.", "completed")
    body = server.requests[1].body
    assert b"4 degrees" in body and b"rx1_" not in body
    assert (b'"reasoning_content":"deep"' if vendor == "openai" else b"signed") in body


def test_events_are_numbered_and_items_do_not_overlap(start):
    chunks = [Reasoning("a"), Text("b"), Reasoning("c"), Text("d")]
    message = Message("assistant", "bd", reasoning="ac", tool_calls=[ToolCall("1", "f")])
    seen = events(post(start(Says(message, "tool_calls", chunks=chunks)), "responses", stream=True))
    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
    places = [event["output_index"] for event in seen if "output_index" in event]
    assert places == sorted(places)
    done = [event["item"] for event in seen if event["type"] == "response.output_item.done"]
    assert done == seen[-1]["response"]["output"]
    assert [item["type"] for item in done] == ["reasoning", "message", "reasoning", "function_call"]
    assert [item["summary"][0]["text"] for item in done[::2]] == ["a", "c"]
    assert [event["delta"] for event in seen if "delta" in event] == ["a", "b", "d", "{}"]


@both_ways
def test_turns_in_a_row_come_back_each_with_its_signature(start, stream):
    says = Says(Message("assistant", "Hello.", reasoning="hm", state={"vendor": "v"}))
    broker = start(says)
    items = output(broker, stream)
    post(broker, "responses", input=[HI, *items, *items])
    assert says.requests[1].messages[1:] == (says.reply.message,) * 2


@pytest.mark.parametrize("end", [cut(), fail()])
def test_a_cut_fails_and_shows_no_call(server, broker, gpt, end):
    server.play(["half", call("weather", {"city": "Oslo"}), end])
    response = post(broker, "responses", stream=True)
    assert [event["type"] for event in events(response)[-2:]] == ["error", "response.failed"]
    assert "half" in response.text and "weather" not in response.text
    assert "completed" not in response.text
    with pytest.raises(pytest.importorskip("openai").APIError):
        list(gpt(broker).responses.create(model="m", input="hi", stream=True))


@pytest.mark.parametrize("reason", ["length", "content_filter"])
def test_a_turn_that_the_vendor_cut_short_is_incomplete(server, broker, reason):
    server.play(["So", call("weather", '{"ci'), finish(reason)])
    last = events(post(broker, "responses", stream=True))[-1]
    told = last["response"]["incomplete_details"]["reason"]
    assert (last["type"], told) == (
        "response.incomplete",
        reason.replace("length", "max_output_tokens"),
    )
    assert [item["status"] for item in last["response"]["output"]] == ["incomplete"]


@both_ways
def test_citations_log_probabilities_and_images_pass(start, gpt, stream):
    says = Says(
        Message("assistant", ["Cold.", Image(PNG)]),
        citations=(Citation("https://x.test", "X", None, 0, 4),),
        logprobs=(Logprob("Cold", -0.5, {"Hot": -2.0}),),
    )
    client = gpt(start(says))
    answer = ask(client, stream, include=["message.output_text.logprobs"], top_logprobs=1)
    message, image = answer.output
    (cited,), (scored,) = message.content[0].annotations, message.content[0].logprobs
    assert (cited.url, cited.start_index, cited.end_index) == ("https://x.test", 0, 4)
    assert (scored.logprob, scored.top_logprobs[0].token) == (-0.5, "Hot")
    assert base64.b64decode(image.result) == PNG and says.requests[0].logprobs == 1
    ask(client, stream, [HI, *answer.output, HI])
    assert says.requests[1].messages[1] == says.reply.message


def test_an_image_by_url_is_an_error(start):
    broker = start(Says(Message("assistant", Image("https://x.test/a.png"))))
    assert "image" in refused(post(broker, "responses"), 502)


KINDS = {
    "custom": (
        {"type": "custom", "name": "patch"},
        ToolCall("c", "patch", {"input": "*** Begin"}),
        {"type": "custom_tool_call", "name": "patch", "input": "*** Begin"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "done"},
    ),
    "namespace": (
        {"type": "namespace", "name": "mcp__city__", "tools": [WEATHER]},
        ToolCall("c", "mcp__city__weather"),
        {"type": "function_call", "namespace": "mcp__city__", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "done"},
    ),
    "shell": (
        {"type": "shell", "environment": {"type": "local"}},
        ToolCall("c", "shell", {"commands": ["ls"]}),
        {"type": "shell_call", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "done"}]},
    ),
    "local_shell": (
        {"type": "local_shell"},
        ToolCall("c", "local_shell", {"command": ["ls"], "type": "exec", "env": {}}),
        {"type": "local_shell_call", "action": {"command": ["ls"], "type": "exec", "env": {}}},
        {"type": "local_shell_call_output", "id": "c", "output": "done"},
    ),
    "apply_patch": (
        {"type": "apply_patch"},
        ToolCall("c", "apply_patch", {"type": "delete_file", "path": "a"}),
        {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a"}},
        {"type": "apply_patch_call_output", "call_id": "c", "output": "done"},
    ),
}


@both_ways
@pytest.mark.parametrize("tool, made, item, result", KINDS.values(), ids=KINDS)
def test_each_kind_of_tool_is_a_function_to_the_model(start, tool, made, item, result, stream):
    says = Says(Message("assistant", tool_calls=[made]), "tool_calls")
    broker = start(says)
    (sent,) = output(broker, stream, tools=[tool])
    assert sent == {**item, "id": sent["id"], "call_id": "c", "status": "completed"}
    assert [offered.name for offered in says.requests[0].tools] == [made.name]
    post(broker, "responses", tools=[tool], input=[HI, sent, result])
    _, turn, answer = says.requests[1].messages
    assert (turn.tool_calls, answer.tool_call_id) == ((made,), "c") and "done" in answer.text


def test_a_call_that_its_item_cannot_hold_is_an_error(start):
    says = Says(
        Message("assistant", tool_calls=[ToolCall("c", "patch", {"input": 1})]), "tool_calls"
    )
    response = post(start(says), "responses", tools=[KINDS["custom"][0]], stream=True)
    assert events(response)[-1]["type"] == "response.failed" and "call_id" not in response.text


def test_a_grammar_is_shown_to_the_model_and_long_names_stay_apart(server, behind):
    def offered(request):
        return [tool["function"] for tool in request.json["tools"]]

    grammar = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}
    inner = [{"type": "custom", "name": name, "format": grammar} for name in ("a", "b")]
    broker, tools = behind("openai"), [{"type": "namespace", "name": "n" * 70, "tools": inner}]
    server.play(lambda request: call(offered(request)[1]["name"], {"input": "x"}))
    response = post(broker, "responses", tools=tools)
    assert ignored(response) == ["tools.format"]
    first, second = offered(server.requests[0])
    assert "[a-z]+" in first["description"]
    assert first["name"] != second["name"] and len(first["name"]) == 64
    made = response.json()["output"][-1]
    assert (made["namespace"], made["name"]) == ("n" * 70, "b")


def test_deferred_tools_wait_for_the_clients_search(start):
    made = ToolCall("c", "tool_search", {"query": "rain"})
    says = Says(Message("assistant", tool_calls=[made]), "tool_calls")
    broker, later = start(says), {**WEATHER, "defer_loading": True}
    tools = [{"type": "tool_search", "execution": "client"}, later]
    (sent,) = output(broker, False, tools=tools)
    assert (sent["type"], sent["execution"]) == ("tool_search_call", "client")
    found = {"type": "tool_search_output", "call_id": "c", "tools": [later]}
    more = {"type": "additional_tools", "tools": [{**WEATHER, "name": "wind"}]}
    post(broker, "responses", tools=tools, input=[HI, sent, found, more])
    by_vendor = post(broker, "responses", tools=[{"type": "tool_search"}, later])
    assert ignored(by_vendor) == ["tools.tool_search"]
    offered = [[tool.name for tool in request.tools] for request in says.requests]
    assert offered == [["tool_search"], ["tool_search", "weather", "wind"], ["weather"]]
    assert says.requests[1].messages[1].tool_calls == (made,)


def test_content_and_settings_are_read(start):
    parts = [
        {"type": "input_text", "text": "Look"},
        {"type": "input_image", "image_url": "https://x.test/a.png", "detail": "high"},
        {"type": "input_file", "filename": "a", "file_data": base64.b64encode(PDF).decode()},
        {"type": "input_file", "file_url": "https://x.test/b.pdf"},
    ]
    says = Says()
    response = post(
        start(says),
        "responses",
        instructions="Be brief.",
        input=[
            {"role": "developer", "content": [{"type": "input_text", "text": t} for t in "ab"]},
            {"role": "user", "content": parts},
            {"type": "web_search_call", "id": "ws_1"},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
            {"role": "assistant", "content": "Never."},
        ],
        tools=[WEATHER, {**WEATHER, "name": "wind"}],
        tool_choice={"type": "allowed_tools", "mode": "required", "tools": [WEATHER]},
        text={"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
        reasoning={"effort": "low", "summary": "auto"},
        max_output_tokens=9,
        include=["web_search_call.action.sources"],
        store=True,
    )
    assert ignored(response) == ["include", "input.web_search_call", "store"]
    (request,) = says.requests
    media = [Image("https://x.test/a.png", detail="high"), File(PDF, name="a")]
    assert request.messages == (
        Message("system", "Be brief."),
        Message("system", "a\n\nb"),
        Message("user", ["Look", *media, File("https://x.test/b.pdf")]),
        Message("assistant", "No.\n\nNever."),
    )
    assert ([tool.name for tool in request.tools], request.tool_choice) == (["weather"], "required")
    assert (request.schema, request.effort, request.max_tokens) == (SCHEMA, "low", 9)
    assert response.json()["max_output_tokens"] == 9 and response.json()["store"] is False


def test_hints_reach_their_own_wire_and_are_named_on_another(server, behind):
    asked = {
        "text": {"verbosity": "low"},
        "truncation": "auto",
        "reasoning": {"effort": "low", "summary": "detailed", "context": "all_turns"},
    }
    assert ignored(post(behind("openai-responses"), "responses", **asked)) == []
    assert {name: server.requests[0].json[name] for name in asked} == asked
    response = post(behind("anthropic"), "responses", **asked)
    assert ignored(response) == ["reasoning.context", "truncation", "verbosity"]
    assert not asked.keys() & server.requests[1].json.keys()


def test_items_straight_from_openai_go_back_to_it_alone(server, behind):
    thought = {"type": "reasoning", "summary": [], "encrypted_content": "theirs"}
    said = {"type": "message", "role": "assistant", "content": "Hm.", "phase": "commentary"}
    summed = {"type": "compaction", "encrypted_content": "summed"}
    items = [HI, {**thought, "id": "rs_1"}, said, HI]
    own, other = behind("openai-responses"), behind("gemini")
    assert ignored(post(own, "responses", input=[HI, summed, *items[1:]])) == []
    assert server.requests[0].json["input"][1:4] == [summed, thought, said]
    assert ignored(post(other, "responses", input=items)) == ["input.encrypted_content"]
    assert b"theirs" not in server.requests[1].body
    assert "compaction" in refused(post(other, "responses", input=[summed, HI]))


def test_a_search_that_the_operator_allows_works_on_any_wire(server, behind):
    search = {"type": "web_search", "search_context_size": "low"}
    asked = {"tools": [search], "tool_choice": {"type": "web_search"}}
    own, other = (behind(name, allow_extra=["search"]) for name in ("openai-responses", "gemini"))
    assert ignored(post(own, "responses", **asked)) == []
    assert {name: server.requests[0].json[name] for name in asked} == asked
    left_out = ["tool_choice", "web_search.search_context_size"]
    for choice in (asked["tool_choice"], "required"):
        assert ignored(post(other, "responses", tools=[search], tool_choice=choice)) == left_out
        assert b"googleSearch" in server.requests[-1].body
    unable = behind("deepseek", allow_extra=["search"])
    assert ignored(post(unable, "responses", tools=[search])) == ["tools.web_search"]
    offline = [{"type": "web_search", "external_web_access": False}]
    assert ignored(post(other, "responses", tools=offline)) == ["tools.web_search"]


@both_ways
def test_the_work_of_the_vendors_tools_is_shown_and_goes_back_once(start, stream):
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    says = Says(Message("assistant", "Cold.", state={"layout": [{"with": searched}, {"text": 5}]}))
    broker = start(says)
    items = output(broker, stream)
    assert searched in items and ignored(post(broker, "responses", input=[HI, *items, HI])) == []
    assert says.requests[1].messages[1] == says.reply.message


def test_a_response_of_the_broker_cannot_be_continued_by_its_id(behind):
    broker = behind("openai-responses", allow_extra=["previous_response_id"])
    earlier = post(broker, "responses").json()["id"]
    assert "stores no" in refused(post(broker, "responses", previous_response_id=earlier))


def test_the_output_of_a_stored_call_is_refused_and_not_dropped(behind):
    broker = behind("openai-responses", allow_extra=["previous_response_id"])
    items = [{"type": "function_call_output", "call_id": "c", "output": "4"}, HI]
    response = post(broker, "responses", previous_response_id="resp_1", input=items)
    assert "needs its call" in refused(response)


@pytest.mark.parametrize(
    "body, said",
    [
        ({"input": [{"id": "msg_1"}]}, "stores no items"),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": [{"role": "tool", "content": "x"}]}, "a role is"),
        ({"input": [{"role": "system", "content": [PICTURE]}, HI]}, "takes only text"),
        ({"input": [{"role": "user", "content": [{"type": "input_video"}]}]}, "input_video"),
        ({"input": [{**HI, "content": [{"type": "input_file", "file_url": __file__}]}]}, "URL"),
        ({"input": [{**HI, "content": [{"type": "input_file", "file_data": __file__}]}]}, "data"),
        ({"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "mcp"}]}]}, "namespace"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "pass on"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "x"}}, "tool_choice"),
        ({"tool_choice": "weather"}, "tool_choice"),
        ({"text": {"format": {"type": "xml"}}}, "text.format"),
        ({"input": None}, "at least one"),
    ],
)
def test_a_wrong_request_is_a_400(server, broker, body, said):
    assert said in refused(post(broker, "responses", **body))
    assert server.requests == []


@both_ways
def test_an_answer_that_ran_out_while_thinking_has_its_thoughts(server, broker, stream):
    server.play([think("Let me see"), finish("length")])
    item = output(broker, stream)[0]
    assert item["type"] == "reasoning" and "Let me see" in json.dumps(item)
