"""Which requests session a call goes through."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import requests


class Sessions:
    """The caller's session, or else one of our own for each process."""

    def __init__(self, given: requests.Session | None) -> None:
        self.given = given
        # A child keeps its parent's entry untouched: a dead thread may hold its locks.
        self.by_process: dict[int, requests.Session] = {}

    def close(self) -> None:
        session = self.by_process.pop(os.getpid(), None)
        if session is not None:
            session.close()
