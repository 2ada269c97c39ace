import io
import sys
from typing import NamedTuple

import pytest

from reasonix.cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str


class Stream(io.TextIOWrapper):
    def __init__(self, data=b"", *, terminal):
        super().__init__(io.BytesIO(data), encoding="utf-8", newline="")
        self.terminal = terminal

    def isatty(self):
        return self.terminal

    def text(self):
        self.flush()
        return self.buffer.getvalue().decode()


@pytest.fixture
def cli(monkeypatch):
    """Runs the command in this process, on pipes or on what it takes for a terminal."""

    def run(*args, stdin=b"", terminal=False):
        out, err = Stream(terminal=terminal), Stream(terminal=terminal)
        with monkeypatch.context() as patch:
            for name, stream in (
                ("stdin", Stream(stdin, terminal=terminal)),
                ("stdout", out),
                ("stderr", err),
            ):
                patch.setattr(sys, name, stream)
            status = main([str(arg) for arg in args])
        return Ran(status, out.text(), err.text())

    return run


@pytest.fixture
def model(server):
    return ["-m", "openai/m", "--base-url", server.url]
