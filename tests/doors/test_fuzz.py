"""Any body at any door gets a whole answer, or a 4xx in that door's shape."""

import base64
import contextlib
import copy
import http.client
import json
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonix import Message, Price
from reasonix.broker import Broker
from reasonix.doors import signatures
from reasonix.testing import ScriptedServer, think

from ..broker.conftest import add_token
from ..observe import PATIENCE
from ..sockets import port_of
from .conftest import SCHEMA, TURN_DOORS, WIRES, returned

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


#: What the samples lack, since it needs the operator's leave or one certain wire.
RARE = [
    {"type": "file", "file": {"file_id": "f"}}, {"type": "input_file", "file_id": "f"},
    {"type": "document", "source": {"type": "file", "file_id": "f"}},
    {"type": "input_audio", "input_audio": {"format": "mp3", "data": "SUQz"}},
    {"type": "web_search_20250305", "name": "web_search"}, {"type": "bash_20250124", "name": "b"},
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "compaction", "encrypted_content": "e"}, {"type": "web_search_call"},
    {"type": "image_generation_call", "result": PIXELS}, {"type": "additional_tools", "tools": []},
    {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}},
    {"web_search_options": {}, "previous_response_id": "r", "mcp_servers": [{}], "n": 2,
     "generationConfig": {"maxOutputTokens": 9, "candidateCount": 2}, "stop_sequences": ["."],
     "prompt_cache_breakpoint": {"ttl": "1h"}, "defer_loading": True, "reasonix_hints": {}},
]  # fmt: skip
POWERS = ["search", "tools", "file_id", "context_management", "mcp_servers", "previous_response_id"]

INSIDE = list(places([SAMPLES, STATE, RARE]))
WORDS = sorted({word for path, item in INSIDE for word in (*path, item) if isinstance(word, str)})
ODD = ["", " ", "\ud800", "\r\n", "\0", "rx1_", "__rx1_", "http://[", "data:", "x" * 300]
texts = st.sampled_from(ODD) | st.sampled_from(WORDS) | st.text(max_size=5)
numbers = st.integers() | st.just(10**400) | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | numbers | texts | st.sampled_from([item for _, item in INSIDE]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
#: The wire behind the door, whether to stream, and whether the operator allows every power.
setups = st.tuples(st.sampled_from(WIRES), st.booleans(), st.booleans())


@st.composite
def spoiled(draw, sample):
    """JSON that works, with something replaced, removed or added in one or two places."""
    value = copy.deepcopy(sample)
    for _ in range(draw(st.integers(1, 2))):
        *path, last = draw(st.sampled_from([path for path, _ in places(value)]))
        parent = value
        for key in path:
            parent = parent[key]
        how = draw(st.sampled_from(["replace", "replace", "remove", "add"]))
        if how == "remove":
            del parent[last]
        elif how == "replace":
            parent[last] = copy.deepcopy(draw(values))
        elif isinstance(parent, list):
            parent.insert(last, copy.deepcopy(draw(values)))
        else:
            parent[draw(texts)] = copy.deepcopy(draw(values))
    return value


@st.composite
def spliced(draw, whole, pieces):
    """Text or bytes, with a stretch of it replaced by one of `pieces`."""
    start = draw(st.integers(0, len(whole)))
    end = start + draw(st.sampled_from([0, 1, 4, len(whole)]))
    return whole[:start] + draw(pieces) + whole[end:]


@pytest.fixture(scope="module")
def send(tmp_path_factory):
    """Posts a body, checks the answer, and returns its status. The token has both budgets."""
    where = tmp_path_factory.mktemp("fuzz") / "db"
    secret = add_token(where, "ci", "--budget", 10**15, "--spend", 10**6)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(ScriptedServer([think("hm"), "ok"]))
        models = {vendor: server.connect(vendor, price=Price(1, 1)) for vendor in WIRES}
        strict, lenient = (
            stack.enter_context(Broker(models, store=where, allow_extra=allowed))
            for allowed in ([], POWERS)
        )

        def post(path, body, powers=False):
            port = port_of(lenient.url if powers else strict.url)
            data = body if isinstance(body, bytes) else json.dumps(body)
            client = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
            with contextlib.closing(client):
                client.request("POST", f"/v1/{path}", data, {"x-api-key": secret})
                response = client.getresponse()
                check(path, response, response.read().decode())
            server.requests.clear()
            return response.status

        yield post


#: A field of each door's answer, and how the last event of its stream starts.
ENDS = {
    "chat/completions": ("choices", "data: [DONE]"),
    "messages": ("stop_reason", "event: message_stop"),
    "messages/count_tokens": ("input_tokens", None),
    "responses": ("output", "event: response.completed"),
    "embeddings": ("data", None),
}


def check(path, response, text):
    field, last_event = ENDS[path]
    if response.status != 200:
        assert 400 <= response.status < 500, text
        body = json.loads(text)
        assert body["error"]["message"] and body["error"]["type"].endswith("_error")
        assert body.get("type") == ("error" if path.startswith("messages") else None)
    elif response.headers["Content-Type"] == "application/json":
        assert json.loads(text)[field]
    else:
        assert text.split("\n\n")[-2].startswith(last_event), text


@pytest.mark.parametrize("vendor", WIRES)
@pytest.mark.parametrize("path", [path for path in SAMPLES if path != "embeddings"])
def test_the_samples_are_served(send, path, vendor):
    assert send(path, {"model": vendor, **SAMPLES[path]}) == 200


@pytest.mark.parametrize("path", SAMPLES)
@given(data=st.data(), setup=setups)
def test_a_spoiled_request(send, path, data, setup):
    vendor, stream, powers = setup
    send(path, data.draw(spoiled({"model": vendor, "stream": stream, **SAMPLES[path]})), powers)


@given(data=st.data(), path=st.sampled_from(list(SAMPLES)))
def test_any_json_and_damaged_bytes(send, data, path):
    whole = json.dumps({"model": "openai", **SAMPLES[path]}).encode()
    odd = st.sampled_from([b"NaN", b"1e999", b"\\", b"9" * 5000]) | st.binary(max_size=3)
    send(path, data.draw(values | spliced(whole, odd)))


def signed(cargo):
    packed = zlib.compress(json.dumps(cargo).encode())
    return signatures.PREFIX + base64.urlsafe_b64encode(packed).decode()


@given(data=st.data(), path=st.sampled_from(TURN_DOORS), setup=setups)
def test_a_forged_signature(send, data, path, setup):
    vendor, stream, powers = setup
    cargo = data.draw(spoiled(["thought", {"vendor": vendor, **STATE}, None]))[:2]
    send(path, {"model": vendor, "stream": stream, **returned(path, signed(cargo))}, powers)


@given(data=st.data(), path=st.sampled_from(TURN_DOORS), vendor=st.sampled_from(WIRES))
def test_a_damaged_signature_or_call_id(send, data, path, vendor):
    whole = signatures.signature(Message("assistant", state={"vendor": vendor, **STATE}))
    damaged, call_id = data.draw(spliced(whole, texts)), data.draw(st.just("a") | texts)
    status = send(path, {"model": vendor, **returned(path, damaged, call_id)})
    assert status == 200 or call_id != "a"
