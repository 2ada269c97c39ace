import base64
import itertools
import json
import pickle
import struct
import threading
from decimal import Decimal

import pytest
import responses
from hypothesis import given
from hypothesis import strategies as st

import reasonix
from reasonix import ProtocolError, Usage
from reasonix.errors import paid_vectors
from reasonix.testing import cut, fail, hang, pause, raw, refuse, reset
from reasonix.testing.embeddings import vector
from reasonix.wires import embeddings
from reasonix.wires.decoder import WRONG_SHAPE

from ..observe import PATIENCE, eventually, our_threads

TITAN, COHERE = "bedrock/amazon.titan-embed-text-v2:0", "bedrock/cohere.embed-v4:0"
VERTEX = "/v1/projects/scripted/locations/global/publishers/google/models"
OPENAI = {"model": "m", "input": ["a"], "encoding_format": "base64"}
CONTENT = {"content": {"parts": [{"text": "a"}]}}
GOOGLE = {"taskType": "RETRIEVAL_QUERY", "outputDimensionality": 8}
#: The path and body for one query of 8 dimensions, and the most texts in a request.
ROUTES = {
    "openai/m": ("/v1/embeddings", {**OPENAI, "dimensions": 8}, 2048),
    "azure/m": ("/v1/embeddings", {**OPENAI, "dimensions": 8}, 2048),
    "llamacpp/m": ("/v1/embeddings", {**OPENAI, "dimensions": 8}, 256),
    "mistral/m": ("/v1/embeddings", {**OPENAI, "output_dimension": 8}, 256),
    "voyage/m": (
        "/v1/embeddings",
        {**OPENAI, "output_dimension": 8, "input_type": "query", "truncation": False},
        1000,
    ),
    "ollama/m": (
        "/api/embed",
        {"model": "m", "input": ["a"], "dimensions": 8, "truncate": False},
        256,
    ),
    "gemini/models/m": (
        "/v1/models/m:batchEmbedContents",
        {"requests": [{"model": "models/m", **CONTENT, **GOOGLE}]},
        100,
    ),
    "vertex/gemini-embedding-001": (
        f"{VERTEX}/gemini-embedding-001:predict",
        {
            "instances": [{"content": "a", "task_type": "RETRIEVAL_QUERY"}],
            "parameters": {"autoTruncate": False, "outputDimensionality": 8},
        },
        250,
    ),
    "vertex/gemini-embedding-2": (
        f"{VERTEX}/gemini-embedding-2:embedContent",
        {**CONTENT, "embedContentConfig": {**GOOGLE, "autoTruncate": False}},
        1,
    ),
    TITAN: (
        "/v1/model/amazon.titan-embed-text-v2%3A0/invoke",
        {"inputText": "a", "dimensions": 8, "normalize": True},
        1,
    ),
    COHERE: (
        "/v1/model/cohere.embed-v4%3A0/invoke",
        {"texts": ["a"], "input_type": "search_query", "output_dimension": 8, "truncate": "NONE"},
        96,
    ),
}


def document(value):
    return raw(json.dumps(value).encode())


def packed(*numbers):
    return base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()


@pytest.mark.parametrize("ref", ROUTES)
def test_each_vendor_gets_its_own_request(server, ref):
    made = server.connect(ref).embed("a", dimensions=8, purpose="query")
    assert (server.requests[0].path, server.requests[0].json) == ROUTES[ref][:2]
    assert (made.vectors, made.usage, made.usage.estimated) == (
        [vector("a", 8)],
        Usage(1),
        ref == COHERE,
    )


@pytest.mark.parametrize("ref", ROUTES)
def test_many_texts_are_split_by_the_vendors_limit_and_keep_their_order(server, ref):
    texts = [f"{n} {n % 7} {n % 5}" for n in range(2 * ROUTES[ref][2] + 1)]
    made = server.connect(ref).embed(iter(texts), dimensions=16)
    assert made.vectors == [vector(text, 16) for text in texts]
    assert len(server.requests) == 3


