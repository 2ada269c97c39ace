"""What a provider can do, a remote one can; and another revision is refused."""

import json
import pickle
import threading

import pytest
import requests

import reasonix
from reasonix.errors import paid_vectors
from reasonix.messages import prefill
from reasonix.providers.remote import provider as client
from reasonix.testing import ScriptedProvider, cite, hang, image, refuse, token

from ..observe import PATIENCE, PNG, Seen, set_after
from ..sockets import CHUNKED, answers, free_port, port_of, read_request
from .conftest import TOKEN, remote
from .links import link
from .test_native import DONE, FACTS, frame
from .test_reconnect import HI, status

AUTH = {"Authorization": f"Bearer {TOKEN}"}
PRICE = reasonix.Price("0.5", 2, cached="0.05")
USER = reasonix.Message("user", "hi")


def test_embeddings_are_the_same_and_many_are_split(server, start, monkeypatch):
    monkeypatch.setattr(client, "MAX_TEXTS", 2)
    direct, texts = server.connect(price=PRICE), ["a", "bb", "é"]
    made, expected = (
        remote(start(direct)).embed(texts, dimensions=4),
        direct.embed(texts, dimensions=4),
    )
    assert (made.vectors, made.model) == (expected.vectors, expected.model)
    assert made.usage.cost > 0 and len(server.requests) == 3


def test_a_failure_to_embed_is_the_vendors_own_with_what_was_paid(server, broker, monkeypatch):
    monkeypatch.setattr(client, "MAX_TEXTS", 1)
    server.play("first", refuse(401))
    with pytest.raises(reasonix.AuthError, match=r"^openai/scripted") as caught:
        remote(broker).embed(["a", "b"])
    assert caught.value.usage.input_tokens > 0
    with pytest.raises(reasonix.UnknownModelError):
        remote(broker, model="nope").embed("a")


@pytest.mark.parametrize("method", ["embed", "count_tokens"])
def test_a_cancel_of_either_reaches_the_vendor(server, start, method):
    server.play(hang())
    provider = remote(start(server.connect("gemini")))
    with pytest.raises(reasonix.CancelledError):
        getattr(provider, method)("hi", cancel=set_after(server.asked))
    assert server.disconnected.wait(PATIENCE)


def test_the_count_is_the_vendors(server, start):
    direct = server.connect("anthropic")
    assert remote(start(direct)).count_tokens("hi") == direct.count_tokens("hi")
    assert len(server.requests) == 2


@pytest.mark.parametrize("vectors", [None, ["AAAA"], [], [None]])
def test_an_answer_that_is_no_brokers_is_a_protocol_error(raw_server, vectors):
    facts = {"reasonix": reasonix.dumps(FACTS)}
    made = {**facts, "result": reasonix.dumps(reasonix.Embeddings([])), "vectors": vectors}
    for replies in [[]], [facts, []], [facts, made]:
        server = raw_server(*(answers(document(reply)) for reply in replies))
        with pytest.raises(reasonix.ProtocolError):
            server.connect("broker/m").embed("a")


@pytest.mark.parametrize("path, value", [("/embed", {"texts": [1]}), ("/stream", {"request": "x"})])
def test_a_body_that_it_cannot_serve_is_refused(broker, path, value):
    body = reasonix.dumps({**reasonix.loads(HI), **value})
    assert requests.post(broker.url + path, body, headers=AUTH).status_code == 400


@pytest.mark.parametrize("most", [20, 1024], ids=["several requests", "one request"])
def test_the_vectors_that_were_paid_for_come_with_the_error(server, start, monkeypatch, most):
    def vendor(request):
        if "long" in request.json["input"]:
            return refuse(400, "This model's maximum context length is 8192 tokens")
        paid.extend(request.json["input"])
        return ""

    monkeypatch.setattr(client, "MAX_TEXTS", most)
    paid, texts = [], [f"row {number}" for number in range(39)]
    direct = server.connect("alibaba/e")  # It takes ten texts at a time.
    server.play(vendor)
    with pytest.raises(reasonix.ContextOverflowError) as caught:
        remote(start(direct)).embed([*texts, "long"])
    assert sorted(paid) == sorted(texts[:30])
    assert paid_vectors(caught.value) == dict(zip(texts, direct.embed(texts[:30]).vectors))


def test_search_needs_the_operators_leave_and_the_new_parts_of_a_reply_arrive(server, start):
    direct, settings = server.connect("gemini"), {"search": True, "logprobs": 1}
    server.play([token("a", -0.5, {"a": -0.5}), cite("b", "https://h.test"), image(PNG)])
    with pytest.raises(reasonix.ConfigError, match="--allow-extra"):
        remote(start(direct)).stream("hi", **settings)
    assert server.requests == []
    reply = remote(start(direct, allow_extra=["search"])).complete("hi", **settings)
    assert reply == direct.complete("hi", **settings)
    assert reply.citations and reply.logprobs and reply.images


