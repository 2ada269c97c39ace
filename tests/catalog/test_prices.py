import datetime
import importlib.metadata
import json
import pickle
from decimal import Decimal
from pathlib import Path
from unittest import mock

import pytest

import reasonix
from reasonix import Usage, catalog
from reasonix.catalog import schedule
from reasonix.config.presets import PRESETS
from reasonix.prices import Billed, Iteration, priced
from reasonix.sdk.call import SDKCall

UTC = datetime.timezone.utc
DATA = Path(catalog.__file__).with_name("prices.jsonl")
HEAD, *ROWS = map(json.loads, DATA.read_bytes().splitlines())
VENDORS = sorted({row["vendor"] for row in ROWS})


@pytest.fixture
def at(monkeypatch):
    def set_clock(*moment):
        now = datetime.datetime(*moment, tzinfo=UTC)
        monkeypatch.setattr(schedule, "now", lambda: now)
        return now

    return set_clock


def cost(rules, usage, **billed):
    return priced(usage, schedule.Schedule(rules).price(), Billed(**billed)).cost


def test_a_long_prompt_reprices_the_whole_turn():
    rules = [{"in": [[0, "3"], [200_000, "6"]], "out": "15"}]
    assert cost(rules, Usage(200_000)) == Decimal("0.6")
    assert cost(rules, Usage(200_001)) == Decimal("1.200006")


def test_one_price_follows_the_date_and_the_hour(at):
    rules = [
        {"in": "1"},
        {"from": "2030-01-01", "in": "2"},
        {"hours": ["23:00", "01:00"], "in": "3"},
    ]
    price, costs = schedule.Schedule(rules).price(), []
    for moment in (2029, 12, 31, 12), (2030, 1, 1, 1), (2030, 1, 1, 23), (2030, 1, 2, 0):
        at(*moment)
        costs.append(priced(Usage(10**6), price).cost)
    assert costs == [1, 2, 3, 3]


def test_tiers_searches_and_kinds_of_tokens_have_their_rates():
    rules = [{"in": "2", "out": "4", "write": "3", "write_1h": "5", "searches": "10"}]
    rules[0] |= {"audio_in": "20", "image_out": "40"}
    million = Usage(10**6, 10**6)
    assert cost(rules, million, batch=True, searches=100) == 4
    assert cost([*rules, {"tier": "batch", "in": "1.5"}], million, batch=True) == Decimal("5.5")
    assert cost([*rules, {"tier": "flex", "out": "1"}], million, tier="flex") == 3
    assert cost(rules, million, input_audio_tokens=500_000, output_image_tokens=10**6) == 51
    written = Usage(10**6, cache_write_tokens=10**6)
    assert cost(rules, written, long_cache_write_tokens=500_000) == 4


def test_what_is_not_listed_has_no_price():
    assert catalog.lookup("openai", "no-such-model") is catalog.lookup("ollama", "llama3") is None
    assert schedule.Schedule([{}]).price() is None


def test_presets_that_share_a_list_and_dated_names_find_their_model():
    assert catalog.lookup("openai-responses", "GPT-6-Luna-20261001").name == "gpt-6-luna"
    assert catalog.lookup("vertex", "claude-haiku-4-5@20251001").context_window == 200_000
    assert set(VENDORS) <= set(PRESETS)


