"""Messages, attachments, requests and OpenAI-style dicts."""

import base64
import subprocess
import sys

import attrs
import pytest
from openai.types.chat import ChatCompletionMessage

from reasonix import (
    ConfigError,
    File,
    Image,
    InvalidToolCall,
    Message,
    Request,
    Tool,
    ToolCall,
    Usage,
)
from reasonix.testing import ScriptedProvider

from .observe import PDF, PNG

PNG_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def test_values_are_frozen_and_slotted():
    message = Message("user", ["a", Image(PNG), "b"])
    assert (
        message.text == "ab" and not hasattr(message, "__dict__") and "pixels" not in repr(message)
    )
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        message.role = "system"


def test_usage_adds():
    assert Usage(1, 2, 3, 4, 5) + Usage(10, 20) == Usage(11, 22, 3, 4, 5)
    with pytest.raises(TypeError):
        Usage() + 1


def test_a_path_is_read_when_the_part_is_made(tmp_path):
    path = tmp_path / "misnamed.jpg"
    path.write_bytes(PNG)
    image, file = Image(path), File(str(path))
    path.unlink()
    assert image == Image(PNG) == Image(PNG_URL) and image.media_type == "image/png"
    assert (file.name, file.data) == ("misnamed.jpg", PNG)


def test_attach_tells_images_from_documents(server, tmp_path):
    server.play("seen")
    (tmp_path / "a").write_bytes(PNG)
    (tmp_path / "b").write_bytes(PDF)
    urls = "https://pictures.test/a.png?size=2", "HTTPS://papers.test/1234"
    flags = [f"--attach={source}" for source in (tmp_path / "a", tmp_path / "b", *urls)]
    command = [sys.executable, "-m", "reasonix", "ask", "-m", "anthropic/m", *flags, "Look."]
    subprocess.run([*command, "--base-url", server.url], check=True, input=b"")
    blocks = server.requests[0].json["messages"][0]["content"]
    assert [b["type"] for b in blocks if b["type"] != "text"] == ["image", "document"] * 2


def test_a_text_file_is_known_by_its_content(tmp_path):
    (tmp_path / "query.sql").write_text("SELECT 1")
    assert (
        File(tmp_path / "query.sql").media_type == File(b"all:\n\tmake").media_type == "text/plain"
    )


def test_a_request_keeps_a_copy_of_its_dicts():
    extra = {"nested": {"n": 1}}
    request = Request("hi", extra=extra)
    extra["nested"]["n"] = 2
    assert request.extra == {"nested": {"n": 1}}


def sent(request, **settings):
    provider = ScriptedProvider("ok")
    provider.complete(request, **settings)
    return provider.requests[0]


def test_keywords_replace_a_requests_own_settings():
    request = sent(Request("hi", temperature=1, stop="."), temperature=0)
    assert (request.temperature, request.stop) == (0, (".",))


def test_openai_dicts_are_read_whole():
    def function(call_id, arguments):
        return {
            "id": call_id,
            "type": "function",
            "function": {"name": "f", "arguments": arguments},
        }

    parts = [
        {"type": "text", "text": "Look", "cache_control": {"type": "ephemeral"}},
        {"type": "image_url", "image_url": {"url": PNG_URL, "detail": "low"}},
        {"type": "file", "file": {"filename": "a", "file_data": "data:application/pdf;base64,"}},
        Image(PNG),
    ]
    calls = [function("1", '{"n": 1}'), function("2", {"n": 2}), function("3", "{")]
    request = Request(
        [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "name": "ann", "content": parts},
            {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "1", "name": "f", "content": "done"},
            ChatCompletionMessage(role="assistant", refusal="No."),
        ],
        tools=[{"type": "function", "function": {"name": "f", "strict": True}}, {"name": "g"}],
        tool_choice={"type": "function", "function": {"name": "f"}},
    )
    empty = File(b"", media_type="application/pdf", name="a")
    assert request.messages == (
        Message("system", "Be brief."),
        Message("user", ["Look", Image(PNG, detail="low"), empty, Image(PNG)], name="ann"),
        Message(
            "assistant",
            reasoning="hm",
            tool_calls=[ToolCall("1", "f", {"n": 1}), ToolCall("2", "f", {"n": 2})],
            invalid_tool_calls=[InvalidToolCall("3", "f", "{")],
        ),
        Message("tool", "done", tool_call_id="1"),
        Message("assistant", "No."),
    )
    assert (request.tools, request.tool_choice) == ((Tool("f", strict=True), Tool("g")), "f")


