"""A broker's refusal of one user is final, and says nothing of the provider."""

import pytest
import responses

import reasonix as rx
from reasonix.testing import ScriptedProvider

URL = "http://127.0.0.1:9/v1"
REFUSAL = {"error": {"message": "the user's spend limit is reached", "code": "user_budget_spent"}}


@responses.activate
@pytest.mark.parametrize("vendor", ["openai", "broker"])
def test_it_is_not_retried_and_no_other_member_or_fallback_is_asked(vendor):
    route = "chat/completions" if vendor == "openai" else "stream"
    refused = responses.post(f"{URL}/{route}", json=REFUSAL, status=429)
    spare = ScriptedProvider("wrong")
    pool = rx.Pool([rx.connect(f"{vendor}/m", base_url=URL, api_key="k" * 20), spare])
    with pytest.raises(rx.RateLimitError) as caught:
        rx.Agent(pool, fallback=[spare]).run("Hello")
    assert caught.value.code == "user_budget_spent"
    assert refused.call_count == 1 and not spare.requests
    with pytest.raises(rx.RateLimitError):  # Had the member been rested, the spare would answer.
        pool.complete("Hello")
    assert refused.call_count == 2 and not spare.requests


@responses.activate
def test_a_provider_alone_does_not_retry_it():
    refused = responses.post(f"{URL}/chat/completions", json=REFUSAL, status=429)
    with pytest.raises(rx.RateLimitError):
        rx.connect("openai/m", base_url=URL, api_key="k" * 20).complete("Hello")
    assert refused.call_count == 1