@pytest.mark.parametrize(
    "vendor, name, found",
    [
        ("anthropic", "claude-opus-5-6", "claude-opus-5-6"),
        ("anthropic", "claude-sonnet-5-6-20261215", "claude-sonnet-5-6"),
        ("anthropic", "claude-mythos-5-1", "claude-mythos-5-1"),
        ("anthropic", "claude-haiku-4-5-turbo", None),
        ("anthropic", "claude-opus-4-10", None),
        ("gemini", "models/gemini-2.0-flash-001", "gemini-2.0-flash"),
        ("gemini", "gemini-flash-latest", "gemini-3.8-flash"),
        ("gemini", "gemini-3.8-flash-lite", None),
        ("vertex", "publishers/anthropic/models/claude-opus-5-6@default", "claude-opus-5-6"),
        ("vertex", "my-claude-opus-5", None),
        ("openai", "ft:gpt-4o-mini-2024-07-18:org::id", "ft:gpt-4o-mini"),
        ("openai", "gpt-5-nano-pro", None),
        ("azure", "o4-mini", "o4-mini"),
        ("azure", "o4-mini-deep-thought", None),
        ("deepseek", "deepseek-v4-pro-max", None),
        ("bedrock", "ca.amazon.nova-lite-v1:0", "amazon.nova-lite-v1:0"),
        ("bedrock", "amazon.nova-pro-v2:0", None),
        ("bedrock", "us-gov.amazon.nova-pro-v9:0", None),
        ("bedrock", "eu.anthropic.claude-opus-5-6-v1:0", "regional.anthropic.claude-opus-5-6"),
        (
            "bedrock",
            "arn:aws:bedrock:us-east-1:1:inference-profile/global.anthropic.claude-opus-5-6",
            "global.anthropic.claude-opus-5-6",
        ),
        ("bedrock", "arn:aws:bedrock:us-east-1:1:custom-model/amazon.nova-pro-v1:0", None),
    ],
)
def test_only_a_listed_name_or_a_version_of_one_finds_a_model(vendor, name, found):
    entry = catalog.lookup(vendor, name)
    assert (entry and entry.name) == found


def test_an_input_limit_is_given_only_under_the_window():
    assert catalog.lookup("openai", "gpt-5").input_limit == 272_000
    assert catalog.lookup("anthropic", "claude-opus-5-6").input_limit is None


def test_an_embedding_model_has_a_window():
    assert catalog.lookup("gemini", "gemini-embedding-001").context_window == 2048


def test_vertex_has_a_surcharge_in_a_region():
    def price(model, region):
        return reasonix.connect(f"vertex/{model}", bearer="t", project="p", region=region).price

    everywhere, in_europe = (price("claude-sonnet-5-6", region) for region in ("global", "eu"))
    assert in_europe.input == everywhere.input * Decimal("1.1")
    assert in_europe.search == everywhere.search == 10
    assert price("gemini-2.5-pro", "us-central1") == price("gemini-2.5-pro", "global")
    assert schedule.Schedule([{"in": "1"}], regional=True).price() is None


def at_azure(model, domain="com", **options):
    url = f"https://mine.openai.azure.{domain}"
    return reasonix.connect(f"azure/{model}", base_url=url, api_key="k", **options)


@pytest.mark.parametrize(
    "model, factor",
    [("gpt-6-luna", "1.2"), ("gpt-5.4", "1.1"), ("text-embedding-3-small", "1"), ("phi-4", "1.2")],
)
def test_azure_costs_what_its_dearest_data_zone_does_unless_it_is_said_to_be_global(model, factor):
    def cost(**options):
        return priced(Usage(1000, 100, 400), at_azure(model, **options).price).cost

    assert cost() == cost(region="eu") == cost(region="Global") * Decimal(factor) > 0
    assert (
        at_azure("gpt-6-luna", region="global").price.input
        == catalog.lookup("openai", "gpt-6-luna").price.input
    )


@pytest.mark.parametrize("domain", ["us", "cn"])
def test_azures_national_clouds_have_windows_but_no_listed_prices(domain):
    model = at_azure("gpt-5.4", domain, region="global")
    assert model.price is None and model.context_window == at_azure("gpt-5.4").context_window


@pytest.mark.parametrize(
    "domain, prices, rate",
    [("com", {}, Decimal("2.75")), ("us", {}, None), ("com", {"gpt-5.4": reasonix.Price(2, 9)}, 2)],
)
def test_an_sdks_call_to_azure_has_the_users_price_or_the_dearest(domain, prices, rate):
    url = f"https://mine.openai.azure.{domain}/openai/v1/chat/completions"
    httpx = pytest.importorskip("httpx")
    price = SDKCall(httpx, httpx.Request("POST", url, json={"model": "gpt-5.4"}), prices).price
    assert (price and price.input) == rate


def test_azure_still_needs_an_address_when_it_has_a_region():
    with pytest.raises(reasonix.ConfigError, match="no fixed address"):
        reasonix.connect("azure/m", api_key="k", region="global")


