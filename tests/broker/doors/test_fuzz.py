"""Any JSON at any door gets an answer or a 4xx: never a 500, and never a dropped connection."""

import copy

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from reasonix import Message
from reasonix.broker import Broker
from reasonix.broker.routes import signatures
from reasonix.testing import ScriptedServer

from ..conftest import TOKEN
from .conftest import HI, SCHEMA, WIRES

PIXELS = "iVBORw0KGgpwaXhlbHM="
IMAGE = f"data:image/png;base64,{PIXELS}"
MARK = {"cache_control": {"type": "ephemeral", "ttl": "5m"}}
TEXT = {"type": "text", "text": "a", **MARK}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
STATE = {
    "layout": [
        {"with": {"type": "thinking", "thinking": "t", "signature": "s"}},
        {"text": 1, "with": {"phase": "commentary"}},
        {"call": "a", "with": {"thoughtSignature": "s"}},
    ],
    "cache": [{"part": 0, "ttl": "1h"}],
    "reasoning_details": [{"type": "reasoning.text"}],
    "paused": True,
    "prefill": False,
    "summary": False,
}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [
            TEXT,
            {"type": "image",
             "source": {"type": "base64", "media_type": "image/png", "data": PIXELS}},
            {"type": "document", "source": {"type": "text", "data": "d"}, "title": "t",
             "citations": {"enabled": True}},
            {"type": "search_result", "source": "s", "title": "t", "content": [TEXT]},
        ]},
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "t", "signature": "s"},
            TEXT,
            {"type": "tool_use", "id": "a", "name": "f", "input": {}},
        ]},
        {"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": [TEXT]},
        ]},
        {"role": "system", "content": [
            {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": FUNCTION}},
        ]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA, **MARK}],
    "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 2000},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "context_management": {"edits": [{"type": "clear_thinking"}]},
    "max_tokens": 4000, "temperature": 1, "top_k": 1, "metadata": {"user_id": "u"}, **MARK,
}  # fmt: skip
SAMPLES = {
    "messages": MESSAGES,
    "messages/count_tokens": MESSAGES,
    "embeddings": {
        "input": ["a"], "dimensions": 4, "encoding_format": "base64", "input_type": "query",
    },
    "chat/completions": {
        "messages": [
            {"role": "user", "name": "n", "content": [
                TEXT, {"type": "image_url", "image_url": {"url": IMAGE, "detail": "low"}},
            ]},
            {"role": "assistant", "reasoning_details": [{}], "tool_calls": [
                {"id": "a", "function": {"name": "f", "arguments": "{}"},
                 "extra_content": {"a": 1}},
            ]},
            {"role": "tool", "tool_call_id": "a", "content": "r"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "allowed_tools",
                        "allowed_tools": {"mode": "auto", "tools": [FUNCTION]}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "stream_options": {"include_usage": True}, "reasoning_effort": "low", "max_tokens": 4000,
        "parallel_tool_calls": False, "seed": 1, "stop": [], "logprobs": False, "top_logprobs": 0,
        "generationConfig": {}, "metadata": {"a": "b"},
    },
    "responses": {
        "instructions": "i",
        "input": [
            {"role": "user", "content": [
                {"type": "input_image", "image_url": IMAGE, "detail": "low"},
                {"type": "input_file", "filename": "a.txt",
                 "file_data": "data:text/plain;base64,YQ=="},
            ]},
            {"type": "reasoning", "summary": [{"text": "t"}], "encrypted_content": "e"},
            {"type": "message", "role": "assistant", "content": "a", "phase": "commentary"},
            {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n",
             "arguments": "{}"},
            {"type": "shell_call", "call_id": "b", "action": {"commands": []}},
            {"type": "function_call_output", "call_id": "a", "output": "r"},
            {"type": "tool_search_output", "call_id": "b", "tools": [FUNCTION]},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]},
            {"type": "custom", "name": "c",
             "format": {"type": "grammar", "syntax": "regex", "definition": "a"}},
            {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
            {"type": "shell", "environment": {"type": "local"}},
            {"type": "web_search"},
        ],
        "tool_choice": {"type": "custom", "name": "c"},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}, "verbosity": "low"},
        "reasoning": {"effort": "low", "summary": "auto", "context": "auto"},
        "include": ["reasoning.encrypted_content"], "truncation": "auto", "max_output_tokens": 4000,
    },
}  # fmt: skip


def places(value, path=()):
    """Yield the path to everything inside `value`, and what is there."""
    inside = enumerate(value) if isinstance(value, list) else ()
    for key, item in value.items() if isinstance(value, dict) else inside:
        yield (*path, key), item
        yield from places(item, (*path, key))


PIECES = [item for _, item in places([SAMPLES, STATE])]
WORDS = sorted(
    {key for path, _ in places([SAMPLES, STATE]) for key in path if isinstance(key, str)}
)
texts = st.sampled_from([*WORDS, "", "\ud800", "\r\n", "rx1_", "http://["]) | st.text(max_size=5)
numbers = st.integers() | st.just(10**400) | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | numbers | texts | st.sampled_from(PIECES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def spoiled(draw, sample):
    """A request that works, with other JSON in one or two places."""
    value = copy.deepcopy(sample)
    for _ in range(draw(st.integers(1, 2))):
        *path, last = draw(st.sampled_from([path for path, _ in places(value)]))
        parent = value
        for key in path:
            parent = parent[key]
        parent[last] = copy.deepcopy(draw(values))
    return value


@pytest.fixture(scope="module")
def send():
    with ScriptedServer("ok") as server, requests.Session() as session:
        session.trust_env = False
        session.headers["x-api-key"] = TOKEN
        models = {vendor: server.connect(vendor) for vendor in WIRES}
        with Broker(models, token=TOKEN) as broker:
            yield lambda path, body: session.post(f"{broker.url}/v1/{path}", json=body)


def assert_answered(response):
    assert response.status_code == 200 or 400 <= response.status_code < 500, response.text
    assert ("error" in response.json()) if not response.ok else response.text
    assert "provider raised" not in response.text


@pytest.mark.parametrize("vendor", WIRES)
@pytest.mark.parametrize("path", [path for path in SAMPLES if path != "embeddings"])
def test_the_samples_are_served(send, path, vendor):
    response = send(path, {"model": vendor, **SAMPLES[path]})
    assert response.ok, response.text


@pytest.mark.parametrize("path", SAMPLES)
@given(data=st.data(), vendor=st.sampled_from(WIRES), stream=st.booleans())
def test_a_spoiled_request(send, path, data, vendor, stream):
    body = data.draw(spoiled({"model": vendor, "stream": stream, **SAMPLES[path]}))
    assert_answered(send(path, body))


@given(path=st.sampled_from(list(SAMPLES)), body=values)
def test_any_json(send, path, body):
    assert_answered(send(path, body))


@given(state=spoiled(STATE), vendor=st.sampled_from(WIRES))
def test_forged_state(send, state, vendor):
    signed = signatures.signature(Message("assistant", state={"vendor": vendor, **state}))
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    blocks = [{"type": "redacted_thinking", "data": signed}, TEXT, use]
    body = {"model": vendor, "messages": [HI, {"role": "assistant", "content": blocks}]}
    assert_answered(send("messages", body))
