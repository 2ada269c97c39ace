"""Write reasonix/catalog/prices.jsonl from the installed genai-prices and litellm: tox -e catalog.

Prices and windows are those of genai-prices. litellm's table adds what that lacks: input and output
limits, some fees, regions' surcharges, further names for a model, and a few of Anthropic's models.

genai-prices matches names by their beginning or a part, which gives an unlisted model the price of
a listed one. So its patterns are not copied: each row gets the exact names that it is known by.
"""

import datetime
import importlib.metadata
import json
import re
from decimal import ROUND_UP, Decimal
from pathlib import Path

from genai_prices import data, types

#: Our vendors: their id in genai-prices, and the prefixes of their models in litellm.
VENDORS = {
    "anthropic": ("anthropic", [""]),
    "azure": ("azure", ["azure/", "azure_ai/"]),
    "bedrock": ("aws", ["", "bedrock/"]),
    "cerebras": ("cerebras", ["cerebras/"]),
    "deepseek": ("deepseek", ["deepseek/"]),
    "fireworks": ("fireworks", ["fireworks_ai/accounts/fireworks/models/", "fireworks_ai/"]),
    "gemini": ("google", ["vertex_ai/", "", "gemini/"]),
    "groq": ("groq", ["groq/"]),
    "mistral": ("mistral", ["mistral/"]),
    "moonshot": ("moonshotai", ["moonshot/"]),
    "openai": ("openai", [""]),
    "openrouter": ("openrouter", ["openrouter/"]),
    "together": ("together", ["together_ai/"]),
    "voyage": ("voyageai", ["voyage/"]),
    "xai": ("x-ai", ["xai/"]),
    "zai": ("zai", ["zai/"]),
}
#: Whose a key of litellm's is that has no prefix: how its litellm_provider begins, if not
#: with our name for the vendor.
UNPREFIXED = {"gemini": "vertex"}
RATES = {
    "input_mtok": "in",
    "output_mtok": "out",
    "cache_read_mtok": "cached",
    "cache_write_mtok": "write",
    "cache_write_1h_mtok": "write_1h",
    "input_audio_mtok": "audio_in",
    "output_audio_mtok": "audio_out",
    "output_image_mtok": "image_out",
    "web_searches_kcount": "searches",
    "storage_searches_kcount": "file_searches",
}
LITELLM_RATES = {
    "input_cost_per_token": "in",
    "output_cost_per_token": "out",
    "cache_read_input_token_cost": "cached",
    "cache_creation_input_token_cost": "write",
    "cache_creation_input_token_cost_above_1hr": "write_1h",
}
#: DeepSeek's peak hours hold from Monday to Friday, which genai-prices has no way to say.
WEEKDAY_HOURS = (["01:00", "04:00"], ["06:00", "10:00"])
PROVIDERS = {provider.id: provider for provider in data.providers}


def plain(number, times=1):
    return f"{(Decimal(str(number)) * times).normalize():f}"


def amount(price):
    if isinstance(price, types.TieredPrices):
        return [[0, amount(price.base)], *([t.start, amount(t.price)] for t in price.tiers)]
    return plain(price)


def rule(prices, constraint, **more):
    rates = {RATES[k]: amount(v) for k, v in vars(prices).items() if k in RATES and v is not None}
    if isinstance(constraint, types.StartDateConstraint):
        more["from"] = constraint.start_date.isoformat()
    elif constraint is not None:
        ends = (constraint.start_time, constraint.end_time)
        assert all(end.utcoffset() == datetime.timedelta(0) for end in ends)
        more["hours"] = [end.strftime("%H:%M") for end in ends]
    return {**more, **rates}