def test_a_request_holds_no_more_bytes_than_the_vendor_takes_tokens(server):
    server.connect("vertex").embed(["é" * 4000] * 5 + ["x" * 30_000])
    assert sorted(len(request.json["instances"]) for request in server.requests) == [1, 1, 2, 2]


def test_four_requests_are_in_flight_at_once_and_cancel_closes_them_all(server):
    server.play(hang())
    cancel = threading.Event()
    threading.Thread(
        target=lambda: (eventually(lambda: len(server.requests) == 4), cancel.set())
    ).start()
    with pytest.raises(reasonix.CancelledError):
        server.connect(TITAN).embed(list("abcdefgh"), cancel=cancel)
    assert len(server.requests) == 4 and server.disconnected.wait(PATIENCE)
    assert "reasonix-embed" not in our_threads()


def test_the_first_failure_stops_the_others_and_carries_what_was_paid(server):
    all_sent = threading.Event()

    def reply(request):
        if len(server.requests) == 5:
            all_sent.set()
        replies = {"paid": "", "refused": [pause(all_sent), refuse(401)]}
        return replies.get(request.json["inputText"], hang())

    server.play(reply)
    provider, cancel = server.connect(TITAN, price=reasonix.Price(1000, 0)), threading.Event()
    with pytest.raises(reasonix.AuthError) as caught:
        provider.embed(["paid", "refused", "hangs", "hangs", "after", "never"], cancel=cancel)
    usage = caught.value.usage  # One token reported, and two estimated for each that hangs.
    assert (usage, usage.cost, usage.estimated) == (Usage(7), Decimal("0.007"), True)
    assert len(server.requests) == 5 and not cancel.is_set()


def test_an_interrupt_is_not_hidden_by_an_earlier_failure(server):
    signing = threading.Event()

    def key():
        if threading.current_thread().name == "reasonix-embed":
            assert signing.wait(PATIENCE)
            return "k"
        signing.set()
        eventually(lambda: "reasonix-embed" not in our_threads())
        raise KeyboardInterrupt

    server.play(refuse(400, "input is too long"))
    with pytest.raises(KeyboardInterrupt):
        server.connect(TITAN, api_key=key).embed(["a", "b"])


