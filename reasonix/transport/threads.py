"""Starting a thread that a caller will wait for."""

from __future__ import annotations

import contextvars
import sys
import threading
from collections.abc import Callable

from ..errors import ConnectError


def start_daemon(
    work: Callable[[], None], name: str, purpose: str, *, shared: bool = False
) -> threading.Thread:
    """Run `work` in the caller's context, or raise a `ConnectError` that names `purpose`.

    A `shared` thread serves other calls too, so it gets none of this one's context variables.
    """
    context = contextvars.Context() if shared else contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=[work], name=name, daemon=True)
    try:
        if sys.is_finalizing():  # Before Python 3.12, start() would wait for ever.
            raise RuntimeError("the interpreter is shutting down")
        thread.start()
    except RuntimeError as error:
        raise ConnectError(f"cannot {purpose}: {error}") from error
    return thread