def rules_of(model):
    if isinstance(model.prices, list):
        found = [rule(each.prices, each.constraint) for each in model.prices]
    else:
        found = [rule(model.prices, None)]
    if found == [{}] and model.id.endswith(":free"):
        return [{"in": "0", "out": "0"}]
    for variant in model.price_variants or ():
        ((kind, value),) = variant.when.items()
        if kind != "route" and value != "default":
            found.append(rule(variant.prices, variant.constraint, tier=value))
            # OpenAI's answer calls its fast tier "priority".
            has_priority = any("priority" in v.when.values() for v in model.price_variants)
            if (kind, value) == ("service_tier", "fast") and not has_priority:
                found.append({**found[-1], "tier": "priority"})
    return found


def litellm_rates(facts):
    rates = {ours: plain(facts[k], 10**6) for k, ours in LITELLM_RATES.items() if facts.get(k)}
    fees = set((facts.get("search_context_cost_per_query") or {}).values())
    return rates | ({"searches": plain(fees.pop(), 1000)} if len(fees) == 1 else {})


def literals(clause):
    """Yield the names that a pattern of genai-prices spells out."""
    ((kind, value),) = vars(clause).items()
    if kind in ("or_", "and_"):
        for each in value:
            yield from literals(each)
    elif kind != "regex":
        yield value.lower().strip("/@-")


def litellm_models(vendor, table):
    """Return litellm's facts on a vendor's models, by their names at that vendor."""
    found = {}
    for prefix in VENDORS[vendor][1]:
        for key, facts in table.items():
            owner = str(facts.get("litellm_provider"))
            is_ours = "/" not in key and owner.startswith(UNPREFIXED.get(vendor, vendor))
            if key.startswith(prefix) if prefix else is_ours:
                found.setdefault(key.removeprefix(prefix).lower(), facts)
    return found


def names_by_model(provider, models, known):
    """Return each model's exact names, by the `id` of its object.

    A name of litellm's counts only if genai-prices takes it for that model and the two agree on
    its rates. So a model that merely begins like another is left out.
    """

    def owner(name):
        return provider.find_model(name, all_providers=data.providers)

    owners = {}
    for model in models:
        own = model.id.lower().removeprefix("regional.")
        for name in (own, re.sub(r"(-v1)?:0$", "", own), *literals(model.match)):
            if found := owner(name):
                owners.setdefault(name, found)
    for model in models:
        owners.setdefault(model.id.lower().rstrip("-"), model)
    for name, facts in known.items():
        if name not in owners and "/" not in name and (model := owner(name)):
            theirs = litellm_rates(facts)
            usual = [each for each in rules_of(model) if "tier" not in each]
            if any(all(base(r.get(k)) == theirs.get(k) for k in ("in", "out")) for r in usual):
                owners[name] = model
    names = {}
    for name, model in owners.items():
        names.setdefault(id(model), []).append(name)
    return names


def base(rate):
    return rate[0][1] if isinstance(rate, list) else rate


def add_fees(vendor, model, rules, facts):
    """Add the fees that genai-prices leaves out for a model at a cloud."""
    more = litellm_rates(facts)
    claude = re.search(r"claude.*", model.id)
    if claude and (original := PROVIDERS["anthropic"].find_model(claude[0])) and vendor == "gemini":
        # For a model that litellm lacks. Wherever it has one, Vertex's fees are Anthropic's.
        theirs = [each for each in rules_of(original) if "tier" not in each][-1]
        more = {**theirs, **more}
    for each in rules:
        if "tier" in each or "in" not in each:
            continue
        if vendor == "azure" and not claude:  # Its search is Bing's, at another fee than OpenAI's.
            each.pop("searches", None)
        if vendor in ("azure", "gemini", "openai") and "searches" in more:
            each.setdefault("searches", more["searches"])
        if "write_1h" in more and each.get("write") == more.get("write"):
            each.setdefault("write_1h", more["write_1h"])
        if vendor == "deepseek" and each.get("hours") in WEEKDAY_HOURS:
            each["weekdays"] = True