def test_a_beta_that_gives_a_power_needs_the_operator_on_our_own_route_too(server, start):
    server.play("a")
    claude, extra = server.connect("anthropic"), {"reasonix_hints": {"betas": ["context-1m-1"]}}
    with pytest.raises(reasonix.ConfigError, match="anthropic-beta"):
        remote(start(claude)).complete("hi", extra=extra)
    assert server.requests == []
    remote(start(claude, allow_extra="anthropic-beta")).complete("hi", extra=extra)
    assert server.requests[0].headers["anthropic-beta"] == "context-1m-1"


def test_so_does_compaction_but_not_the_clearing_of_old_blocks(server, start):
    def hint(kind):
        return {"reasonix_hints": {"context_management": {"edits": [{"type": kind}]}}}

    server.play("a")
    provider = remote(start(server.connect("anthropic")))
    assert provider.complete("hi", extra=hint("clear_tool_uses_20250919")).text == "a"
    with pytest.raises(reasonix.ConfigError, match="context_management"):
        provider.complete("hi", extra=hint("compact_20260112"))


NEW = {
    "search": reasonix.Request("hi", search=True),
    "logprobs": reasonix.Request("hi", logprobs=0),
    "prefill": reasonix.Request([USER, prefill("a")]),
    "paused": reasonix.Request([USER, reasonix.Message("assistant", "a", state={"paused": True})]),
    "images": reasonix.Request([USER, reasonix.Message("assistant", reasonix.Image(PNG)), USER]),
    "audio": reasonix.Request(
        reasonix.Message("user", reasonix.File(b"a", media_type="audio/wav"))
    ),
}


@pytest.mark.parametrize("name", NEW)
def test_a_new_field_reaches_the_provider(start, name):
    provider = ScriptedProvider("b")
    remote(start(provider, allow_extra="search")).complete(NEW[name])
    assert provider.requests == [NEW[name]]


def ask_everything(provider):
    return [
        lambda: provider.complete("hi"),
        lambda: provider.count_tokens("hi"),
        lambda: provider.embed("hi"),
        lambda: reasonix.Agent(provider).run("hi", max_cost=1),
    ]


def document(value):
    body = json.dumps(value).encode()
    return b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (
        len(body),
        body,
    )


@pytest.mark.parametrize("reconnect", [None, 9])
@pytest.mark.parametrize(
    "facts, side",
    [(None, "broker"), ({}, "broker"), ({"revision": 2}, "broker"), ({"revision": 4}, "client")],
    ids=["0.1", "0.2", "older", "newer"],
)
def test_the_client_says_which_side_to_upgrade(raw_server, facts, side, reconnect):
    paths = []

    def serve(sock):
        paths.append(path := read_request(sock)[0].split()[1])
        if path == b"/v1/stream":
            sock.sendall(CHUNKED + frame("open", facts) + frame("chunk", DONE))
        elif facts is None:
            sock.sendall(status(404, "unknown_route"))
        else:
            sock.sendall(document({"result": reasonix.dumps(1), "reasonix": reasonix.dumps(facts)}))

    for ask in ask_everything(raw_server(serve).connect("broker/m", reconnect=reconnect)):
        with pytest.raises(reasonix.ConfigError, match=f"Upgrade reasonix on the {side}"):
            ask()
    assert b"/v1/embed" not in paths


@pytest.mark.parametrize("path", ["/v1/stream", "/v1/stream/strict", "/v1/count", "/v1/embed"])
@pytest.mark.parametrize(
    "headers, advice",
    [
        ({"User-Agent": "reasonix/0.1.0"}, "Upgrade reasonix on the client"),
        ({"Reasonix-Revision": "2"}, "Upgrade reasonix on the client"),
        ({"Reasonix-Revision": "4"}, "Upgrade reasonix on the broker"),
        ({"Reasonix-Revision": "new"}, "whole number"),
    ],
)
def test_the_broker_says_which_side_to_upgrade(server, broker, path, headers, advice):
    refused = requests.post(broker.url + path, HI, headers=AUTH | headers)
    assert (refused.status_code, server.requests) == (400, []) and advice in refused.text


def test_a_client_written_by_hand_gets_the_whole_reply(server, start):
    server.play(["a", image(PNG)])
    text = requests.post(f"{start(server.connect('gemini')).url}/v1/stream", HI, headers=AUTH).text
    reply = reasonix.loads(text.rpartition("data: ")[2]).reply
    assert (reply.text, len(reply.images)) == ("a", 1)


def test_the_price_and_window_are_told_when_asked_or_with_a_stream(server, start):
    server.play("hello")
    broker = start(server.connect(price=PRICE, context_window=999))
    asked, told = remote(broker), remote(broker)
    assert asked._known_price() is None and (asked.price, asked.context_window) == (PRICE, 999)
    assert reasonix.Agent(remote(broker)).run("hi", max_cost=1).usage.cost > 0
    told.complete("hi")
    broker.close()
    assert (told.price, pickle.loads(pickle.dumps(told)).context_window) == (PRICE, 999)
    told.price, told.context_window = reasonix.Price(1, 1), 5
    assert (told.price, told.context_window) == (reasonix.Price(1, 1), 5)


