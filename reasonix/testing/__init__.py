"""Scripted models for tests: a real server on loopback, or a provider in memory.

A reply is a string, a step or a list of those, or a function from the request to one. Request
*n* gets reply *n*, and the last reply repeats. A reply ends whole unless a step breaks it.
"""

from .batches import ScriptedBatchService
from .provider import ScriptedProvider
from .server import ReceivedRequest, ScriptedServer
from .steps import (
    call,
    cite,
    cut,
    fail,
    finish,
    hang,
    image,
    pause,
    raw,
    refuse,
    reset,
    say,
    think,
    token,
)

__all__ = [
    "ReceivedRequest", "ScriptedBatchService", "ScriptedProvider", "ScriptedServer", "call", "cite",
    "cut", "fail", "finish", "hang", "image", "pause", "raw", "refuse", "reset", "say", "think",
    "token",
]  # fmt: skip