def surcharge(vendor, name, facts):
    """Return the factor for a turn that must run in one region, or None if that is unknown."""
    if vendor not in ("anthropic", "gemini"):
        return None
    if facts:
        at_anthropic = (facts.get("provider_specific_entry") or {}).get("us")
        return plain(facts.get("regional_endpoint_uplift_multiplier") or at_anthropic or 1)
    if re.match(r"claude-([23]|4-|v1|opus-4-[01])|gemini-[12]\.", name):  # Before there was one.
        return "1"
    # Anthropic gives it for all its later models, at its own API and at Vertex.
    return "1.1" if re.match(r"claude-[a-z]+-[5-9]", name) else None


def azure_surcharges(known):
    """Return by model the most that a data zone's rate is over the global one, as a factor."""
    found = {}
    for key, facts in known.items():
        zone, _, name = key.partition("/")
        if zone in ("us", "eu", "apac") and name in known:
            there, everywhere = litellm_rates(facts), litellm_rates(known[name])
            for rate in there.keys() & everywhere.keys():
                factor = Decimal(there[rate]) / Decimal(everywhere[rate])
                found[name] = max(found.get(name, 1), factor.quantize(Decimal("0.001"), ROUND_UP))
    return found


def row(vendor, name, names, window, rules, facts):
    output = facts.get("max_output_tokens") if facts.get("mode") != "embedding" else None
    most = facts.get("max_input_tokens")
    if facts.get("mode") == "embedding" and most:  # It has no output, so that is its window.
        window = window or int(most)
    # An input limit counts only if the window is it plus the output. Else the two merely disagree.
    shares_window = window and most and output and most < window <= most + output
    return {
        "vendor": vendor,
        "name": name,
        "names": sorted(names),
        "window": window,
        "input_limit": int(most) if shares_window else None,
        "max_output": output and int(output),
        "surcharge": surcharge(vendor, name, facts),
        "rules": rules,
    }


def rows(vendor, table):
    provider, known = PROVIDERS[VENDORS[vendor][0]], litellm_models(vendor, table)
    makers = [PROVIDERS[maker] for maker in provider.fallback_model_providers or ()]
    models = [model for seller in (provider, *makers) for model in seller.models]
    names = names_by_model(provider, models, known)
    zones = azure_surcharges(known) if vendor == "azure" else {}
    for model in models:
        if its_names := names.get(id(model)):
            keys = [model.id.lower(), f"{model.id.lower()}-latest", *its_names]
            facts = next((known[key] for key in keys if key in known), {})
            rules = rules_of(model)
            if not any(model is own for own in provider.models):  # A maker's tiers are its own.
                rules = [each for each in rules if "tier" not in each]
            add_fees(vendor, model, rules, facts)
            line = row(vendor, model.id, its_names, model.context_window, rules, facts)
            if zones:  # A model with no listed zone may be in one that is as dear as any.
                listed = [zones[key] for key in keys if key in zones]
                line["surcharge"] = plain(max(listed or zones.values()))
            yield line
    for name, facts in known.items() if vendor == "anthropic" else ():
        rates = litellm_rates(facts)
        if "in" in rates and not provider.find_model(name):
            yield row(vendor, name, [name], facts["max_input_tokens"], [rates], facts)


def main():
    litellm = importlib.metadata.distribution("litellm")
    path = litellm.locate_file("litellm/model_prices_and_context_window_backup.json")
    table = json.loads(Path(path).read_text("utf-8"))
    head = {
        "date": datetime.date.today().isoformat(),
        "genai-prices": importlib.metadata.version("genai-prices"),
        "litellm": litellm.version,
        "notice": "Written by scripts/update_catalog.py; do not edit. From genai-prices, Copyright "
        "(c) Pydantic Services Inc., and litellm, Copyright (c) Berri AI. Both: MIT licence.",
    }
    lines = [head, *(each for vendor in VENDORS for each in rows(vendor, table))]
    kept = ({key: value for key, value in line.items() if value is not None} for line in lines)
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in kept)
    (Path(__file__).parent.parent / "reasonix/catalog/prices.jsonl").write_text(text, "utf-8")


if __name__ == "__main__":
    main()