def with_part(part):
    return Request([{"role": "user", "content": [part]}])


@pytest.mark.parametrize(
    "make, said",
    [
        (lambda: Message("robot"), "role"),
        (lambda: Message("user", b"bytes"), "content"),
        (lambda: Message("tool", "a"), "tool_call_id"),
        (lambda: Message("user", tool_calls=[ToolCall("1", "f")]), "assistant"),
        (lambda: Message("assistant", tool_calls=[{}]), "ToolCall"),
        (lambda: Tool(""), "name"),
        (lambda: Tool("f", "", "schema"), "JSON Schema"),
        (lambda: Image("no-such-file.png"), "cannot read no-such-file.png"),
        (lambda: Image(PDF), "use File"),
        (lambda: Image(7), "not int"),
        (lambda: Image("data:image/png;base64,@"), "data URL"),
        (lambda: Image("data:text/plain,hello"), "data URL"),
        (lambda: Image("https://[broken"), "valid URL"),
        (lambda: File(b"\x01\x02\x03"), "media_type"),
        (lambda: Request([]), "at least one"),
        (lambda: Request({"role": "user"}), "must be a list"),
        (lambda: Request(["hi"]), r"expected a message, got str\. Write Message\("),
        (lambda: Request("hi", tools=[print]), "an Agent runs functions"),
        (lambda: sent("hi", output=int), r"\.run\(prompt, output="),
        (lambda: sent("hi", system="Be brief."), r'Message\("system"'),
        (lambda: Request([{"role": "user", "contnet": "hi"}]), "contnet"),
        (lambda: Request([{"role": 1}]), "must be a str"),
        (lambda: Request([{"role": "assistant", "tool_calls": [{"function": {}}]}]), "needs an id"),
        (lambda: with_part({"type": "input_audio"}), "input_audio"),
        (lambda: with_part({"type": "image_url", "image_url": __file__}), "URL"),
        (lambda: Request("hi", tools=[Tool("f"), Tool("f")]), "same name"),
        (lambda: Request("hi", tools=[{"type": "web_search"}]), "extra"),
        (lambda: Request("hi", tool_choice="f"), "tool_choice"),
        (lambda: Request("hi", tool_choice={}), "tool_choice"),
        (lambda: Request("hi", tool_choice="required"), "needs tools"),
        (lambda: Request("hi", effort="hard"), "effort"),
        (lambda: Request("hi", search={"max_uses": 1}), "options go in extra"),
        (lambda: Request([{"type": "ai", "additional_kwargs": {}, "tool_calls": [1]}]), "objects"),
        (lambda: sent("hi", top_p=0.5), r"goes in extra=\{'top_p'"),
        (lambda: Request("hi", stop=[""]), "stop"),
        (lambda: Request("hi", temperature="0"), "temperature"),
        (lambda: Request("hi", max_tokens=1.5), "max_tokens"),
        (lambda: Request("hi", schema=int), "dicts"),
        (lambda: sent("hi", max_token=1), "Did you mean 'max_tokens'"),
    ],
)
def test_a_wrong_value_is_refused_with_its_cause(make, said):
    with pytest.raises(ConfigError, match=said):
        make()


@pytest.mark.parametrize(
    "name, advice",
    [
        ("max_cost", "run(prompt, max_cost="),
        ("spend_limit", "run(prompt, max_cost="),
        ("timeout", "Timeouts(total="),
        ("max_retries", "Retry(attempts="),
        ("max_steps", "Agent(model, "),
        ("response_format", "schema="),
        ("ceiling", "Choose from"),
    ],
)
def test_only_a_vendors_field_is_advised_into_extra(name, advice):
    with pytest.raises(ConfigError) as caught:
        sent("hi", **{name: 1})
    assert advice in str(caught.value) and "extra" not in str(caught.value)


def test_messages_and_tools_may_come_from_any_iterable():
    tools = {"f": Tool("f")}
    request = Request((Message("user", text) for text in "ab"), tools=tools.values())
    assert request == Request([Message("user", "a"), Message("user", "b")], tools=[Tool("f")])
