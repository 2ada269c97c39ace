"""A server's process: started with none of our keys, and never left behind."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from ..errors import ConfigError

#: Seconds that a server gets to end after its input closes, and again after SIGTERM.
GRACE = 2.0

_INHERITED = ["HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER"]
if sys.platform == "win32":  # Few programs start there without these.
    _INHERITED += ["APPDATA", "LOCALAPPDATA", "PATHEXT", "SYSTEMROOT", "TEMP", "USERPROFILE"]

_running: set[Process] = set()


class Process:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: str | None) -> None:
        variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        variables.update(env)
        program = shutil.which(command[0], path=variables.get("PATH")) or command[0]
        _watch_exit_and_fork()
        try:
            # In a session of its own: Ctrl-C does not reach it, and we can end its children too.
            self._popen = subprocess.Popen(
                [program, *command[1:]],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=variables,
                cwd=cwd if cwd and os.path.isdir(cwd) else None,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", error)
            raise ConfigError(f"cannot start the MCP server {command[0]}: {why}") from None
        assert self._popen.stdin and self._popen.stdout and self._popen.stderr
        self.stdin = self._popen.stdin
        self.stdout = self._popen.stdout
        self.stderr = self._popen.stderr
        #: Asks whoever writes to `stdin` to close it. Closing it under a writer is not safe.
        self.close_input = self.stdin.close
        _running.add(self)

    @property
    def status(self) -> int | None:
        return self._popen.poll()

    def end(self) -> None:
        """Close its input; then ask it to end; then make it, and whatever it has started."""
        if self not in _running:
            return
        self.close_input()
        if not self.ended_within(GRACE):
            self._signal(kill=False)
            self.ended_within(GRACE)
        self._signal(kill=True)
        self.ended_within(GRACE)
        _running.discard(self)

    def ended_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(seconds)
        return self._popen.returncode is not None

    def _signal(self, *, kill: bool) -> None:
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self._popen.kill()
            else:
                os.killpg(self._popen.pid, signal.SIGKILL if kill else signal.SIGTERM)

    def _disown(self) -> None:
        self._popen.returncode = 0
        for pipe in (self.stdin, self.stdout, self.stderr):
            with contextlib.suppress(Exception):  # gevent's pipes may object to a waiting reader.
                pipe.close()


@functools.cache
def _watch_exit_and_fork() -> None:
    atexit.register(_end_all)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_disown_all)


def _end_all() -> None:
    for process in list(_running):
        process.close_input()
    for process in list(_running):
        process.end()


def _disown_all() -> None:
    """A child that held a server's input open would keep it from seeing its parent leave."""
    while _running:
        _running.pop()._disown()
