"""Prefill and pools, against a real server."""

import contextlib
import shlex
import subprocess

import pytest
import requests

import reasonix
from reasonix import Agent, Pool, Restart, Retry

from ..observe import Seen, eventually
from ..sockets import RawServer, free_port, pipe, port_of, running
from .conftest import SERVE, URL, connect, llamacpp

pytestmark = llamacpp

STORY = "Tell a long story about a lighthouse."


def cutting_after(reads):
    """Return a proxy's handler, which drops the link after so many reads with text in them."""

    def handler(sock):
        left = reads

        def cut(data):
            nonlocal left
            left -= b'"content":"' in data
            return left < 0

        pipe(sock, port_of(URL), cut=cut)

    return handler


def test_prefill_ends_a_cut_answer_whole_with_no_restart():
    handlers = cutting_after(5), cutting_after(5), lambda sock: pipe(sock, port_of(URL))
    partials = []
    replay = Retry(delay=0, notify=lambda n, error, seconds: partials.append(error.partial.text))
    with contextlib.closing(RawServer(*handlers)) as proxy, connect("llamacpp", proxy.url) as model:
        agent = Agent(model, prefill=True, replay=replay, temperature=0, max_tokens=60)
        seen = Seen(agent.stream(STORY))
    assert seen.error is None and not seen.of(Restart)
    result, (first, second) = seen.chunks[-1].result, partials
    assert result.text == seen.text and result.finish_reason in ("stop", "length")
    assert first and second.startswith(first) and result.text.startswith(second)
    assert len(first) < len(second) < len(result.text)
    # A model that began again would repeat its opening right at the seam.
    assert not result.text[len(first) :].lstrip().startswith(first)
    assert "  " not in result.text and result.usage.estimated


@contextlib.contextmanager
def second_server():
    port = free_port()
    command, quiet = [*shlex.split(SERVE), "--port", port], subprocess.DEVNULL
    with running(*command, port=port, stderr=quiet) as process:
        url = f"http://127.0.0.1:{port}"
        eventually(lambda: requests.get(f"{url}/health").ok)
        yield process, f"{url}/v1"


@pytest.mark.parametrize("ends", [0, 1])
def test_a_pool_of_two_servers_survives_the_end_of_either(process, ends):
    eventually(lambda: requests.get(URL.removesuffix("/v1") + "/health").ok)
    with second_server() as (other, url):
        members, processes = [connect("llamacpp"), connect("llamacpp", url)], [process, other]
        members[0].name, members[1].name = "0", "1"
        with Pool(members, balance=True) as pool:
            assert [pool.complete("Hi", max_tokens=2).provider for _ in range(2)] == ["0", "1"]
            if ends == 1:
                pool.complete("Hi", max_tokens=2)  # So that the next turn is the second's.
            agent = Agent(pool, replay=Retry(delay=0), max_tokens=60, extra={"ignore_eos": True})
            stream = agent.stream(STORY)
            assert isinstance(next(stream), reasonix.Text)
            processes[ends].kill()
            seen = Seen(stream)
            assert len(seen.of(Restart)) == 1 and seen.chunks[-1].result.finish_reason == "length"
            assert sorted(seen.chunks[-1].result.usage_by_model) == ["0", "1"]
            survivors = {pool.complete("Hi", max_tokens=2).provider for _ in range(4)}
            assert survivors == {str(1 - ends)}
