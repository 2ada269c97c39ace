"""The wait between two attempts, shared by the provider's retries and the agent's replays."""

from __future__ import annotations

import random
import threading
import time

from ..errors import APIError, CancelledError, DeadlineError, ReasonixError
from ..observe import event, log, summary
from .policy import Retry

MAX_RETRY_AFTER = 60.0


def next_wait(retry: Retry, attempt: int, error: ReasonixError) -> float | None:
    """Return the seconds to wait after failed try number `attempt`, or None to give up."""
    refusal = error.__cause__ or error
    asked = refusal.retry_after if isinstance(refusal, APIError) else None
    if asked is not None and asked > MAX_RETRY_AFTER:
        return None
    longest = min(retry.max_delay, retry.delay * 2.0 ** min(attempt - 1, 64))
    seconds = max(longest * random.uniform(0.5, 1), asked or 0)  # Gemini rounds down, to 0.
    return seconds if attempt < retry.attempts else None


def back_off(
    name: str,
    retry: Retry,
    attempt: int,
    error: ReasonixError,
    seconds: float,
    cancel: threading.Event,
    deadline: float = float("inf"),
) -> None:
    """Announce a wait and sit it out, unless `cancel` or the `deadline` comes first."""
    log.info("%s: try %d failed (%s); next in %.1f s", name, attempt, summary(error), seconds)
    event("retry", attempt=attempt, error=error, seconds=seconds)
    if retry.notify is not None:
        retry.notify(attempt, error, seconds)
    left = deadline - time.monotonic()
    if cancel.wait(max(0, min(seconds, left))):
        raise cancelled(name)
    if left <= seconds:
        raise out_of_time(name) from error


def cancelled(name: str) -> CancelledError:
    return CancelledError(f"the call to {name} was cancelled")


def out_of_time(name: str) -> DeadlineError:
    return DeadlineError(
        f"{name} did not finish in time. Raise Timeouts(total=...) to wait longer."
    )
