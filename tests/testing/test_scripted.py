import socket
import threading

import openai
import pytest
import requests

import reasonix
from reasonix.testing import call, cut, fail, finish, hang, pause, refuse, reset, think

from ..observe import PATIENCE, VENDORS, Seen
from ..sockets import port_of


@pytest.fixture(params=[*VENDORS, "in memory"])
def played(request, scripted_server, scripted_provider):
    def play(*replies):
        if request.param == "in memory":
            scripted_provider.play(*replies)
            return scripted_provider
        scripted_server.play(*replies)
        return scripted_server.connect(request.param)

    return play


def test_a_script_means_the_same_everywhere(played):
    usage = reasonix.Usage(9, 5, 2, 0, 1)
    provider = played(
        [pause(0), think("hm"), "a", pause(0), "b", call("f", {"n": 1}), finish(usage=usage)]
    )
    seen = Seen(provider.stream("hi"))
    assert (seen.reply.reasoning, seen.text, seen.calls) == ("hm", "ab", [("f", {"n": 1})])
    assert (seen.reply.usage, seen.reply.model, provider.models()) == (
        usage,
        "scripted",
        ["scripted"],
    )


@pytest.mark.parametrize("reason", ["stop", "length", "content_filter"])
def test_finish_reasons(played, reason):
    assert played(finish(reason)).complete("hi").finish_reason == reason


@pytest.mark.parametrize("step, reason", [(cut(), "eof"), (reset(), "reset"), (fail(), "upstream")])
def test_faults(played, step, reason):
    go = threading.Event()
    stream = played(["a", pause(go), step]).stream("hi")
    go.set()
    assert Seen(stream).error.reason == reason


def test_replies_come_in_order_and_the_last_repeats(played):
    provider = played(refuse(401), "a", lambda request: "b")
    with pytest.raises(reasonix.AuthError):
        provider.stream("hi")
    assert [provider.complete("hi").text for _ in range(3)] == ["a", "b", "b"]


def test_a_hang_lasts_until_the_cancel(played):
    cancel = threading.Event()
    stream = played(["a", hang()]).stream("hi", cancel=cancel)
    next(stream)
    cancel.set()
    assert isinstance(Seen(stream).error, reasonix.CancelledError)


def test_mistakes_in_a_script_are_named(scripted_server):
    with pytest.raises(reasonix.APIError, match="play"):
        scripted_server.connect().stream("hi")
    with pytest.raises(reasonix.ConfigError, match="length"):
        finish("tired")
    assert "no wire" in requests.post(f"{scripted_server.url}/speech").text


@pytest.mark.parametrize("reply", [{"city": "Oslo"}, b"bytes", None, ["a", cut], [["a"], ["b"]]])
def test_what_is_no_reply_is_refused_at_once(scripted_server, scripted_provider, reply):
    with pytest.raises(reasonix.ConfigError, match="strings and steps"):
        scripted_server.play(reply)
    scripted_provider.play(lambda request: reply)
    with pytest.raises(reasonix.ConfigError, match="strings and steps"):
        scripted_provider.stream("hi")


@pytest.mark.parametrize(
    "rest", [b"Host: a", b"Content-Length: 9\r\n\r\n", b"Content-Length: 9\r\n\r\n{"]
)
def test_half_a_request_is_not_recorded_and_takes_no_reply(scripted_server, rest):
    scripted_server.play("first", "second")
    with socket.create_connection(("127.0.0.1", port_of(scripted_server.url)), PATIENCE) as sock:
        sock.sendall(b"POST /v1/chat/completions HTTP/1.1\r\n" + rest)
        sock.shutdown(socket.SHUT_WR)
        with sock.makefile("rb") as answer:
            assert answer.read().startswith(b"HTTP/1.1 400")
    assert scripted_server.requests == [] and not scripted_server.asked.is_set()
    assert scripted_server.connect().complete("hi").text == "first"


def test_the_official_sdk_understands_the_server(scripted_server):
    scripted_server.play(["hello", call("f", {"n": 1})])
    client = openai.OpenAI(base_url=scripted_server.url, api_key="key")
    with client, client.chat.completions.stream(model="m", messages=[]) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == ("hello", '{"n": 1}')


def test_a_mistake_in_a_script_is_printed(scripted_server, capsys):
    scripted_server.play(lambda request: request.json["mesages"])
    with pytest.raises(reasonix.ReasonixError):
        scripted_server.connect(retry=reasonix.Retry(attempts=1)).complete("hi")
    assert "KeyError: 'mesages'" in capsys.readouterr().err


def test_a_delete_is_a_404_and_uses_no_reply(scripted_server):
    assert requests.delete(f"{scripted_server.url}/files/a").status_code == 404
    assert scripted_server.requests == []
