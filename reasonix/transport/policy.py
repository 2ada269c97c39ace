"""How often to try, and how long to wait."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from ..checks import check_count, check_number
from ..errors import ConfigError, ReasonixError
from ..pickles import with_later_fields

# 23 days, about the most that poll() takes.
_NEVER = 2_000_000.0


@attrs.frozen
class Retry:
    """How often to try. ``attempts`` counts the first.

    Wait *n* lasts ``min(max_delay, delay * 2**(n-1)) * uniform(0.5, 1)`` seconds, or longer if
    the server asks. ``notify(n, error, seconds)`` is called before it, on the caller's thread.
    """

    attempts: int = 4
    delay: float = 0.5
    max_delay: float = 15.0
    notify: Callable[[int, ReasonixError, float], object] | None = None

    def __attrs_post_init__(self) -> None:
        check_count("attempts", self.attempts)
        check_number("delay", self.delay)
        check_number("max_delay", self.max_delay)
        if self.notify is not None and not callable(self.notify):
            raise ConfigError("notify must be a function of (attempt, error, seconds)")


@with_later_fields
@attrs.frozen
class Timeouts:
    """Seconds to wait; ``None`` turns one off.

    ``connect`` bounds connecting and each stall of the upload. ``idle`` bounds the server's
    silence, before the head and after it. ``total`` bounds one call, its retries included.
    ``stall`` bounds the wait for output, from the request on: keep-alives do not reset it.
    """

    connect: float | None = 10.0
    idle: float | None = 300.0
    total: float | None = 3600.0
    stall: float | None = None

    def __attrs_post_init__(self) -> None:
        for name, seconds in attrs.asdict(self).items():
            if seconds is not None:
                check_number(f"the {name} timeout", seconds, zero=False)


def socket_timeout(seconds: float | None) -> float:
    """Never None: that is blocking mode, which a `SocketHandle` that attaches later would undo
    after ``socket.setdefaulttimeout``."""
    return min(seconds or _NEVER, _NEVER)
