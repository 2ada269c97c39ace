"""The Messages door, with the anthropic SDK and without."""

import base64
import json

import pytest
import requests

from reasonix import Citation, File, Image, Message, Reasoning, Text, ToolCall, Usage
from reasonix.testing import call, cut, fail, finish, raw, refuse, think

from ..observe import PDF, PNG
from .conftest import HI, SCHEMA, WIRES, Says, events, ignored, post, refused

TOOLS = [{"name": "weather", "input_schema": SCHEMA}]
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 2}
MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
CLAUDE = "anthropic/claude-sonnet-5-5"


def ask(client, stream, messages=(HI,), **more):
    asked = {"model": "m", "max_tokens": 4000, "messages": list(messages), **more}
    if not stream:
        return client.messages.create(**asked)
    with client.messages.stream(**asked) as answer:
        return answer.get_final_message()


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def text(words, **more):
    return {"type": "text", "text": words, **more}


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
@pytest.mark.parametrize("vendor", WIRES)
def test_a_tool_loop_goes_on_at_another_replica(server, behind, claude, vendor, stream):
    server.play([think("deep"), "Let me see.", call("weather", {"city": "Oslo"})], "Cold.")
    first = ask(claude(behind(vendor)), stream, tools=TOOLS)
    thought, said, use = first.content
    assert (thought.thinking, said.text, use.input) == ("deep", "Let me see.", {"city": "Oslo"})
    assert (first.stop_reason, first.usage.input_tokens) == ("tool_use", 10)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "4 degrees"}
    history = [HI, {"role": "assistant", "content": first.content}, user(result)]
    second = ask(claude(behind(vendor)), stream, history, tools=TOOLS)
    assert ([block.text for block in second.content], second.stop_reason) == (["Cold."], "end_turn")
    body = server.requests[1].body
    assert b"4 degrees" in body and b"rx1_" not in body
    assert (b'"reasoning_content":"deep"' if vendor == "openai" else b"signed") in body


@both_ways
def test_a_turn_of_text_ends_in_its_text_and_keeps_its_signature(server, behind, claude, stream):
    server.play([think("deep"), "Hel", "lo."])
    client = claude(behind("anthropic"))
    first = ask(client, stream)
    assert [block.type for block in first.content] == ["thinking", "text"]
    ask(client, stream, [HI, {"role": "assistant", "content": first.content}, HI])
    thought, *said = server.requests[1].json["messages"][1]["content"]
    assert "signed" in thought["signature"] and "".join(b["text"] for b in said) == "Hello."


@both_ways
def test_a_signature_without_thinking_has_a_block_only_if_the_turn_goes_on(start, claude, stream):
    state = {"vendor": "v", "mark": 1}
    plain = Says(Message("assistant", "Hello.", state=state))
    assert [block.type for block in ask(claude(start(plain)), stream).content] == ["text"]
    calling = Says(Message("assistant", tool_calls=[ToolCall("a", "weather")], state=state))
    client = claude(start(calling))
    first = ask(client, stream)
    assert [block.type for block in first.content] == ["redacted_thinking", "tool_use"]
    ask(client, stream, [HI, {"role": "assistant", "content": first.content}])
    assert calling.requests[1].messages[1] == calling.reply.message


@both_ways
def test_paused_turns_say_so_and_go_back_one_by_one(start, claude, stream):
    paused = Says(Message("assistant", "Let me search.", state={"paused": True}), "other")
    client = claude(start(paused))
    first = ask(client, stream)
    assert first.stop_reason == "pause_turn"
    ask(client, stream, [HI, {"role": "assistant", "content": first.content * 2}])
    _, *turns = paused.requests[1].messages
    assert turns == [paused.reply.message] * 2


def test_unseen_thinking_of_claude_has_a_block_for_its_signature(server, behind, claude):
    server.play([think(""), "Hello."])
    for stream in (True, False):
        answer = ask(claude(behind(CLAUDE)), stream, thinking={"type": "adaptive"})
        assert answer.content[0].thinking == "" and len(answer.content[0].signature) > 20


