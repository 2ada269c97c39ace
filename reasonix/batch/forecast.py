"""What the rows that are still to do will cost, before any is sent."""

from __future__ import annotations

import contextlib
import decimal
import math
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

from ..errors import ReasonixError
from ..prices import Billed, Price, priced
from ..providers import estimate
from ..providers.facts import price_of
from ..request import Request
from ..results import EXACT, Result, Usage
from .journal import Journal
from .plan import Plan

#: The tokens of an answer, when neither finished rows nor max_tokens say more.
USUAL_OUTPUT = 250


class Forecast:
    """An answer is taken to be as long as the finished ones are, else as `max_tokens` allows."""

    def __init__(self, price: Price | None, *, discounted: bool) -> None:
        self._price = price
        self._billed = Billed(batch=discounted)
        self.finished = self.to_do = 0
        self._finished_output = self._input = self._guessed_output = 0
        # Rates may depend on a prompt's length, so each row is priced alone.
        self._input_cost = self._guessed_output_cost = self._cost_of_a_token_each = Decimal(0)

    def add_finished(self, result: Result[Any]) -> None:
        self.finished += 1
        self._finished_output += result.usage.output_tokens

    def add(self, request: Request) -> int:
        """Count a request that is to be sent, and return its tokens."""
        tokens, output = estimate.input_tokens(request), request.max_tokens or USUAL_OUTPUT
        self.to_do += 1
        self._input += tokens
        self._guessed_output += output
        with decimal.localcontext(EXACT):
            cost = self._cost(Usage(tokens))
            rate = self._cost(Usage(tokens, 1)) - cost
            self._input_cost += cost
            self._cost_of_a_token_each += rate
            self._guessed_output_cost += rate * output
        return tokens

    @property
    def is_measured(self) -> bool:
        """Whether the length of answers is that of finished rows."""
        return self._finished_output > 0

    @property
    def usage(self) -> Usage:
        output, output_cost = self._guessed_output, self._guessed_output_cost
        if self.is_measured:
            each = math.ceil(self._finished_output / self.finished)
            output = each * self.to_do
            output_cost = EXACT.multiply(self._cost_of_a_token_each, each)
        cost = None if self._price is None else EXACT.add(self._input_cost, output_cost)
        return Usage(self._input, output, cost=cost, estimated=True)

    def _cost(self, usage: Usage) -> Decimal:
        return priced(usage, self._price, self._billed).cost or Decimal(0)


class Survey(NamedTuple):
    forecast: Forecast
    #: The first request that would be sent.
    first: Request | None
    at_vendor: int
    #: How many rows cannot be sent, and why the first cannot.
    unfit: int
    first_error: ReasonixError | None


def survey(plan: Plan, path: str, items: Iterable[Any]) -> Survey:
    """Return what a batch would do. It sends nothing, and makes no journal."""
    forecast = Forecast(price_of(plan.job.providers[0]), discounted=plan.vendor_batch)
    first, first_error, at_vendor, unfit = None, None, 0, 0
    with contextlib.closing(Journal(path, plan.job, create=False)) as journal:
        for item in items:
            try:
                request = plan.request(item)
            except ReasonixError as error:
                unfit, first_error = unfit + 1, first_error or error
                continue
            row = journal.identify(request)
            if result := journal.result(row, request):
                forecast.add_finished(result)
            elif journal.is_at_vendor(row):
                at_vendor += 1
            else:
                whole = plan.job.request(request)
                forecast.add(whole)
                first = first or whole
    return Survey(forecast, first, at_vendor, unfit, first_error)