def test_a_description_that_was_cut_is_not_taken_for_no_price(server, start, raw_server):
    port = port_of(start(server.connect("anthropic", price=PRICE)).url)
    provider = raw_server(link(port, 17, "close"), link(port)).connect("broker/m", api_key=TOKEN)
    takes = server.connect("anthropic").takes(reasonix.Request("hi"))
    assert (provider.price, provider.takes(reasonix.Request("hi"))) == (PRICE, takes)


def test_a_cap_does_not_keep_a_cancel_waiting_for_the_price(raw_server):
    silent = raw_server(answers(hang=True))
    with pytest.raises(reasonix.CancelledError):
        agent = reasonix.Agent(silent.connect("broker/m"))
        agent.run("hi", max_cost=1, cancel=set_after(silent.accepted))
    assert len(silent.connections) == 1


def test_a_broker_that_is_down_has_no_price_and_a_cap_says_why():
    provider = reasonix.connect("broker/m", base_url=f"127.0.0.1:{free_port()}")
    assert provider.price is provider.context_window is None
    with pytest.raises(reasonix.ConnectError):
        reasonix.Agent(provider).run("hi", max_cost=1)


def test_a_cancelled_stream_is_priced_without_asking(server, start):
    server.play(["a", hang()])
    cancel = threading.Event()
    stream = remote(start(server.connect(price=PRICE))).stream("hi", cancel=cancel)
    cancel.set()
    usage = Seen(stream).error.usage
    assert usage.estimated and usage.cost > 0


def test_models_come_in_the_shape_of_the_sdk_that_asks(broker):
    def get(path, **more):
        return requests.get(f"{broker.url}/v1/models{path}", headers={"x-api-key": TOKEN, **more})

    assert get("/m").json()["object"] == "model" and get("/nope").status_code == 404
    theirs = {"anthropic-version": "2023-06-01"}
    page = get("", **theirs).json()
    assert (page["has_more"], page["last_id"], page["data"][0]["type"]) == (False, "other", "model")
    assert get("/nope", **theirs).json()["error"]["type"] == "not_found_error"


@pytest.mark.parametrize(
    "allowed, answer",
    [
        (["HTTPS://a.test:443/"], "https://a.test"),
        ("*", "*"),
        (["https://b.test"], None),
        ([], None),
    ],
)
def test_only_pages_of_allowed_origins_may_call(start, allowed, answer):
    url, page = f"{start(allow_origins=allowed).url}/v1/models", {"Origin": "https://a.test"}
    asked = requests.options(url, headers={**page, "Access-Control-Request-Headers": "x-api-key"})
    assert asked.headers.get("Access-Control-Allow-Headers") == (answer and "x-api-key")
    refused, served = requests.get(url, headers=page), requests.get(url, headers=page | AUTH)
    assert (asked.status_code, refused.status_code) == (200 if answer else 403, 401)
    for response in (asked, refused, served):
        assert response.headers.get("Access-Control-Allow-Origin") == answer


@pytest.mark.parametrize(
    "options",
    [{"allow_origins": ["a.test"]}, {"max_reconnect": -1}, {"store": "redis://:secret@h/0?no=1"}],
)
def test_a_wrong_option_is_named_without_a_password(start, options):
    with pytest.raises(reasonix.ConfigError) as caught:
        start(**options)
    assert "secret" not in repr(caught.value) and caught.value.__context__ is None


@pytest.mark.parametrize("reconnect", [None, 60])
@pytest.mark.parametrize("method", ["complete", "embed"])
def test_a_request_that_is_cancelled_unanswered_is_not_free(server, start, method, reconnect):
    server.play(hang())
    provider = remote(start(server.connect(price=PRICE)), price=PRICE, reconnect=reconnect)
    with pytest.raises(reasonix.CancelledError) as caught:
        getattr(provider, method)("hi", cancel=set_after(server.asked))
    usage = caught.value.usage
    assert usage.estimated and usage.cost > 0 and server.disconnected.wait(PATIENCE)


def test_the_input_limit_is_the_brokers_unless_a_window_is_given(start):
    provider = ScriptedProvider()
    provider.context_window, provider.input_limit = 400, 272
    broker = start(provider)
    assert (remote(broker).input_limit, remote(broker, context_window=9).input_limit) == (272, None)


def test_a_failure_to_count_is_the_vendors_own(start):
    class Refusing(ScriptedProvider):
        def count_tokens(self, request, **options):
            raise reasonix.RateLimitError("slow down", status=429, retry_after=7)

    with pytest.raises(reasonix.RateLimitError, match=r"^slow down$") as caught:
        remote(start(Refusing())).count_tokens("hi")
    assert caught.value.retry_after == 7


def test_a_brokers_repr_has_its_address_and_no_token(broker):
    assert repr(broker) == f"<Broker {broker.url}>"