def test_reasoning_after_text_joins_the_one_thinking_block(start, claude):
    chunks = [Reasoning("a"), Text("b"), Reasoning("c"), Text("d")]
    says = Says(Message("assistant", "bd", reasoning="ac"), chunks=chunks)
    client = claude(start(says))
    answer = ask(client, True)
    assert (answer.content[0].thinking, answer.content[1].text) == ("ac", "bd")
    ask(client, True, [HI, {"role": "assistant", "content": answer.content}, HI])
    assert says.requests[1].messages[1] == says.reply.message


@pytest.mark.parametrize("end", [cut(), fail()])
def test_a_cut_is_an_error_event_and_shows_no_call(server, broker, claude, end):
    server.play(["half", call("weather", {"city": "Oslo"}), end])
    response = post(broker, "messages", stream=True)
    assert "half" in response.text and "weather" not in response.text
    assert events(response)[-1]["error"]["type"] == "api_error"
    assert "message_delta" not in response.text and "message_stop" not in response.text
    for stream in (True, False):
        with pytest.raises(pytest.importorskip("anthropic").APIStatusError):
            ask(claude(broker), stream)


@pytest.mark.parametrize("reason, told", [("length", "max_tokens"), ("content_filter", "refusal")])
def test_a_call_that_the_vendor_cut_short_is_left_out(server, broker, reason, told):
    server.play([call("weather", '{"ci'), finish(reason)])
    answer = post(broker, "messages").json()
    assert (answer["stop_reason"], answer["content"]) == (told, [])


@pytest.mark.parametrize(
    "reply, status, kind",
    [
        (refuse(529), 529, "overloaded_error"),
        (refuse(429), 429, "rate_limit_error"),
        (refuse(401), 502, "api_error"),
        (refuse(400), 400, "invalid_request_error"),
    ],
)
def test_errors_have_anthropics_shape(server, broker, reply, status, kind):
    server.play(reply)
    response = post(broker, "messages", stream=True)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)


def test_the_brokers_own_errors_have_that_shape_too(broker):
    anonymous = requests.post(f"{broker.url}/v1/messages?beta=true", json={})
    assert anonymous.json()["error"]["type"] == "authentication_error"
    assert post(broker, "messages", model="x").json()["error"]["type"] == "not_found_error"


@pytest.mark.parametrize(
    "said", ["maximum context length is 8", "prompt is too long: 9 tokens > 8"]
)
def test_an_overflow_is_worded_as_claude_code_expects(server, broker, said):
    server.play(refuse(400, said))
    message = refused(post(broker, "messages"))
    assert message.count("prompt is too long") == 1 and said in message


def test_usage_counts_cached_tokens_apart_and_is_never_missing(start):
    usage = post(start(Says(usage=Usage(100, 5, 60, 30))), "messages").json()["usage"]
    names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    assert [usage[name] for name in names] == [10, 60, 30]
    assert post(start(Says(usage=None)), "messages").json()["usage"]["input_tokens"] > 0


def test_both_versions_are_served_and_no_other(behind):
    broker = behind("openai")
    for version in ("2023-06-01", "2026-10-21"):
        assert post(broker, "messages", {"anthropic-version": version}).ok
    assert "2026-10-21" in refused(post(broker, "messages", {"anthropic-version": "2023-01-01"}))


def test_tokens_are_counted_by_the_provider(start, claude):
    class Counts(Says):
        def _count_tokens(self, request, cancel):
            return 40 + len(request.tools) + len(request.messages)

    client = claude(start(Counts())).messages
    assert client.count_tokens(model="m", messages=[HI], system="s", tools=TOOLS).input_tokens == 43


