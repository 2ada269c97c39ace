"""Each listed model's prices and limits, read from ``prices.jsonl`` at first use.

scripts/update_catalog.py writes that file. Its first line has its date and sources. Each other line
is a model at a vendor, with the exact names that it is known by and the rules of its `Schedule`.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..prices import Price
from .schedule import Schedule

#: Vertex in one region, which has a surcharge over its global endpoint.
VERTEX_REGIONAL = "vertex-regional"
#: Azure does not tell a deployment's type, so "azure" has the surcharge of the dearest data zone.
#: This is for a deployment that the user says is global.
AZURE_GLOBAL = "azure-global"
#: Azure Government and Azure China, whose prices are their own and not listed.
AZURE_NATIONAL = "azure-national"
#: Presets that sell from another's list.
_SAME_LIST = {"openai-responses": "openai", "vertex": "gemini", VERTEX_REGIONAL: "gemini"}
_SAME_LIST |= {AZURE_GLOBAL: "azure", AZURE_NATIONAL: "azure"}
#: What may stand before a model's name: an ARN of Bedrock's, or a path of Google's.
_PATH = r"^(arn:[^/]*:(foundation-model|inference-profile)/|((.*/)?publishers/[^/]+/)?models/)"
_DATE = r"20\d\d(-?)\d\d\1\d\d"
#: What may follow a name without making it another model. They are taken off in this order.
_VERSIONS = (r"@(\d{8}|\d{3}|latest|default)$", r":0$", r"-v1$", rf"-{_DATE}$", r"-00\d$")
#: The prefixes "global." and "us-gov." have rates of their own, so those names must be listed.
_AWS_GEOGRAPHY = r"(apac|[a-z]{2})\.(?=[a-z]+\.)"


class ModelInfo(NamedTuple):
    name: str
    context_window: int | None
    max_output: int | None
    schedule: Schedule
    #: The most tokens of input, where that is less than the window.
    input_limit: int | None = None

    @property
    def price(self) -> Price | None:
        return self.schedule.price()


def lookup(vendor: str, model: str) -> ModelInfo | None:
    """Return what the catalog has on a model at its vendor's own service.

    It finds a listed name, and a dated version of one. It never takes a similar name.
    """
    try:
        return _find(vendor, model)
    except OSError:  # Out of descriptors: an answer is worth more than its price.
        return None


def listed(vendor: str) -> list[ModelInfo]:
    """Return all of a vendor's models."""
    return [_entry(vendor, row) for row in _rows(_SAME_LIST.get(vendor, vendor))]


def date() -> str:
    """Return the day on which the catalog was written, as YYYY-MM-DD."""
    return str(json.loads(_lines()[0])["date"])


def schedule_of(vendor: str, model: str) -> Schedule | None:
    """A pickled `Price` names this function."""
    entry = lookup(vendor, model)
    return entry.schedule if entry else None


@functools.lru_cache(maxsize=256)
def _find(vendor: str, model: str) -> ModelInfo | None:
    seller = _SAME_LIST.get(vendor, vendor)
    for name in _spellings(model, seller):
        if row := _by_name(seller).get(name):
            return _entry(vendor, row)
    return None


def _spellings(model: str, seller: str) -> Iterator[str]:
    """Yield the names under which `model` may be listed, the most exact first."""
    name = re.sub(_PATH, "", model.lower())
    # A fine-tuned model of OpenAI's is "ft:BASE:org:suffix:id", or "BASE.ft-ID" at Azure.
    name = re.sub(r"^(ft:[^:]+):.*|^(.*\.ft)-.*", r"\1\2", name)
    names = [name]
    if seller == "bedrock" and (geography := re.match(_AWS_GEOGRAPHY, name)):
        bare = name[geography.end() :]
        names += [f"regional.{bare}", bare]
    for name in names:
        yield name
        yield re.sub(r"[-@](20\d\d)(\d\d)(\d\d)$", r"-\1-\2-\3", name)
        for version in _VERSIONS:
            name = re.sub(version, "", name)
            yield name


def _entry(vendor: str, row: dict[str, Any]) -> ModelInfo:
    schedule = Schedule(
        row["rules"],
        vendor=vendor,
        sibling=schedule_of,
        surcharge=None if vendor == AZURE_NATIONAL else row.get("surcharge"),
        regional=vendor in (VERTEX_REGIONAL, "azure", AZURE_NATIONAL),
    )
    window, output = row.get("window"), row.get("max_output")
    return ModelInfo(row["name"], window, output, schedule, row.get("input_limit"))


@functools.cache
def _by_name(seller: str) -> dict[str, dict[str, Any]]:
    return {name: row for row in _rows(seller) for name in row["names"]}


def _rows(seller: str) -> list[dict[str, Any]]:
    """Parse only this vendor's lines."""
    start = f'{{"vendor":"{seller}",'.encode()
    return [json.loads(line) for line in _lines() if line.startswith(start)]


def _lines() -> list[bytes]:
    # The module's loader also reads from a zip. importlib.resources takes longer to import.
    loader: Any = __spec__.loader
    data: bytes = loader.get_data(os.path.join(os.path.dirname(__file__), "prices.jsonl"))
    return data.splitlines()
