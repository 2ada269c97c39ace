"""One admitted request to a model: its cancel, its lease and its charge. It knows no socket."""

from __future__ import annotations

import contextlib
import errno
import threading
import time
import traceback
from collections.abc import Callable
from typing import Protocol, TypeVar

from ..chunks import Done
from ..errors import APIError, CancelledError, ReasonixError, StreamInterruptedError, is_shortage
from ..providers.provider import Provider
from ..results import Embeddings, Reply, Usage
from ..routing.ledger import Ledger
from ..transport.terms import Relay, with_terms
from .gate import Gate
from .http.error import BUSY
from .log import log
from .metrics import Metrics
from .routes.route import CountRoute, EmbedRoute, StreamRoute
from .stores import Lease
from .workload import Job

T = TypeVar("T")


class Outlet(Relay, Protocol):
    """Where a stream's bytes go: a client's socket, or a backlog that outlives it."""

    def write(self, data: bytes) -> None: ...


class Generation:
    """Call one of `stream`, `embed` and `count`, once. Each returns a failure and never raises it.

    The lease is settled before they return, and so before the client has its last frame: its next
    request finds the slot free.
    """

    def __init__(
        self,
        provider: Provider,
        model: str,
        lease: Lease,
        job: Job,
        gate: Gate,
        metrics: Metrics,
    ) -> None:
        self.cancel = job.cancel
        self.usage = Usage()
        self._job = job
        self._provider = provider
        self._model = model
        self._lease = lease
        self._gate = gate
        self._metrics = metrics

    def stream(self, route: StreamRoute, outlet: Outlet) -> Reply | ReasonixError:
        """Pass on all but the stream's end, and return that."""
        with self._metrics.open_stream():
            return self._run(lambda cancel: self._pass_on(route, outlet, cancel), outlet)

    def embed(self, route: EmbedRoute, relay: Relay) -> Embeddings | ReasonixError:
        def work(cancel: threading.Event) -> Embeddings:
            return self._provider.embed(
                route.texts, dimensions=route.dimensions, purpose=route.purpose, cancel=cancel
            )

        return self._run(work, relay)

    def count(self, route: CountRoute, relay: Relay) -> int | ReasonixError:
        return self._run(lambda c: self._provider.count_tokens(route.request, cancel=c), relay)

    def abandon(self) -> None:
        """Give the lease back, in place of the three above."""
        self._gate.settle(self._lease, self._model, Usage())

    def _pass_on(self, route: StreamRoute, outlet: Outlet, cancel: threading.Event) -> Reply:
        started, streams = time.monotonic(), route.streams
        encode, write = route.chunk, outlet.write
        with contextlib.closing(self._provider.stream(route.request, cancel=cancel)) as chunks:
            self._job.sent_on()
            if streams and (data := route.opened()):
                write(data)
            chunk = next(chunks)
            self._metrics.first_chunk(self._model, time.monotonic() - started)
            while type(chunk) is not Done:
                if streams and (data := encode(chunk)):
                    write(data)
                chunk = next(chunks)
        return chunk.reply

    def _run(self, work: Callable[[threading.Event], T], relay: Relay) -> T | ReasonixError:
        ledger = Ledger()
        try:
            return work(with_terms(self.cancel, account=ledger, relay=relay))
        except Exception as error:  # noqa: BLE001
            return self._explain(error)
        finally:
            if self._lease.generates:
                self.usage = ledger.usage
                self._metrics.used(self._model, self.usage)
                self._gate.settle(self._lease, self._model, self.usage)

    def _explain(self, error: Exception) -> ReasonixError:
        if is_shortage(error) or getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
            said = "the broker is out of threads or descriptors"
            return APIError(said, status=503, code=BUSY, retry_after=1.0)
        if isinstance(error, CancelledError) and self.cancel.is_set():
            # A client that can still hear this did not cancel: it should try another replica.
            said = "the broker is shutting down"
            return StreamInterruptedError(said, reason="eof", usage=error.usage)
        if isinstance(error, ReasonixError):
            return error
        kind = type(error).__name__  # Its message may hold a key or a prompt.
        trace = "".join(traceback.format_tb(error.__traceback__))
        log.error("%s raised %s\n%s", self._provider.name, kind, trace)
        return ReasonixError(f"the broker's provider raised {kind}")