def test_cache_marks_reach_claude_and_replace_ours(server, behind):
    asked = {
        "system": [text("one", **MARK), text("two")],
        "tools": [{**TOOLS[0], **MARK}],
        "messages": [user(text(""), text("a", **MARK), text("b"))],
    }
    assert ignored(post(behind(CLAUDE), "messages", **asked)) == []
    sent = server.requests[0].json
    assert sent["system"] == asked["system"] and sent["tools"] == asked["tools"]
    assert sent["messages"] == [user(text("a", **MARK), text("b"))]
    assert ignored(post(behind("gemini"), "messages", **asked)) == ["cache_control"]
    assert b"ephemeral" not in server.requests[1].body


def test_marks_on_calls_results_and_later_system_text_reach_claude(server, behind):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}, **MARK}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("4", **MARK)]}
    later = {"role": "system", "content": [text("Be brief.", **MARK)]}
    history = [HI, {"role": "assistant", "content": [use]}, user(result), later]
    assert post(behind(CLAUDE), "messages", messages=history).ok
    assert server.requests[0].body.count(b'"ttl":"1h"') == 3


@pytest.mark.parametrize(
    "settings, effort",
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 1500}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 20000}, "max_tokens": 30000}, "high"),
        ({"thinking": {"type": "disabled"}}, "none"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "medium"}}, "medium"),
        ({"output_config": {"effort": "low"}, "max_tokens": 50}, "low"),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, None),
    ],
)
def test_thinking_reaches_claude_as_it_is_and_others_as_effort(server, behind, settings, effort):
    assert ignored(post(behind("anthropic"), "messages", **settings)) == []
    for name in ("thinking", "output_config"):
        assert server.requests[0].json.get(name) == settings.get(name)
    assert ignored(post(behind("openai"), "messages", **settings)) == (
        [] if effort else ["thinking"]
    )
    assert server.requests[1].json.get("reasoning_effort") == effort
    assert "thinking" not in server.requests[1].json


def test_only_harmless_betas_and_edits_pass(server, behind):
    betas = {"anthropic-beta": "interleaved-thinking-2025-05-14, mcp-client-2025-11-20"}
    clear, compact = {"type": "clear_thinking_20251015"}, {"type": "compact_20260112"}
    edits = {"context_management": {"edits": [clear, compact]}}
    response = post(behind(CLAUDE), "messages", betas, **edits)
    assert ignored(response) == ["anthropic-beta", "context_management"]
    assert "mcp" not in server.requests[0].headers["anthropic-beta"]
    assert "interleaved" in server.requests[0].headers["anthropic-beta"]
    assert server.requests[0].json["context_management"] == {"edits": [clear]}
    allowing = behind(CLAUDE, allow_extra=["mcp_servers", "context_management"])
    assert ignored(post(allowing, "messages", betas, **edits)) == []
    assert "mcp" in server.requests[1].headers["anthropic-beta"]
    assert server.requests[1].json["context_management"] == edits["context_management"]


def test_what_claude_code_adds_is_left_out_for_another_model(server, start):
    server.play("ok")
    provider = server.connect("deepseek/deepseek-chat")
    provider.catalog = "deepseek"
    asked = {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Be brief.")],
        "tools": [{**TOOLS[0], "defer_loading": True}, {"type": "tool_search_tool_regex"}],
        "metadata": {"user_id": "u"},
        "speed": "fast",
        "max_tokens": 128000,
    }
    assert ignored(post(start(provider), "messages", **asked)) == [
        *("max_tokens", "metadata", "speed", "system.billing_header"),
        *("tools.defer_loading", "tools.tool_search"),
    ]
    sent = server.requests[0].json
    assert (sent["max_tokens"], sent["messages"][0]["content"]) == (8192, "Be brief.")


