"""The lock for imports that wait until a first request.

A child that is forked while another thread is inside an import can never import that module. So
such imports are made under this lock, and a fork waits for it.
"""

from __future__ import annotations

import os
import threading

importing = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=importing.acquire,
        after_in_parent=importing.release,
        after_in_child=importing.release,
    )
