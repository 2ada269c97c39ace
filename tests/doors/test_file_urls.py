"""Gemini opens the URL of a stored file with the broker's credentials."""

import pytest

import reasonix
from reasonix import File, Message, Pool

from ..broker.conftest import remote
from .conftest import post, refused

STORED = [
    "https://generativelanguage.googleapis.com/v1beta/files/private",
    "https://bucket.storage.GoogleAPIs.com/private.png",
    "https://storage.cloud.google.com/bucket/private.png",
    "https://storage.googleapis%2Ecom/bucket/private.png",
]


def showing(path, url):
    part = {
        "chat/completions": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url},
    }.get(path, {"type": "image", "source": {"type": "url", "url": url}})
    return {"input" if path == "responses" else "messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    "path", ["chat/completions", "messages", "messages/count_tokens", "responses"]
)
def test_no_door_passes_on_the_url_of_a_stored_file(server, start, path):
    broker = start(Pool([server.connect("openai"), server.connect("gemini")]))
    for url in STORED:
        assert "--allow-extra file_id" in refused(post(broker, path, **showing(path, url)))
    assert not server.requests


def test_nor_can_our_own_client_send_one(server, start):
    model = remote(start(server.connect("gemini")))
    for ask in model.complete, model.count_tokens:
        with pytest.raises(reasonix.ConfigError, match="--allow-extra file_id"):
            ask([Message("user", ["Read it", File(STORED[0])])])
    assert not server.requests


@pytest.mark.parametrize(
    "vendor, allowed, url",
    [
        ("gemini", ["file_id"], STORED[0]),
        ("gemini", [], "https://example.com/public.png"),
        ("openai", [], STORED[1]),
    ],
)
def test_a_url_passes_if_it_is_allowed_or_opens_nothing_private(
    server, start, vendor, allowed, url
):
    server.play("ok")
    broker = start(server.connect(vendor), allow_extra=allowed)
    assert post(broker, "chat/completions", **showing("chat/completions", url)).ok
    assert url.encode() in server.requests[0].body