def test_content_and_settings_are_read(start):
    def source(kind, data):
        return {"type": "base64", "media_type": kind, "data": base64.b64encode(data).decode()}

    image = {"type": "image", "source": source("image/png", PNG)}
    found = {
        "type": "search_result",
        "title": "T",
        "source": "s",
        "content": [text("x"), text("y")],
    }
    results = [image, {"type": "tool_reference", "tool_name": "f"}, found]
    says = Says()
    response = post(
        start(says),
        "messages",
        messages=[
            user(
                {"type": "tool_result", "tool_use_id": "a", "content": results, "is_error": True},
                {"type": "document", "source": source("application/pdf", PDF), "context": "Old."},
                {"type": "image", "source": {"type": "url", "url": "https://x.test/a.png"}},
                {"type": "document", "source": {"type": "content", "content": [text("z"), image]}},
            )
        ],
        tools=TOOLS,
        tool_choice={"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
        stop_sequences=["."],
        top_k=3,
    )
    assert ignored(response) == []
    (request,) = says.requests
    hit = File(b"x\ny", media_type="text/plain", name="T (s)")
    made = File(b"z", media_type="text/plain")
    assert request.messages == (
        Message(
            "tool", [Image(PNG), "The tool f is available.", hit], tool_call_id="a", is_error=True
        ),
        Message("user", ["Old.", File(PDF), Image("https://x.test/a.png"), made, Image(PNG)]),
    )
    assert (request.tool_choice, request.schema, request.stop) == ("weather", SCHEMA, (".",))
    assert request.extra == {"top_k": 3, "parallel_tool_calls": False}


def test_thinking_straight_from_anthropic_goes_back_to_it_alone(server, behind):
    blocks = [{"type": "thinking", "thinking": "hm", "signature": "theirs"}, text("Hello.")]
    history = [HI, {"role": "assistant", "content": blocks}, HI]
    assert ignored(post(behind("anthropic"), "messages", messages=history)) == []
    assert server.requests[0].json["messages"][1]["content"] == blocks
    assert ignored(post(behind("gemini"), "messages", messages=history)) == ["messages.thinking"]
    assert b"theirs" not in server.requests[1].body


def test_tools_that_anthropic_defines_and_the_client_runs_need_claude(server, behind):
    bash = {"type": "bash_20250124", "name": "bash"}
    asked = {"tools": [bash], "tool_choice": {"type": "tool", "name": "bash"}}
    assert post(behind("anthropic"), "messages", **asked).ok
    assert {name: server.requests[0].json[name] for name in asked} == asked
    assert "input_schema" in refused(post(behind("openai"), "messages", **asked))


def test_system_messages_add_and_remove_tools(start):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    says = Says()
    changes = [
        change("removal", type="tool_reference", name="weather"),
        change("removal", type="tool_reference", name="tide"),
        change("addition", type="tool_reference", name="tide"),
        change("addition", type="tool_definition", definition={"name": "wind"}),
    ]
    broker = start(says)
    post(broker, "messages", tools=[*TOOLS, {"name": "tide"}], messages=[HI, *changes])
    assert [tool.name for tool in says.requests[0].tools] == ["tide", "wind"]
    assert says.requests[0].messages[-1].text == "The tool wind is available."
    search = change("addition", type="tool_definition", definition=SEARCH)
    assert "--allow-extra" in refused(post(broker, "messages", messages=[HI, search]))
    by_mcp = change("addition", type="mcp_tool_reference")
    assert "mcp_tool_reference" in refused(post(broker, "messages", messages=[HI, by_mcp]))


def test_a_search_that_the_operator_allows_works_on_any_wire(server, behind):
    asked = {"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}
    assert ignored(post(behind("anthropic", allow_extra=["search"]), "messages", **asked)) == []
    assert server.requests[0].json["tools"] == [SEARCH]
    response = post(behind("gemini", allow_extra=["search"]), "messages", **asked)
    assert ignored(response) == ["tool_choice", "web_search.max_uses"]
    assert b"googleSearch" in server.requests[1].body


@both_ways
def test_the_work_of_the_vendors_tools_is_shown_and_goes_back_once(server, start, claude, stream):
    use = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    layout = [{"with": use}, {"with": found}, {"text": 5, "with": {}}]
    says = Says(Message("assistant", "Cold.", state={"vendor": "anthropic", "layout": layout}))
    answer = ask(claude(start(says)), stream)
    shown = [block.to_dict() for block in answer.content]
    assert use in shown and found in shown
    server.play("ok")
    history = [HI, {"role": "assistant", "content": answer.content}, HI]
    ask(claude(start(server.connect("anthropic"))), stream, history, metadata={"user_id": "u"})
    assert server.requests[0].json["messages"][1]["content"] == [use, found, text("Cold.")]
    assert server.requests[0].json["metadata"] == {"user_id": "u"}


def test_citations_are_on_the_text_that_they_support(start, claude):
    web = Citation("https://x.test", "X", "cold", 5, 13)
    document = {"type": "document", "source": {"type": "text", "data": "It is wet there."}}
    cited = (
        web,
        Citation(None, "Notes", "wet", 13, 21),
        Citation("https://y.test", start=0, end=0),
    )
    client = claude(start(Says("Oslo is cold. And wet", citations=cited)))
    blocks = ask(client, False, [user(document)]).content
    assert [block.text for block in blocks] == ["Oslo ", "is cold.", " And wet"]
    (early,), (first,), (second,) = (block.citations for block in blocks)
    assert (early.url, first.url, first.cited_text) == ("https://y.test", "https://x.test", "cold")
    assert (second.start_char_index, second.end_char_index, second.document_index) == (6, 9, 0)
    (streamed,) = ask(client, True).content
    assert [one.cited_text for one in streamed.citations] == ["cold", "wet", ""]


def test_claudes_own_citations_keep_their_pages(start):
    page = {"type": "page_location", "cited_text": "q", "start_page_number": 4}
    layout = [{"text": 2, "with": {}}, {"text": 3, "with": {"citations": [page]}}]
    message = Message("assistant", "A bcd", state={"layout": layout})
    answer = post(start(Says(message, citations=(Citation(quote="q"),))), "messages").json()
    assert answer["content"] == [text("A "), text("bcd", citations=[page])]


def test_a_document_is_sent_to_claude_for_citing(server, behind):
    source = {"type": "text", "media_type": "text/plain", "data": "Facts."}
    document = {"type": "document", "source": source, "title": "t", "citations": {"enabled": True}}
    asked = {"messages": [user(document, text("Well?"))]}
    assert ignored(post(behind(CLAUDE), "messages", **asked)) == []
    assert server.requests[0].json["messages"][0]["content"][0] == document
    assert ignored(post(behind("openai"), "messages", **asked)) == ["citations"]
    assert b"Facts." in server.requests[1].body


def test_an_image_that_the_model_made_is_an_error(start):
    broker = start(Says(Message("assistant", ["Here.", Image(PNG)])))
    assert "image" in refused(post(broker, "messages"), 502)
    assert "image" in events(post(broker, "messages", stream=True))[-1]["error"]["message"]


@pytest.mark.parametrize(
    "body, said",
    [
        ({"messages": [{"role": "tool", "content": "x"}]}, "a role is"),
        ({"messages": ["hi"]}, "list of objects"),
        (
            {"messages": [user({"type": "container_upload", "file_id": "f"})]},
            "--allow-extra file_id",
        ),
        (
            {"messages": [user({"type": "image", "source": {"type": "url", "url": __file__}})]},
            "URL",
        ),
        ({"messages": [user({"type": "image", "source": {"type": "path"}})]}, "a source"),
        ({"messages": [user({"type": "tool_result"})]}, "tool_use_id"),
        ({"messages": [{"role": "assistant", "content": [{"type": "image"}]}]}, "assistant's"),
        ({"system": [{"type": "image"}]}, "system block"),
        ({"tool_choice": {"type": "all"}}, "tool_choice"),
        ({"max_tokens": -1}, "max_tokens"),
    ],
)
def test_a_wrong_request_is_a_400(server, broker, body, said):
    assert said in refused(post(broker, "messages", **body))
    assert server.requests == []


def claude_says(*blocks, **ending):
    """A scripted reply of exactly these blocks, on Claude's wire."""
    message = {"type": "message", "content": blocks, "stop_reason": "end_turn", **ending}
    return [raw(f"data: {json.dumps(message)}\n\n".encode()), cut()]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("vendor", WIRES)
def test_a_stop_sequence_is_named_in_front_of_any_wire(server, behind, claude, vendor, stream):
    client = claude(behind(vendor))
    own = claude_says(text("allow"), stop_reason="stop_sequence", stop_sequence="</v>")
    server.play(own if vendor == "anthropic" else ["allow</", "v> and so on"], "fine <")
    stopped, plain = (ask(client, stream, stop_sequences=["END", "</v>"]) for _ in range(2))
    told = [(a.content[0].text, a.stop_reason, a.stop_sequence) for a in (stopped, plain)]
    assert told == [("allow", "stop_sequence", "</v>"), ("fine <", "end_turn", None)]


@pytest.mark.parametrize("stream", [False, True])
def test_what_claude_says_of_its_ending_is_repeated(server, behind, claude, stream):
    client = claude(behind("anthropic"))
    box = {"id": "container_1", "expires_at": "2030-01-01T00:00:00Z"}
    server.play(
        claude_says(text("a"), stop_reason="model_context_window_exceeded", container=box),
        claude_says(stop_reason="refusal", stop_details={"type": "refusal", "category": "bio"}),
    )
    full, declined = ask(client, stream), ask(client, stream)
    assert (full.stop_reason, full.container.id) == ("model_context_window_exceeded", box["id"])
    assert (declined.stop_reason, declined.stop_details.category) == ("refusal", "bio")


@pytest.mark.parametrize("vendor", WIRES)
def test_limits_of_one_token_and_of_none_work_in_front_of_any_wire(server, behind, claude, vendor):
    broker = behind(vendor)
    assert ask(claude(broker), False, max_tokens=1).content[0].text == "ok"
    warmed = ask(claude(broker), False, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.input_tokens) == ([], "max_tokens", 10)
    sent = server.requests[1].json
    assert vendor != "anthropic" or (sent["max_tokens"] == 0 and not sent.get("stream"))
    assert "streamed" in refused(post(broker, "messages", max_tokens=0, stream=True))


@pytest.mark.parametrize("stream", [False, True])
def test_a_toolsets_call_and_the_browsers_state_make_the_round_trip(server, behind, claude, stream):
    client, tools = claude(behind("anthropic")), [{"type": "browser_toolset_20260801"}]
    use = {"type": "tool_use", "id": "a", "name": "new_tab", "input": {}, "toolset_name": "browser"}
    server.play(claude_says(use, stop_reason="tool_use"), "ok")
    first = ask(client, stream, tools=tools)
    assert first.content[-1].toolset_name == "browser"
    state = {"type": "browser_state", "tabs": []}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [state]}
    for blocks in (first.content, [use]):
        ask(
            client,
            stream,
            [HI, {"role": "assistant", "content": blocks}, user(result)],
            tools=tools,
        )
        _, called, answered = server.requests[-1].json["messages"]
        assert called["content"] == [use] and server.requests[-1].json["tools"] == tools
        (sent,) = answered["content"]
        assert (sent["toolset_name"], sent["content"]) == ("browser", [state])


@pytest.mark.parametrize("vendor", WIRES)
def test_every_result_of_a_running_call_reaches_the_model(server, behind, vendor):
    def use(call_id, name):
        block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        return {"role": "assistant", "content": [block]}

    def result(call_id, content, **more):
        return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}

    history = [
        *(HI, use("a", "weather"), user(result("a", "Started.", status="running"))),
        *(use("b", "wait"), user(result("b", "Over."), result("a", "4711", status="completed"))),
    ]
    tools = [*TOOLS, {"type": "wait_20261101", "name": "wait", "max_wait_seconds": 77}]
    assert ignored(post(behind(vendor), "messages", messages=history, tools=tools)) == []
    for word in (b"Started.", b"running", b"Over.", b"4711", b"77"):
        assert word in server.requests[0].body


