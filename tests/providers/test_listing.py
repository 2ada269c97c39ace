import pytest
import responses
from responses.matchers import query_param_matcher

import reasonix

URL = "https://model.test/v1/models"


def models(vendor="openai"):
    return reasonix.connect(
        f"{vendor}/m", base_url="model.test/v1", api_key="key", retry=reasonix.Retry(delay=0)
    ).models()


@responses.activate
@pytest.mark.parametrize(
    "vendor, first, query, second",
    [
        ("openai", {"data": [{"id": "a"}], "has_more": True}, {"after": "a"}, [{"id": "b"}]),
        (
            "anthropic",
            {"data": [{"id": "a"}], "has_more": True, "last_id": "a&x"},
            {"after_id": "a&x"},
            {"data": [{"id": "b"}], "has_more": False, "last_id": "b"},
        ),
        (
            "gemini",
            {"models": [{"name": "models/a"}], "nextPageToken": "t"},
            {"pageToken": "t"},
            {"models": [{"name": "models/b"}]},
        ),
    ],
)
def test_pages_are_followed(vendor, first, query, second):
    responses.get(URL, json=first, match=[query_param_matcher({})])
    responses.get(URL, json=second, match=[query_param_matcher(query)])
    assert models(vendor) == ["a", "b"]


@responses.activate
@pytest.mark.parametrize("vendor, page", [("ollama", {"data": None}), ("gemini", {})])
def test_a_server_may_have_no_models(vendor, page):
    responses.get(URL, json=page)
    assert models(vendor) == []


@responses.activate
@pytest.mark.parametrize(
    "answer, kind",
    [
        ({"json": {"data": [{"id": "a"}], "has_more": True}}, reasonix.ProtocolError),
        ({"json": {"data": [{"id": 1}]}}, reasonix.ProtocolError),
        ({"json": {"hello": "world"}}, reasonix.ProtocolError),
        ({"body": '{"data": [{"id"'}, reasonix.StreamInterruptedError),
        ({"body": "<html>"}, reasonix.ProtocolError),
        ({"json": {"error": "no such route"}}, reasonix.APIError),
        ({"status": 401}, reasonix.AuthError),
    ],
)
def test_a_bad_list_is_an_error(answer, kind):
    responses.get(URL, **answer)
    with pytest.raises(kind):
        models()