@pytest.mark.parametrize(
    "reported, cost",
    [
        ({"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, 3),
        ({"cost": 10**400}, None),
        ({"cost": True}, None),
    ],
    ids=["own key", "too large", "no number"],
)
def test_a_reported_cost_is_read_as_a_chats_is(server, reported, cost):
    server.play(document({"data": [{"embedding": [1]}], "usage": reported}))
    assert server.connect("openrouter").embed("a").usage.cost == cost


def test_without_threads_the_caller_does_the_work(server, monkeypatch):
    start = threading.Thread.start

    def start_others(thread):
        if thread.name == "reasonix-embed":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_others)
    assert server.connect(TITAN).embed(["a", "b"]).vectors == [vector("a"), vector("b")]


@pytest.mark.parametrize("fault", [refuse(429), refuse(503), reset(), cut()], ids=lambda s: s.kind)
def test_a_passing_fault_is_retried(server, fault):
    server.play(fault, "")
    assert server.connect().embed("a").vectors == [vector("a")]
    assert len(server.requests) == 2


def test_a_server_that_takes_fewer_texts_gets_fewer(server):
    too_many = refuse(422, "batch size 9 > maximum allowed batch size 3")
    server.play(lambda request: too_many if len(request.json["input"]) > 3 else "")
    assert server.connect().embed(list("abcdefghi")).vectors == list(map(vector, "abcdefghi"))
    assert [len(request.json["input"]) for request in server.requests] == [9, 5, 3, 3, 3]


def test_a_server_without_base64_is_asked_for_numbers(server):
    server.play(refuse(400, "encoding_format must be float"), "")
    assert server.connect().embed("a").vectors == [vector("a")]
    assert "encoding_format" not in server.requests[1].json


@pytest.mark.parametrize(
    "status, said",
    [
        (400, "Invalid 'input[0]': maximum input length is 8192 tokens."),
        (400, "Input id 0 has 10003 tokens, exceeding max 8192 tokens."),
        (400, "the input length exceeds the context length"),
        (400, "400 Bad Request: Too many input tokens. Max input tokens: 8192"),
        (500, "input (902 tokens) is too large to process. increase the physical batch size"),
    ],
)
def test_a_text_that_is_too_long_is_an_overflow_and_is_not_sent_again(server, status, said):
    server.play(refuse(status, said))
    with pytest.raises(reasonix.ContextOverflowError, match=r"\)\. Split it into shorter texts"):
        server.connect().embed(["a", "b"])
    assert len(server.requests) == 1


def test_a_text_that_the_vendor_says_it_cut_is_an_overflow(server):
    embedding = {"values": [1], "statistics": {"truncated": True}}
    server.play(document({"predictions": [{"embeddings": embedding}]}))
    with pytest.raises(reasonix.ContextOverflowError):
        server.connect("vertex").embed("a")


@pytest.mark.parametrize(
    "items",
    [
        [{"index": 1, "embedding": [3, 4]}, {"index": 0, "embedding": packed(1, 2)}],
        [{"index": 1, "embedding": [3, 4]}, {"embedding": [1, 2]}],
        [{"embedding": [1, 2]}, {"embedding": [3, 4]}],
    ],
)
def test_vectors_are_floats_in_the_order_of_their_index(server, items):
    server.play(document({"data": items, "usage": {"total_tokens": 7, "cost": 2e-07}}))
    made = server.connect("openrouter/m", price=reasonix.Price(9, 9)).embed(["a", "b"])
    assert repr(made.vectors) == "[[1.0, 2.0], [3.0, 4.0]]"
    assert (made.usage, made.usage.cost, made.model) == (Usage(7), Decimal("2e-7"), "m")


@pytest.mark.parametrize(
    "second",
    [
        None,
        {"index": 2, "embedding": [1]},
        {"index": 1, "embedding": [1, 2]},
        {"index": 1, "embedding": [None]},
        {"index": 1, "embedding": [[1]]},
        {"index": 1, "embedding": {}},
        {"index": 1, "embedding": [10**400]},
        {"index": 1, "embedding": [float("nan")]},
        {"index": 1, "embedding": packed(float("-inf"))},
        {"index": 1, "embedding": "AAA="},
    ],
    ids=lambda item: repr(item)[:50],
)
def test_a_wrong_count_or_size_or_number_is_a_protocol_error(server, second):
    server.play(document({"data": [{"index": 0, "embedding": [1]}, *filter(None, [second])]}))
    with pytest.raises(ProtocolError):
        server.connect().embed(["a", "b"])


def test_a_server_that_ignores_dimensions_is_found_out(server):
    server.play(document({"data": [{"embedding": [1, 2]}]}))
    with pytest.raises(ProtocolError, match="2 numbers, not 1"):
        server.connect().embed("a", dimensions=1)


def test_an_error_with_status_200_is_the_vendors_error(server):
    server.play(fail(402, "no credit"))
    with pytest.raises(reasonix.RateLimitError, match="no credit"):
        server.connect().embed("a")


def test_half_a_surrogate_pair_is_replaced(server):
    server.connect().embed(["é", "a\ud83d"])
    assert server.requests[0].json["input"] == ["é", "a\ufffd"]


@responses.activate
def test_coheres_older_answer_and_bedrocks_count_of_tokens():
    url = "https://bedrock-runtime.us-east-1.amazonaws.com/model/cohere.embed-english-v3/invoke"
    headers = {"X-Amzn-Bedrock-Input-Token-Count": "5"}
    responses.post(url, json={"embeddings": [[0.5]]}, headers=headers)
    provider = reasonix.connect("bedrock/cohere.embed-english-v3", region="us-east-1", api_key="k")
    made = provider.embed("a")
    assert (made.vectors, made.usage, made.usage.estimated) == ([[0.5]], Usage(5), False)


@responses.activate
def test_voyage_has_its_address_its_variable_and_its_price(monkeypatch):
    answer = {"data": [{"embedding": [1]}], "usage": {"total_tokens": 10}}
    responses.post("https://api.voyageai.com/v1/embeddings", json=answer)
    monkeypatch.setenv("VOYAGE_API_KEY", "v-key")
    provider = reasonix.connect("voyage/voyage-4")
    assert provider.embed("a").usage.cost == provider.price.input / 100_000 > 0
    assert responses.calls[0].request.headers["Authorization"] == "Bearer v-key"
    with pytest.raises(reasonix.ConfigError, match="only makes embeddings"):
        provider.complete("hi")


@pytest.mark.parametrize("ref", ["anthropic", "vertex/claude-sonnet-5-5"])
def test_claude_is_refused_first(server, ref):
    with pytest.raises(reasonix.ConfigError, match="no embeddings"):
        server.connect(ref).embed("a")
    assert not server.requests


def test_scripted_vectors_serve_a_search_and_the_openai_sdk(server):
    openai = pytest.importorskip("openai")
    with openai.OpenAI(base_url=server.url, api_key="k") as client:
        asked = client.embeddings.create(model="m", input="Red fox?").data[0].embedding
        with pytest.raises(ValueError, match="No embedding data"):
            client.embeddings.create(model="m", input=7)
    near, far = server.connect().embed(["one red fox", "a blue whale"]).vectors
    scores = [sum(a * b for a, b in zip(asked, other)) for other in (asked, near, far)]
    assert scores == pytest.approx([1, (2 / 3) ** 0.5, 0])


@given(st.binary(max_size=24).map(lambda data: base64.b64encode(data).decode()) | st.text())
def test_any_text_is_finite_floats_or_refused(text):
    try:
        numbers = embeddings.floats(text)
    except WRONG_SHAPE:
        return
    assert all(abs(number) < float("inf") for number in numbers)
    assert packed(*numbers) == base64.b64encode(base64.b64decode(text)).decode()


@pytest.mark.parametrize(
    "name, text",
    [
        *itertools.product(["gemini/m", "openai/m", "lmstudio/m"], ["word " * 50_000, "a " * 2049]),
        ("openai/m", "字" * 4000),
    ],
    ids=lambda value: value[:10],
)
def test_a_text_far_over_the_window_is_not_sent_to_a_server_that_may_cut_it(server, name, text):
    server.play("")
    model = server.connect(name, context_window=2048)
    with pytest.raises(reasonix.ContextOverflowError, match="text 1 is over the 2,048 tokens"):
        model.embed(["short", text])
    assert not server.requests and len(model.embed("word " * 1600).vectors) == 1


def test_gemini_counts_each_text_that_might_be_over_the_window(server):
    server.play("")
    model, fits, over = server.connect("gemini/m", context_window=100), "x" * 380, "x" * 404
    assert len(model.embed(["short", fits, "short too"]).vectors) == 3
    count, embed = server.requests
    assert count.path.endswith(":countTokens") and embed.path.endswith(":batchEmbedContents")
    assert count.json == {"contents": [{"role": "user", "parts": [{"text": fits}]}]}
    with pytest.raises(reasonix.ContextOverflowError, match="404 characters is over the 100"):
        model.embed(["short", over])
    assert [request.path for request in server.requests[2:]] == [count.path]


@responses.activate
@pytest.mark.parametrize("tokens", [300, 601])
def test_gemini_is_asked_once_for_the_window_of_a_new_model_and_its_count_decides(tokens):
    url = "https://generativelanguage.googleapis.com/v1beta/models/gemini-embedding-99"
    facts = responses.get(url, json={"inputTokenLimit": 600})
    responses.post(f"{url}:countTokens", json={"totalTokens": tokens})
    responses.post(f"{url}:batchEmbedContents", json={"embeddings": [{"values": [1.0]}]})
    model = reasonix.connect("gemini/gemini-embedding-99", api_key="k")
    assert model.embed("short").vectors == [[1.0]]
    if tokens < 600:  # Our estimate of this text is far over the window.
        assert model.embed("я" * 2000).vectors == [[1.0]]
    else:
        with pytest.raises(reasonix.ContextOverflowError, match="over the 600 tokens"):
            model.embed("я" * 700)
    assert facts.call_count == 1


def test_where_gemini_cannot_count_a_text_far_over_the_window_is_still_refused(server):
    server.play(lambda request: refuse(404, "no route") if "count" in request.path else "")
    model = server.connect("gemini/m", context_window=100)
    assert len(model.embed("x" * 200).vectors) == 1
    with pytest.raises(reasonix.ContextOverflowError, match="over the 100 tokens"):
        model.embed("x" * 700)


def cutting_at(window):
    """Return a server's script that reads a token a letter, up to `window`, and reports that."""

    def reply(request):
        texts = request.json["input"]
        tokens = sum(min(len(text.replace(" ", "")), window) for text in texts)
        data = [{"embedding": [float(len(text))]} for text in texts]
        return raw(json.dumps({"data": data, "usage": {"prompt_tokens": tokens}}).encode())

    return reply


@pytest.mark.parametrize("read", [512, 510], ids=["with its marks", "without them"])
def test_a_text_that_might_fill_the_window_goes_alone_and_its_usage_shows_a_cut(server, read):
    server.play(cutting_at(read))
    model, fits = server.connect("openai/m", context_window=512), "abc " * 160
    assert model.embed(["a", "bb", fits, "c"]).vectors == [[1], [2], [640], [1]]
    assert [request.json["input"] for request in server.requests] == [["a", "bb"], [fits], ["c"]]
    with pytest.raises(reasonix.ContextOverflowError, match=r"cut a text.*Split it") as caught:
        model.embed(["a", "x" * 513])
    assert list(paid_vectors(caught.value)) == ["a"]
    assert caught.value.usage.input_tokens == 1 + read


def test_with_no_known_window_fewer_tokens_than_words_show_a_cut(server):
    server.play(cutting_at(512))
    model = server.connect("openai/m")
    assert len(model.embed(["a " * 512, "b"]).vectors) == 2
    with pytest.raises(reasonix.ContextOverflowError, match="cut a text"):
        model.embed(["a " * 513, "b"])


@pytest.mark.parametrize(
    "texts, options, said",
    [
        (b"a", {}, "a string or a list of them, not bytes"),
        (["a", 1], {}, "text 1 is of the type int"),
        (["a", ""], {}, "text 1 is empty"),
        ("a", {"purpose": "search"}, "'query' or 'document', not 'search'"),
    ],
)
def test_a_wrong_argument_is_named_before_any_request(server, texts, options, said):
    with pytest.raises(reasonix.ConfigError, match=said):
        server.connect("openai/m").embed(texts, **options)
    assert not server.requests


def test_a_server_that_refuses_long_texts_decides_for_itself(server):
    server.play("")
    assert len(server.connect("voyage/m", context_window=8).embed("word " * 99).vectors) == 1


def test_a_failure_carries_the_vectors_that_were_paid_for_but_its_pickle_does_not(server):
    def vendor(request):
        return refuse(400, "maximum context length") if "long" in request.json["input"] else ""

    server.play(vendor)
    texts = [*map(str, range(10)), "long"]
    with pytest.raises(reasonix.ContextOverflowError) as caught:
        reasonix.Wrapper(server.connect("alibaba/m")).embed(texts)
    assert list(paid_vectors(caught.value)) == texts[:10]
    assert paid_vectors(pickle.loads(pickle.dumps(caught.value))) == {}
