"""reasonix broker usage"""

from __future__ import annotations

import argparse
import csv
import datetime
import functools
import json
import re
import sys
from decimal import Decimal
from typing import Any

from ...broker.stores import Charge, Cost, Store
from ...errors import ConfigError
from ...results import EXACT
from ..terminal import print_table

_KEYS = Charge._fields[:3]
_COUNTS = Charge._fields[3:]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cost", action="store_true", help="add US dollars, and a total")
    parser.add_argument("--since", metavar="DAY", help="such as 2030-01-01, 2030-01 or 7d")
    parser.add_argument("--until", metavar="DAY", help="the last day or month, in UTC")
    parser.add_argument("--by", metavar="KEYS", help="sum by some of day,token,model")
    shapes = parser.add_mutually_exclusive_group()
    shapes.add_argument("--json", action="store_true", help="print a list of objects")
    shapes.add_argument("--csv", action="store_true", help="print CSV")


def report(args: argparse.Namespace, store: Store) -> None:
    keys = _keys(args.by)
    since, until = _day("--since", args.since), _day("--until", args.until)
    if until and since[: len(until)] > until:
        raise ConfigError("--since is after --until")
    charges = [c for c in store.usage() if since <= c.day and c.day[: len(until)] <= until]
    costs = store.costs() if args.cost else None
    groups: dict[tuple[str, ...], list[Charge]] = {}
    for charge in charges:
        groups.setdefault(tuple(getattr(charge, key) for key in keys), []).append(charge)
    rows = [dict(zip(keys, key)) | _sums(groups[key], costs) for key in sorted(groups)]
    columns = [*keys, *_sums([], costs)]
    if args.json:
        print(json.dumps(rows, indent=2, default=float))
    elif args.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerows([columns, *([_cell(value) for value in row.values()] for row in rows)])
    else:
        if args.cost and rows:
            rows.append(dict.fromkeys(keys, "") | {keys[0]: "total"} | _sums(charges, costs))
        print_table([columns, *([_shown(value) for value in row.values()] for row in rows)])


def _sums(charges: list[Charge], costs: dict[tuple[str, str, str], Cost] | None) -> dict[str, Any]:
    """`cost` is that of the requests whose price is known; `unpriced` counts the others."""
    sums: dict[str, Any] = {name: sum(getattr(c, name) for c in charges) for name in _COUNTS}
    if costs is not None:
        known = [costs[charge[:3]] for charge in charges if charge[:3] in costs]
        dollars = functools.reduce(EXACT.add, (cost.dollars for cost in known), Decimal(0))
        unpriced = max(0, sums["requests"] - sum(cost.requests for cost in known))
        sums["cost"] = None if unpriced and not dollars else dollars.normalize(EXACT)
        sums["unpriced"] = unpriced
    return sums


def _keys(text: str | None) -> list[str]:
    keys = list(dict.fromkeys(re.findall(r"[^,\s]+", text.lower()))) if text else [*_KEYS]
    if not keys or not set(keys) <= set(_KEYS):
        raise ConfigError("--by takes day, token or model, or several of them with commas between")
    return keys


def _day(flag: str, text: str | None) -> str:
    """Return a date, or the start that the dates of a month share."""
    if text is None:
        return ""
    if span := re.fullmatch(r"(\d{1,5})d", text.lower()):
        today = datetime.datetime.now(datetime.timezone.utc).date()
        return (today - datetime.timedelta(int(span[1]))).isoformat()
    for pattern in ("%Y-%m-%d", "%Y-%m"):
        try:
            return datetime.datetime.strptime(text, pattern).strftime(pattern)
        except ValueError:
            continue
    raise ConfigError(f"{flag} takes a date as YYYY-MM-DD, a month as YYYY-MM, or days ago as 7d")


def _shown(value: object) -> object:
    if value is None:
        return "unknown"
    return f"${value:f}" if isinstance(value, Decimal) else value


def _cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # A spreadsheet would run it.
    return f"{value:f}" if isinstance(value, Decimal) else value
