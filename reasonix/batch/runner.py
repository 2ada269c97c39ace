"""run_many, and the choice between workers and a vendor's jobs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar, overload

from ..agent import Agent
from ..prices import Dollars
from ..request import RequestLike
from ..results import Outcome
from .plan import BatchPlan, Items
from .workers import Workers

Item = TypeVar("Item")
T = TypeVar("T")


@overload
def run_many(
    agent: Agent,
    items: Iterable[Item],
    *,
    prepare: Callable[[Item], RequestLike] | None = None,
    output: type[T],
    workers: int = 8,
    per_minute: float | None = None,
    journal: str | os.PathLike[str] | None = None,
    cancel: threading.Event | None = None,
    timeout: float | None = None,
    data: Any = None,
    max_cost: Dollars | None = None,
    vendor_batch: bool = False,
    key: str | None = None,
    server_moved: bool = False,
) -> Generator[Outcome[T], None, None]: ...


@overload
def run_many(
    agent: Agent,
    items: Iterable[Item],
    *,
    prepare: Callable[[Item], RequestLike] | None = None,
    output: object = None,
    workers: int = 8,
    per_minute: float | None = None,
    journal: str | os.PathLike[str] | None = None,
    cancel: threading.Event | None = None,
    timeout: float | None = None,
    data: Any = None,
    max_cost: Dollars | None = None,
    vendor_batch: bool = False,
    key: str | None = None,
    server_moved: bool = False,
) -> Generator[Outcome[Any], None, None]: ...


def run_many(
    agent: Agent,
    items: Iterable[Item],
    *,
    prepare: Callable[[Item], RequestLike] | None = None,
    output: Any = None,
    workers: int = 8,
    per_minute: float | None = None,
    journal: str | os.PathLike[str] | None = None,
    cancel: threading.Event | None = None,
    timeout: float | None = None,
    data: Any = None,
    max_cost: Dollars | None = None,
    vendor_batch: bool = False,
    key: str | None = None,
    server_moved: bool = False,
) -> Generator[Outcome[Any], None, None]:
    """Run ``agent`` on each item, and yield an `Outcome` for each, in the order of ``items``.

    ``items`` is read lazily, on the caller's thread. ``prepare(item)`` makes the request, on a
    worker; without it each item is a request. ``per_minute`` bounds the requests of all workers
    to each provider. ``timeout`` and ``data`` are for each row's run, and ``max_cost`` is in US
    dollars for this whole call. With ``journal``, a path, finished rows are stored before they are
    yielded, and the same call later yields them again without asking the model.

    A journal compares only plain data. ``key`` is text that stands for whatever else decides the
    answers, such as a tenant's id; without it, such a value in ``data``, a tool or ``approve`` is a
    `ConfigError`. So is a journal that a server at another address wrote, unless ``server_moved``
    says that it is the same server. It also says that a login to an MCP server, which has got more
    scope since, is still the same account's.

    With ``vendor_batch``, all rows go through the vendor's batch API, at its discount, before the
    first is yielded. That needs a journal, and an agent without tools.

    A row's error is its outcome. Only a refused key, exhausted quota, ``max_cost``, a journal that
    cannot be written, a vendor's job that cannot be reached and ``cancel`` raise. Such an error
    has the ``usage`` of the whole call.
    """
    plan = BatchPlan(
        agent,
        prepare=prepare,
        output=output,
        workers=workers,
        per_minute=per_minute,
        journal=journal,
        cancel=cancel,
        timeout=timeout,
        data=data,
        max_cost=max_cost,
        vendor_batch=vendor_batch,
        key=key,
        server_moved=server_moved,
    )
    return outcomes(plan, items)


def outcomes(plan: BatchPlan, source: Iterable[Any]) -> Generator[Outcome[Any], None, None]:
    """Check what can be checked now, and return the generator that runs the batch."""
    items = Items(source)
    for task in plan.tasks:
        plan.ledger.check_prices(task.config.all_providers, plan.context)
        plan.check_fees(task, task.request("?"))  # What the agent's settings ask for in every row.
    if not plan.vendor_batch:
        return plan.context.keep_scopes(Workers(plan).outcomes(items))
    from .vendors.run import VendorRun

    return plan.context.keep_scopes(VendorRun(plan).outcomes(items))
