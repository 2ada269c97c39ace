"""Answering the calls of one turn: one after another, or several at once.

Either way, results are yielded in the calls' order, and every call that finished is yielded before
an error is raised. So the history that the error carries never has a call made again.

With threads, only the caller's thread approves, starts a call or touches the history. A worker
makes one call and reports through `_inbox`. No worker outlives the generator.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future

import attrs

from ...chunks import ToolResult
from ...errors import ApprovalPending, CancelledError, ConfigError
from ...messages import ToolCall
from .context import Approve, Scope
from .toolbox import Answer, Approved, Call, Toolbox

# Seconds. On Windows, Ctrl-C does not interrupt a wait for a lock.
_LONGEST_WAIT = 0.1


def answer_calls(
    toolbox: Toolbox, calls: Sequence[Call], scope: Scope, parallel: int
) -> Generator[ToolResult, None, None]:
    if parallel == 1 or len(calls) == 1:
        return _in_turn(toolbox, calls, scope)
    return _Threads(scope, parallel).results(toolbox, calls)


def _in_turn(
    toolbox: Toolbox, calls: Sequence[Call], scope: Scope
) -> Generator[ToolResult, None, None]:
    for call in calls:
        _check(scope)
        admitted = toolbox.admit(call, scope)
        if isinstance(admitted, ToolResult):
            yield admitted
            continue
        _check(scope)  # A person may have taken a while.
        answer = admitted.run()
        if answer.result is not None:
            yield answer.result
        if answer.ending is not None:
            raise answer.ending


def _check(scope: Scope) -> None:
    if scope.cancel.is_set():
        raise CancelledError("the run was cancelled")


class _Threads:
    def __init__(self, scope: Scope, parallel: int) -> None:
        self._scope = scope
        self._parallel = parallel
        self._pid = os.getpid()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._waiting: dict[int, Approved] = {}
        self._running: dict[int, threading.Thread] = {}
        self._answers: dict[int, Answer] = {}
        self._ending: BaseException | None = None

    def results(self, toolbox: Toolbox, calls: Sequence[Call]) -> Generator[ToolResult, None, None]:
        pause = self._admit(toolbox, calls)
        try:
            for place in range(len(self._waiting) + len(self._answers)):
                self._start_more()
                while place not in self._answers and self._running:
                    self._serve()
                    self._start_more()
                answer = self._answers.get(place)
                if answer is not None and answer.result is not None:
                    yield answer.result
                    if os.getpid() != self._pid:
                        raise ConfigError("this run's tools belong to the parent process")
        finally:
            self._wind_up()
        if self._ending is not None:
            raise self._ending
        _check(self._scope)
        if pause is not None:
            raise pause

    def _admit(self, toolbox: Toolbox, calls: Sequence[Call]) -> ApprovalPending | None:
        scope = self._scope
        if scope.approve is not None:  # An agent that is a tool asks it too, from its worker.
            scope = attrs.evolve(scope, approve=functools.partial(self._ask, scope.approve))
        for place, call in enumerate(calls):
            _check(scope)
            try:
                admitted = toolbox.admit(call, scope)
            except ApprovalPending as pause:
                return pause
            if isinstance(admitted, ToolResult):
                self._answers[place] = Answer(admitted)
            else:
                self._waiting[place] = admitted
        return None

    def _start_more(self) -> None:
        while not self._inbox.empty():  # One of these may say that the run is over.
            self._serve()
        while self._waiting and len(self._running) < self._parallel:
            if self._ending is not None or self._scope.cancel.is_set():
                return
            place = next(iter(self._waiting))
            approved = self._waiting.pop(place)
            thread = threading.Thread(
                target=contextvars.copy_context().run,
                args=(self._work, place, approved),
                name="reasonix-tool",
                daemon=True,
            )
            self._running[place] = thread
            try:
                thread.start()
            except RuntimeError:  # The process is out of threads.
                del self._running[place]
                self._finish(place, approved.run())

    def _work(self, place: int, approved: Approved) -> None:
        try:
            answer = approved.run()
        except BaseException as error:  # noqa: BLE001  (It is raised on the caller's thread.)
            answer = Answer(None, error)
        self._inbox.put(functools.partial(self._finish, place, answer))

    def _finish(self, place: int, answer: Answer) -> None:
        self._answers[place] = answer
        self._ending = self._ending or answer.ending
        if thread := self._running.pop(place, None):
            thread.join()

    def _serve(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._inbox.get(timeout=_LONGEST_WAIT)()

    def _ask(self, approve: Approve, call: ToolCall) -> object:
        """Return `approve(call)`, as the caller's thread answers it."""
        if threading.current_thread() not in list(self._running.values()):
            return approve(call)
        verdict: Future[object] = Future()

        def ask() -> None:
            try:
                _check(self._scope)
                verdict.set_result(approve(call))
            except BaseException as error:  # noqa: BLE001  (The worker raises it.)
                verdict.set_exception(error)

        self._inbox.put(ask)
        return verdict.result()

    def _wind_up(self) -> None:
        """If the generator is closed or interrupted, tell the calls that still run, and wait."""
        if not self._running or os.getpid() != self._pid:
            return
        self._scope.cancel.set()
        if threading.current_thread() in self._running.values():  # Collection can run anywhere.
            return
        # An interrupt may have come between a worker's report and its being noted.
        while any(thread.is_alive() for thread in self._running.values()):
            self._serve()
