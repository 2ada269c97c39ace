import datetime
import importlib.metadata
import pickle
from decimal import Decimal

import pytest

import reasonix
from reasonix import Usage, catalog
from reasonix.catalog import entries, schedule, table
from reasonix.config.presets import PRESETS
from reasonix.prices import Billed, priced

UTC = datetime.timezone.utc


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
    assert set(table.TABLES) <= set(PRESETS)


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


@pytest.mark.parametrize("vendor", table.TABLES)
def test_the_catalog_agrees_with_genai_prices(vendor, at):
    theirs = pytest.importorskip("genai_prices")
    if importlib.metadata.version("genai-prices") != table.SOURCE_VERSION:
        pytest.skip("the table was made from another version")
    compared = 0
    for listed in entries.entries(vendor)[:: 5 if vendor == "openrouter" else 1]:
        name = "accounts/fireworks/models/" * (vendor == "fireworks") + listed.name
        ours = catalog.lookup(vendor, name)
        for moment, usage, billed, context in TURNS if ours and ours.price else ():
            now = at(*moment)
            counts = theirs.Usage(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cache_read_tokens=usage.cached_tokens,
                cache_write_tokens=usage.cache_write_tokens,
            )
            found = theirs.calc_price(
                counts,
                name,
                provider_id=THEIR_IDS.get(vendor, vendor),
                genai_request_timestamp=now,
                price_context=context,
            )
            if "batch" in billed and "batch" not in repr(found.model.price_variants):
                continue  # They give the usual price there, and we give half.
            assert ours.context_window == found.model.context_window
            assert priced(usage, ours.price, Billed(**billed)).cost == found.total_price, ours.name
            compared += 1
    assert compared >= 10