def test_the_catalog_being_unreadable_for_a_moment_loses_only_that_price(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(catalog, "_by_name", mock.Mock(side_effect=OSError("Too many open files")))
        assert catalog.lookup("openai", "gpt-5-2031-01-01") is None
    assert catalog.lookup("openai", "gpt-5-2031-01-01").name == "gpt-5"


def test_a_model_with_no_rates_has_an_unknown_cost_as_an_advisor():
    free = schedule.Schedule([{}])
    price = schedule.Schedule([{"in": "2"}], sibling=lambda vendor, model: free).price()
    steps = (Iteration(None, Usage(10**6)), Iteration("advisor", Usage(10**6)))
    found = priced(Usage(2 * 10**6), price, Billed(steps=steps))
    assert (found.cost, found.partial_cost) == (None, 2)


def test_peak_hours_may_hold_on_weekdays_alone(at):
    price, costs = catalog.lookup("deepseek", "deepseek-v4-pro").price, []
    for moment in (2027, 1, 8, 2), (2027, 1, 9, 2), (2027, 1, 8, 12):
        at(*moment)
        costs.append(priced(Usage(10**6), price).cost)
    friday, saturday, off_peak = costs
    assert friday > saturday == off_peak


def test_what_has_no_rate_is_unknown_and_the_rest_is_the_partial_cost():
    price = schedule.Schedule([{"in": "2", "out": "4", "write": "2"}]).price()
    usage = Usage(10**6, cache_write_tokens=10)
    for billed in (
        Billed(tier="priority"),
        Billed(tier="us"),
        Billed(searches=1),
        Billed(file_searches=1),
        Billed(long_cache_write_tokens=10),
        Billed(unpriced="generated images"),
    ):
        found = priced(usage, price, billed)
        assert (found.cost, found.partial_cost) == (None, 2), billed


def test_a_listed_price_is_a_plain_value():
    price = catalog.lookup("anthropic", "claude-sonnet-4-5").price
    assert reasonix.loads(reasonix.dumps(price)) == price and type(price) is reasonix.Price
    assert priced(Usage(300_000), pickle.loads(pickle.dumps(price))).cost == Decimal("1.8")


THEIR_IDS = {"bedrock": "aws", "gemini": "google", "moonshot": "moonshotai", "xai": "x-ai"}
THEIR_IDS["voyage"] = "voyageai"
TURNS = [
    ((2027, 1, 5, 2), Usage(1000, 100, 400, 50), {}, None),
    ((2026, 12, 25, 12), Usage(300_000, 7), {}, None),
    ((2026, 12, 25, 12), Usage(1000, 100), {"tier": "flex"}, {"service_tier": "flex"}),
    ((2027, 1, 5, 12), Usage(1000, 100, 400), {"batch": True}, {"processing": "batch"}),
]


@pytest.mark.parametrize("vendor", VENDORS)
def test_the_catalog_agrees_with_genai_prices(vendor, at):
    theirs = pytest.importorskip("genai_prices")
    if importlib.metadata.version("genai-prices") != HEAD["genai-prices"]:
        pytest.skip("the table was made from another version")
    compared = 0
    for listed in catalog.listed(vendor)[:: 5 if vendor == "openrouter" else 1]:
        name = "accounts/fireworks/models/" * (vendor == "fireworks") + listed.name
        ours = catalog.lookup(catalog.AZURE_GLOBAL if vendor == "azure" else vendor, name)
        for moment, usage, billed, context in TURNS if ours and ours.price else ():
            now = at(*moment)
            counts = theirs.Usage(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cache_read_tokens=usage.cached_tokens,
                cache_write_tokens=usage.cache_write_tokens,
            )
            try:
                found = theirs.calc_price(
                    counts,
                    name,
                    provider_id=THEIR_IDS.get(vendor, vendor),
                    genai_request_timestamp=now,
                    price_context=context,
                )
            except LookupError:  # A row's own name, which is not among their patterns.
                continue
            tiers = repr(found.model.price_variants) if found.model in found.provider.models else ""
            our_usage = priced(usage, ours.price, Billed(**billed))
            if "batch" in billed and "batch" not in tiers:
                continue  # They give the usual price there, and we give half.
            if found.model.context_window:  # Else an embedding model has that of litellm.
                assert ours.context_window == found.model.context_window
            # For a tier that has no rates they give the usual price, which is our partial cost.
            has_rates = "tier" not in billed or "flex" in tiers
            our_cost = our_usage.cost if has_rates else our_usage.partial_cost
            assert our_cost == found.total_price, ours.name
            compared += 1
    assert compared >= 10
