"""reasonix broker token"""

from __future__ import annotations

import argparse
import datetime
import re
import time
from typing import Any

from ...broker.stores import Store
from ...broker.tokens import PERIODS, Token, mint
from ...checks import check_count
from ...errors import ConfigError
from ...prices import dollars
from ..terminal import note, print_table

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_COUNTS = ("per_minute", "streams", "budget")
_NO_SUCH = "no active token has this name. `reasonix broker token list` shows them."


def add_scope_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="what logs and reports call it")
    parser.add_argument(
        "-m", "--model", action="append", default=[], help="allow only these; * matches; repeatable"
    )
    parser.add_argument("--expires", metavar="WHEN", help="such as 12h, 30d or 2030-01-31 (UTC)")
    parser.add_argument("--per-minute", metavar="N", type=count, help="requests in any 60 seconds")
    parser.add_argument("--streams", metavar="N", type=count, help="streams at once")
    parser.add_argument("--budget", metavar="N", type=count, help="model tokens, input and output")
    parser.add_argument("--spend", metavar="DOLLARS", help="a budget in US dollars")
    parser.add_argument(
        "--per", choices=list(PERIODS), type=str.lower, help="its period, in UTC; default: ever"
    )
    parser.add_argument("--metrics", action="store_const", const=True, help="may read /metrics")


def count(text: str) -> int | str:
    return "none" if text.lower() == "none" else int(text)


def add(args: argparse.Namespace, store: Store) -> None:
    scope = _scope(args)
    if args.per and scope.get("spend") is None:
        raise ConfigError("--per is the period of --spend, which is missing")
    issue(store, *mint(args.name, **scope))


def change(args: argparse.Namespace, store: Store) -> None:
    changes = _scope(args)
    if not changes:
        raise ConfigError("name a limit to change, such as --spend 100; none removes one")
    if args.per and "spend" not in changes:
        live = [token for token in store.tokens() if token.name == args.name and not token.revoked]
        if live and live[0].spend is None:
            raise ConfigError("--per is the period of --spend, which this token lacks")
    if not store.change(args.name, changes):
        raise ConfigError(_NO_SUCH)


def revoke(args: argparse.Namespace, store: Store) -> None:
    if not store.revoke(args.name):
        raise ConfigError(_NO_SUCH)


def issue(store: Store, secret: str, token: Token) -> None:
    if not store.add(token):
        raise ConfigError(f"there is a token named {token.name} already. Revoke it first.")
    note(f"this is the token {token.name}. It is stored hashed, and will not be shown again.")
    print(secret, flush=True)


def show(args: argparse.Namespace, store: Store) -> None:
    tokens = sorted(store.tokens(), key=lambda token: (token.name, token.revoked))
    has_dollars = any(token.spend is not None for token in tokens)
    has_metrics = any(token.metrics for token in tokens)
    header: list[object] = ["name", "state", "models", "expires", *_COUNTS, "spent"]
    if has_dollars:
        header += ["spend", "per", "used"]
    if has_metrics:
        header.append("metrics")
    rows = [header]
    for token in tokens:
        expires = token.expires and time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(token.expires))
        bounds = (n or "-" for n in (expires, token.per_minute, token.streams, token.budget))
        models = ",".join(token.models) or "*"
        row: list[object] = [token.name, _state(token), models, *bounds, token.spent]
        if has_dollars:
            row += ["-", "-"] if token.spend is None else [f"${token.spend:f}", token.per or "ever"]
            row.append(f"${store.spending(token).normalize():f}")
        if has_metrics:
            row.append("yes" if token.metrics else "-")
        rows.append(row)
    print_table(rows)


def _state(token: Token) -> str:
    if token.revoked:
        return "revoked"
    return "expired" if token.expired else "active"


def _scope(args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields that the flags set. The word none stands for no limit."""
    scope: dict[str, Any] = {}
    for name in (*_COUNTS, "expires", "spend", "per", "metrics"):
        given = getattr(args, name)
        if given is not None:
            scope[name] = None if str(given).lower() == "none" else _checked(name, given)
    if "spend" in scope and scope["spend"] is None:
        scope["per"] = None
    if args.model:
        scope["models"] = args.model
    return scope


def _checked(name: str, given: Any) -> Any:
    if name in _COUNTS:
        check_count(f"--{name.replace('_', '-')}", given)
    if name == "spend":
        return dollars(given.removeprefix("$"), "--spend")
    return _moment(given) if name == "expires" else given


def _moment(text: str) -> float:
    if span := re.fullmatch(r"(\d{1,6})([smhd])", text.lower()):
        return time.time() + int(span[1]) * _UNITS[span[2]]
    try:
        moment = datetime.datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        raise ConfigError("--expires takes a span such as 30d, or a date as YYYY-MM-DD") from None
    stamp = moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc).timestamp()
    if stamp <= time.time():
        raise ConfigError(f"--expires {text} is in the past")
    return stamp