@pytest.mark.parametrize(
    "name, beta", [("tools", "advisor-tool-2026-03-01"), ("speed", "fast-mode-2026-02-01")]
)
def test_a_beta_passes_with_the_name_that_needs_it(server, behind, name, beta):
    headers = {"anthropic-beta": beta}
    assert ignored(post(behind("anthropic"), "messages", headers)) == ["anthropic-beta"]
    assert ignored(post(behind("anthropic", allow_extra=[name]), "messages", headers)) == []
    assert server.requests[1].headers["anthropic-beta"] == beta


def test_a_system_message_is_cleared_at_the_next_user_message(start):
    says = Says()
    old, new = ({"role": "system", "content": t, "clear_at": "next_user_message"} for t in "ab")
    assert ignored(post(start(says), "messages", messages=[HI, old, HI, new])) == []
    assert [message.text for message in says.requests[0].messages] == ["hi", "hi", "b"]


def test_an_upload_to_the_container_is_a_stored_file(server, behind):
    upload = {"type": "container_upload", "file_id": "file_1"}
    assert "file_id" in refused(post(behind("anthropic"), "messages", messages=[user(upload)]))
    post(behind("anthropic", allow_extra=["file_id"]), "messages", messages=[user(upload)])
    assert server.requests[0].json["messages"][0]["content"] == [upload]


