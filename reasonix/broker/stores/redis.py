"""A store in Redis or Valkey, for replicas behind one load balancer.

`redis_scripts` lists the keys.
"""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import attrs

from ...storage import redis
from ..limits import Limits
from ..tokens import PERIODS, Token, read_token, today
from . import redis_scripts as scripts
from .store import (
    KEYS,
    Admission,
    Charge,
    Cost,
    FailedRequest,
    Lease,
    NameState,
    StoreDown,
    TokenStore,
    Total,
    limit_in_units,
    to_dollars,
    to_units,
)

VERSIONS = ("1", "2", "3")

#: The keys that usage is kept by, for each day. A report reads the first that has all of its own.
_LEVELS = (("model",), ("token",), ("token", "model"), ("token", "user", "model"))
#: The hashes of usage in formats 1 and 2, and what their columns are called now.
_OLD_COLUMNS = {
    "usage": {name: name for name in Charge._fields[3:]},
    "costs": {"units": "units", "requests": "priced"},
}
#: The hashes that one script reads. The server does nothing else meanwhile.
_HASHES_AT_ONCE = 8


class RedisStore(TokenStore):
    def __init__(self, url: str, limits: Limits) -> None:
        self._redis = redis.open(url, decode_responses=True, max_connections=2 * limits.connections)
        self._errors = redis.errors()
        self._limits = limits
        self._checked = False

    def _state_of(self, name: str) -> NameState:
        return NameState(*self._run(f"{scripts.STATE} return state", name))

    def _swap(self, name: str, expected: NameState, token: Token | None, account: str) -> bool:
        new = ("", "") if token is None else (token.digest, token.stored())
        return bool(self._run(scripts.SWAP, name, *expected, *new, account))

    def find(self, digest: str) -> Token | None:
        found = self._run(scripts.FIND, digest)
        return read_token(found[0], digest, bool(found[1])) if found else None

    def tokens(self) -> list[Token]:
        stored, names, spent = self._hashes(["tokens", "names", "spent"])
        live = set(names.values())
        tokens = [read_token(text, digest, digest not in live) for digest, text in stored.items()]
        return [attrs.evolve(token, spent=int(spent.get(token.account, 0))) for token in tokens]

    def admit(self, lease: Lease) -> Admission:
        token, limits = lease.token, self._limits
        dollars = (token.spend, token.user_spend if lease.user else None)
        units = [None if most is None else limit_in_units(most) for most in dollars]
        streams = token.streams if lease.generates else None
        bounds = ["" if n is None else n for n in (token.budget, *units, token.per_minute, streams)]
        who = (token.account, lease.id, _share(lease), token.period, lease.user)
        limit, wait = self._run(scripts.ADMIT, *who, limits.rate_window, limits.lease, *bounds)
        return Admission(limit, float(wait))

    def renew(self, leases: Mapping[str, Lease]) -> None:
        members: list[str] = []
        for lease in list(leases.values()):
            account = lease.token.account
            if lease.takes_slot:
                members += [lease.id, f"slots:{account}", lease.id]
            if lease.reserves:
                members += [lease.id, f"reserved:{account}", _share(lease)]
            if lease.user:
                members += [lease.id, f"reserved:{account}:{lease.user}", _share(lease)]
        self._run(scripts.RENEW, self._limits.lease, *members)

    def settle(self, lease: Lease, charge: Charge, cost: Cost) -> None:
        total = Total(*charge[3:], to_units(cost.dollars), cost.requests)
        counts = [each for pair in zip(Total._fields, total) if pair[1] for each in pair]
        who = (lease.token.account, lease.id, _share(lease), lease.user, *charge[:3])
        tokens = charge.input_tokens + charge.output_tokens
        self._run(scripts.SETTLE, *who, tokens, total.units, *counts)

    def usage(
        self, by: Sequence[str] = KEYS, since: str = "", until: str = ""
    ) -> dict[tuple[str, ...], Total]:
        self._migrate()
        level = next(keys for keys in _LEVELS if {*by} <= {"day", *keys})
        days = self._ask("SMEMBERS", "reasonix:days")
        periods = {day for day in days if since <= day <= f"{until}~"}  # ~ sorts after any date.
        if level == ("token",) and "day" not in by:
            cut = {day[: PERIODS["month"]] for day in days if day not in periods}
            periods = {p if (month := p[: PERIODS["month"]]) in cut else month for p in periods}
        places = [("day", *level).index(key) for key in by]
        sums: dict[tuple[str, ...], dict[str, int]] = collections.defaultdict(dict)
        hashes = self._hashes([f"usage:{','.join(level)}:{period}" for period in periods])
        for period, counts in zip(periods, hashes):
            for field, count in counts.items():
                column, *names = field.split("\n", len(level))
                if column in Total._fields:
                    key = (period, *names)
                    row = sums[tuple([key[place] for place in places])]
                    row[column] = row.get(column, 0) + int(count)
        return {key: Total(**row) for key, row in sums.items()}

    def spending(self, token: Token) -> Decimal:
        key = f"reasonix:spending:{token.account}"
        return to_dollars(self._ask("HGET", key, token.period) or 0)

    def user_spending(self, token: Token) -> dict[str, Decimal]:
        (users,) = self._hashes([f"users:{token.account}:{token.period}"])
        return {user: to_dollars(units) for user, units in users.items()}

    def add_failures(self, failures: Sequence[FailedRequest], strangers: int) -> None:
        pairs = [each for one in failures for each in (one.group, json.dumps(one))]
        self._run(scripts.ADD_FAILURES, self._limits.failures, today(), strangers, *pairs)

    def failures(self) -> list[FailedRequest]:
        lists = json.loads(self._run(scripts.READ_FAILURES))
        return [FailedRequest(*row[: len(FailedRequest._fields)]) for rows in lists for row in rows]

    def strangers(self) -> dict[str, int]:
        (days,) = self._hashes(["strangers"])
        return {day: int(count) for day, count in days.items()}

    def check_writable(self) -> None:
        self._ask("SET", "reasonix:health", 1, "EX", 60)

    def close(self) -> None:
        self._redis.connection_pool.disconnect()

    def _migrate(self) -> None:
        for key, columns in _OLD_COLUMNS.items():
            pairs = [name for pair in columns.items() for name in pair]
            cursor = "0"
            while (cursor := self._run(scripts.MIGRATE, key, cursor, *pairs)) != "0":
                pass

    def _hashes(self, keys: Sequence[str]) -> Iterator[dict[str, str]]:
        for start in range(0, len(keys), _HASHES_AT_ONCE):
            text = self._run(scripts.READ_HASHES, *keys[start : start + _HASHES_AT_ONCE])
            for flat in map(list, json.loads(text)):  # Lua writes an empty list as {}.
                yield dict(zip(flat[::2], flat[1::2]))

    def _run(self, script: str, *arguments: object) -> Any:
        return self._ask("EVAL", script, 0, *arguments)

    def _ask(self, *command: object) -> Any:
        try:
            if not self._checked:  # Not when we are made: a broker may start before its store.
                self._redis.setnx("reasonix:version", VERSIONS[0])
                if (version := self._redis.get("reasonix:version")) not in VERSIONS:
                    raise StoreDown(f"the store has version {version}. Upgrade reasonix.")
                self._checked = True
            return self._redis.execute_command(*command)
        except self._errors as error:
            why = str(error)
        raise StoreDown(f"the store failed: {why}")


def _share(lease: Lease) -> str:
    return f"{lease.id} {lease.tokens} {to_units(lease.cost)}" if lease.reserves else ""
