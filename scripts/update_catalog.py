"""Write reasonix/catalog/table.py from the installed genai-prices: tox -e catalog.

genai-prices has no output limits, so those come from the table that litellm ships.
"""

import datetime
import importlib.metadata
import json
from pathlib import Path

from genai_prices import data, types

#: Our vendors: their id in genai-prices, and the prefixes of their models in litellm.
VENDORS = {
    "anthropic": ("anthropic", [""]),
    "azure": ("azure", ["azure/"]),
    "bedrock": ("aws", ["", "bedrock/"]),
    "cerebras": ("cerebras", ["cerebras/"]),
    "deepseek": ("deepseek", ["deepseek/"]),
    "fireworks": ("fireworks", ["fireworks_ai/accounts/fireworks/models/", "fireworks_ai/"]),
    "gemini": ("google", ["gemini/", "", "vertex_ai/"]),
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
}
MARKS = {"equals": "=", "starts_with": "^", "ends_with": "$", "contains": "*", "regex": "~"}
HEAD = '''"""Models' prices and limits, written by scripts/update_catalog.py. Do not edit.

Prices and windows: genai-prices {prices}, Copyright (c) Pydantic Services Inc., MIT licence.
Output limits: litellm {limits}, Copyright (c) Berri AI, MIT licence.

Each line is a model, as JSON: its name, the names that match it, its window, its output limit and
its prices. `entries` and `schedule` read them.
"""
# ruff: noqa: E501

DATE = "{date}"
SOURCE_VERSION = "{prices}"

#: Whose models a vendor sells at their makers' prices.
RESOLD = {resold}

TABLES = {{
'''


def names(clause):
    ((kind, value),) = vars(clause).items()
    if kind == "or_":
        return [names(each) for each in value]
    if kind == "and_":
        return {"all": [names(each) for each in value]}
    return MARKS[kind] + (value if kind == "regex" else value.lower())


def amount(price):
    if isinstance(price, types.TieredPrices):
        return [[0, amount(price.base)], *([t.start, amount(t.price)] for t in price.tiers)]
    return f"{price.normalize():f}"


def rule(prices, constraint, **more):
    rates = {RATES[k]: amount(v) for k, v in vars(prices).items() if k in RATES and v is not None}
    if isinstance(constraint, types.StartDateConstraint):
        more["from"] = constraint.start_date.isoformat()
    elif constraint is not None:
        ends = (constraint.start_time, constraint.end_time)
        assert all(end.utcoffset() == datetime.timedelta(0) for end in ends)
        more["hours"] = [end.strftime("%H:%M") for end in ends]
    return {**more, **rates}


def rules(model):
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
    return found


def main():
    litellm = importlib.metadata.distribution("litellm")
    table = litellm.locate_file("litellm/model_prices_and_context_window_backup.json")
    limits = json.loads(Path(table).read_text("utf-8"))
    ours = {theirs: vendor for vendor, (theirs, _) in VENDORS.items()}
    providers = {ours[p.id]: p for p in data.providers if p.id in ours}
    resold = {
        vendor: [ours[maker] for maker in provider.fallback_model_providers]
        for vendor, provider in providers.items()
        if provider.fallback_model_providers
    }
    text = HEAD.format(
        prices=importlib.metadata.version("genai-prices"),
        limits=litellm.version,
        date=datetime.date.today(),
        resold=json.dumps(resold),
    )
    for vendor, (_, prefixes) in VENDORS.items():
        text += f'    "{vendor}": r"""\n'
        for model in providers[vendor].models:
            keys = [prefix + model.id + end for prefix in prefixes for end in ("", "-latest")]
            known = next((limits[key] for key in keys if key in limits), {})
            output = known.get("max_output_tokens") if known.get("mode") != "embedding" else None
            row = [model.id, names(model.match), model.context_window, output, rules(model)]
            text += json.dumps(row, separators=(",", ":")) + "\n"
        text += '""",\n'
    target = Path(__file__).parent.parent / "reasonix" / "catalog" / "table.py"
    target.write_text(text + "}\n", "utf-8")


if __name__ == "__main__":
    main()
