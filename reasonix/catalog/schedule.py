"""A model's listed prices, which depend on the date, the hour, the tier and the prompt's length.

A rule has rates, and may hold only ``from`` a date, in some ``hours`` of UTC, or for a ``tier``.
The last rule that holds and has no tier gives the rates; the first of a tier replaces some of them.
A rate is dollars for a million tokens or a thousand searches, or a list of such amounts, each after
the number of input tokens that a prompt must exceed for it.
"""

from __future__ import annotations

import datetime
import decimal
from decimal import Decimal
from typing import Any

from ..prices import Billed, Price, scheduled
from ..results import EXACT, Usage

_CONDITIONS = ("from", "hours", "tier")


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.timezone.utc)


class Schedule:
    def __init__(self, rules: list[dict[str, Any]]) -> None:
        self._rules = rules

    def price(self) -> Price | None:
        """Return the usual rates of this moment, as a price that goes on consulting us."""
        rates = self._rates(None, 0)
        if "in" not in rates:
            return None
        cached, write = rates.get("cached"), rates.get("write")
        usual = Price(rates["in"], rates.get("out", 0), cached=cached, cache_write=write)
        return scheduled(usual, self)

    def cost(self, usage: Usage, billed: Billed) -> Decimal | None:
        tier = "batch" if billed.batch else billed.tier
        rates = self._rates(tier, usage.input_tokens)
        if "in" not in rates:
            return None
        plain, output = rates["in"], rates.get("out", Decimal(0))
        write = rates.get("write", plain)
        long_writes = min(billed.long_cache_write_tokens, usage.cache_write_tokens)
        fresh = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        heard = min(billed.input_audio_tokens, fresh)
        made = billed.output_audio_tokens + billed.output_image_tokens
        items = [
            (fresh - heard, plain),
            (heard, rates.get("audio_in", plain)),
            (usage.cached_tokens, rates.get("cached", plain)),
            (usage.cache_write_tokens - long_writes, write),
            (long_writes, rates.get("write_1h", write)),
            (max(0, usage.output_tokens - made), output),
            (billed.output_audio_tokens, rates.get("audio_out", output)),
            (billed.output_image_tokens, rates.get("image_out", output)),
        ]
        # A batch API that the table has no rates for charges half, as all those that we speak do.
        halved = billed.batch and not any(rule.get("tier") == "batch" for rule in self._rules)
        with decimal.localcontext(EXACT):
            tokens = sum(count * rate for count, rate in items) / Decimal(2e6 if halved else 1e6)
            return tokens + billed.searches * rates.get("searches", Decimal(0)) / 1000

    def _rates(self, tier: str | None, prompt: int) -> dict[str, Decimal]:
        day, hour = f"{now():%Y-%m-%d %H:%M}".split()
        holding = [rule for rule in self._rules if _holds(rule, day, hour)]
        usual = [rule for rule in holding if "tier" not in rule]
        rates = dict(usual[-1] if usual else self._rules[0])
        for rule in reversed(holding):
            if tier is not None and rule.get("tier") == tier:
                rates.update(rule)
        return {k: _amount(rate, prompt) for k, rate in rates.items() if k not in _CONDITIONS}


def _holds(rule: dict[str, Any], day: str, hour: str) -> bool:
    if "hours" not in rule:
        return day >= str(rule.get("from", ""))
    start, end = map(str, rule["hours"])
    return start <= hour < end if start <= end else not end <= hour < start


def _amount(rate: Any, prompt: int) -> Decimal:
    if isinstance(rate, str):
        return Decimal(rate)
    return Decimal([amount for above, amount in rate if prompt > above or not above][-1])
