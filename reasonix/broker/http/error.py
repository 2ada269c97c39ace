"""An answer with a status that is not 200. Each route gives it its own protocol's shape."""

from __future__ import annotations

import math
from typing import Any

#: The code of a broker that lacks room for a request. Another try, or replica, may have some.
BUSY = "broker_busy"


class HTTPError(Exception):
    def __init__(self, status: int, code: str, message: str, retry_after: float | None = None):
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = {} if retry_after is None else {"Retry-After": str(math.ceil(retry_after))}

    @property
    def body(self) -> dict[str, Any]:
        """The error in OpenAI's shape, which is also ours."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


def invalid(message: object) -> HTTPError:
    return HTTPError(400, "invalid_request", str(message)[:1000])


def busy(why: str) -> HTTPError:
    return HTTPError(503, BUSY, f"the broker {why}", 1)
