"""What a caller sees, and ways to wait for what has no event of its own."""

import _thread
import gc
import os
import signal
import sys
import threading
import time
from pathlib import Path

import reasonix

#: Tells "at once" from "never", also on a machine under load. No test waits this long and passes.
PATIENCE = 20

VENDORS = ["openai", "anthropic", "openai-responses", "gemini"]
PNG = b"\x89PNG\r\n\x1a\n" + b"pixels"
PDF = b"%PDF-1.7 pages"


class Seen:
    """Drains a stream, or the one that a function returns, keeping its chunks and its error."""

    def __init__(self, stream):
        self.chunks, self.error = [], None
        try:
            for chunk in stream() if callable(stream) else stream:
                self.chunks.append(chunk)
        except reasonix.ReasonixError as error:
            self.error = error

    def of(self, kind):
        return [chunk for chunk in self.chunks if isinstance(chunk, kind)]

    @property
    def kinds(self):
        return [type(chunk).__name__ for chunk in self.chunks]

    @property
    def text(self):
        return "".join(chunk.text for chunk in self.of(reasonix.Text))

    @property
    def calls(self):
        return [(call.name, call.arguments) for call in self.of(reasonix.ToolCall)]

    @property
    def reply(self):
        assert self.error is None, repr(self.error)
        assert self.of(reasonix.Done) == self.chunks[-1:] != []
        return self.chunks[-1].reply

    @property
    def interrupted(self):
        assert not self.of(reasonix.Done) and not self.calls
        return isinstance(self.error, reasonix.StreamInterruptedError)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


def set_after(event):
    """Return a new event that is set once `event` is."""
    follower = threading.Event()
    threading.Thread(target=lambda: event.wait(PATIENCE) and follower.set(), daemon=True).start()
    return follower


def interrupt(wait, once):
    """Press Ctrl-C while `wait` runs, in a way that wakes no thread: only Python's loop sees it."""

    def press():
        eventually(once)
        threading.Event().wait(0.3)  # So that it is well inside the wait.
        _thread.interrupt_main()
        if ended.wait(PATIENCE):
            heard.set()

    ended, heard = threading.Event(), threading.Event()
    presser = threading.Thread(target=press, daemon=True)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    try:
        presser.start()
        wait()
    except KeyboardInterrupt:
        ended.set()
    finally:
        signal.signal(signal.SIGINT, before)
    assert ended.is_set(), "it ended without a KeyboardInterrupt"
    presser.join()
    assert heard.is_set(), "Ctrl-C was noticed only when something else ended the wait"


def is_private(path):
    """Tell whether only its owner can use a file."""
    if sys.platform == "win32":
        from .windows import system

        return system.is_private(path)
    return os.stat(path).st_mode & 0o777 == 0o600


def is_alive(pid):
    if sys.platform == "win32":
        from .windows import system

        return system.is_alive(pid)
    try:
        os.kill(int(pid), 0)
        stat = Path(f"/proc/{pid}/stat")  # An orphan that nobody reaps has still ended.
        return not stat.exists() or ") Z" not in stat.read_text()
    except OSError:
        return False


def collect_garbage():
    """Collect all cycles. One ``gc.collect()`` does nothing while another thread is collecting."""

    def collected():
        cycle = []
        cycle.append(cycle)
        del cycle
        return gc.collect() > 0

    eventually(collected)


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("reasonix-")]
