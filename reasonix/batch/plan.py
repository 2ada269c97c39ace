"""What a batch was asked to do, checked; and who is told how it goes."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from ..agent import Agent
from ..agent.job import Job
from ..checks import check_count, check_number
from ..errors import CancelledError, ConfigError, ReasonixError
from ..messages import Message
from ..prices import Dollars, dollars
from ..request import Request, RequestLike, make_request
from ..results import Outcome, Reply
from ..routing.ledger import Ledger
from ..transport.cancel import event_or_new

if TYPE_CHECKING:
    from ..wires.batches import Status


class Listener:
    """Hears of a batch as it goes, on the caller's thread unless noted. To end it, raise."""

    def finished(self, outcome: Outcome[Any], failed_before: bool) -> None:
        """A row is done, maybe ahead of its turn. An earlier call may have failed on it too."""

    def waiting(self) -> None:
        """No row has finished for a moment."""

    def retrying(self, provider: str, error: ReasonixError, seconds: float) -> None:
        """A request will be sent again. This runs on a worker."""

    def polled(self, jobs: Mapping[str, Status]) -> None:
        """The vendor has said how its jobs stand, by their ids."""


class Items:
    """The caller's items, numbered. If their source fails, the rows before that are finished."""

    def __init__(self, source: Iterable[Any]) -> None:
        if isinstance(source, (str, bytes)) or not isinstance(source, Iterable):
            raise ConfigError(f"items must be an iterable of rows, not {type(source).__name__}")
        self._source = source
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        try:
            yield from enumerate(self._source)
        except Exception as error:  # noqa: BLE001
            self._error = error

    def raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error


class Plan:
    """The arguments are those of `run_many`. Without `wait`, running jobs end a vendor batch."""

    def __init__(
        self,
        agent: Agent,
        *,
        prepare: Callable[[Any], RequestLike] | None,
        output: Any,
        workers: int,
        per_minute: float | None,
        journal: str | os.PathLike[str] | None,
        cancel: threading.Event | None,
        timeout: float | None,
        max_cost: Dollars | None,
        vendor_batch: bool,
        data: Any = None,
        wait: bool = True,
        listener: Listener | None = None,
    ) -> None:
        if not isinstance(agent, Agent):
            raise ConfigError("run_many takes an Agent: pass reasonix.Agent(provider)")
        check_count("workers", workers)
        if per_minute is not None:
            check_number("per_minute", per_minute, zero=False)
        if timeout is not None:
            check_number("timeout", timeout)
        self.agent, self.output, self.data = agent, output, data
        self.job = Job(agent, output, data)
        self.workers, self.per_minute, self.timeout = workers, per_minute, timeout
        self.journal = None if journal is None else os.fspath(journal)
        self.cancel = event_or_new(cancel)
        self.max_cost: Decimal | None = None if max_cost is None else dollars(max_cost, "max_cost")
        self.ledger = Ledger.under(self.cancel, self.max_cost)
        self.vendor_batch, self.wait = vendor_batch, wait
        self.listener = listener or Listener()
        self._prepare = prepare

    def request(self, item: Any) -> Request:
        return make_request(item if self._prepare is None else self._prepare(item), {})

    def check_cancel(self) -> None:
        if self.cancel.is_set():
            raise CancelledError("the batch was cancelled", partial=Reply(Message("assistant")))