def test_every_model_is_active(broker, claude):
    pytest.importorskip("anthropic", "2.25")  # Python 3.9 has an older one, with no lifecycle.
    models = claude(broker).models
    assert [model.lifecycle for model in models.list()] == ["active", "active"]
    assert len(list(models.list(lifecycle=["deprecated", "active"]))) == 2
    assert list(models.list(lifecycle=["retired"])) == []


def test_a_quote_is_placed_in_the_document_that_has_it(start):
    pdf = {
        "type": "base64",
        "media_type": "application/pdf",
        "data": base64.b64encode(PDF).decode(),
    }
    sources = [pdf, {"type": "text", "data": "Dry."}, {"type": "text", "data": "Ten pages."}]
    asked = user(*({"type": "document", "source": source} for source in sources))
    says = Says("Ten", citations=(Citation(None, "Notes", "pages", 0, 3),))
    (block,) = post(start(says), "messages", messages=[asked]).json()["content"]
    (cited,) = block["citations"]
    assert (cited["document_index"], cited["start_char_index"]) == (2, 4)


def test_another_model_gets_a_browsers_state_as_text_and_a_wait_as_a_function(start):
    says, state = Says(), {"type": "browser_state", "tabs": [{"title": "Shop"}]}
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]}
    history = [HI, used, user({"type": "tool_result", "tool_use_id": "a", "content": [state]})]
    tools = [{"type": "wait_20261101", "name": "wait"}]
    assert ignored(post(start(says), "messages", messages=history, tools=tools)) == []
    (request,) = says.requests
    assert json.loads(request.messages[-1].text) == state
    assert "maximum" not in request.tools[0].parameters["properties"]["timeout_seconds"]


def test_an_images_transformations_are_named_as_ignored(start):
    source = {"type": "url", "url": "https://x.test/a.png"}
    image = {"type": "image", "source": source, "transformations": {"oversized_image": "error"}}
    response = post(start(Says()), "messages", messages=[user(image)])
    assert ignored(response) == ["image.transformations"]
