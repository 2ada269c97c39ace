"""A server as its user holds it: started again when it has failed, and once in each process."""

from __future__ import annotations

import functools
import hashlib
import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..agent.tools.protocol import AgentTool
from ..checks import check_number
from ..errors import ConfigError, ProtocolError
from ..providers.redactor import Redactor
from . import http, tools
from .rpc import Json
from .session import Elicit, Session
from .stdio import StdioChannel
from .supervisor import Supervisor

MAX_PAGES = 1000


def connect(
    command_or_url: str | Sequence[str | os.PathLike[str]],
    *,
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 60.0,
    elicit: Elicit | None = None,
) -> Server:
    """Start the server that a list of words names, or reach the one at an http(s) URL.

    A child gets ``env`` and a few harmless variables, never our keys. ``headers`` go to a URL.
    ``timeout`` is in seconds, for the start and for each request. ``elicit(question, schema)``
    answers a server that asks its user something, with a dict or ``None``; else we decline.
    """
    server = Server(command_or_url, env, headers, timeout, elicit)
    try:
        server._request(None, {}, threading.Event(), {})
    except BaseException:
        server.close()
        raise
    return server


class Server:
    """An MCP server, as `connect` returns it. Threads may share it."""

    def __init__(
        self,
        where: str | Sequence[str | os.PathLike[str]],
        env: Mapping[str, str] | None,
        headers: Mapping[str, str] | None,
        timeout: float,
        elicit: Elicit | None,
    ) -> None:
        check_number("timeout", timeout, zero=False)
        if elicit is not None and not callable(elicit):
            raise ConfigError("elicit must be a function of a question and a schema")
        env, headers = _strings(env, "env"), _strings(headers, "headers")
        if isinstance(where, str) and where.lower().startswith(("http://", "https://")):
            if env:
                raise ConfigError("env is for a command. A URL takes headers.")
            endpoint = http.endpoint_at(where, headers)
            self._name, redact = endpoint.name, endpoint.call("", None)[0].redact
            opener: Any = functools.partial(http.HttpChannel, endpoint)
        else:
            where = _words(where)
            if headers:
                raise ConfigError("headers are for a URL. A command takes env.")
            self._name = f"the MCP server {os.path.basename(where[0])}"
            redact = Redactor(value for value in env.values() if len(value) >= 8)
            opener = functools.partial(StdioChannel, self._name, where, env, _cwd(), redact)
        self._timeout = timeout
        self._new_session = functools.partial(Session, self._name, opener, redact, elicit)
        # By process. A child leaves its parent's entry alone: a dead thread may hold its lock.
        self._supervisors: dict[int, Supervisor] = {}
        self._closed = False
        whose = repr((where, sorted(env.items()), sorted(headers.items())))
        self._identity = hashlib.sha256(whose.encode("utf-8", "replace")).hexdigest()

    def tools(self, *, only: Iterable[str] | None = None, prefix: str = "") -> list[AgentTool]:
        """Return its tools, for an `Agent`: all, or ``only`` those that it has under these names.

        ``prefix`` goes before each name, which is also changed where vendors would refuse it.
        """
        listed: list[Any] = []
        page: Json = {}
        for _ in range(MAX_PAGES):
            result = self._request("tools/list", page, threading.Event(), {})
            if not isinstance(result.get("tools"), list):
                raise ProtocolError(f"{self._name} did not send a list of tools")
            listed += result["tools"]
            if result.get("nextCursor") is None:  # An empty string is a cursor.
                return tools.offered(listed, only, prefix, self._call, self._identity, self._name)
            page = {"cursor": result["nextCursor"]}
        raise ProtocolError(f"the tools of {self._name} do not end within {MAX_PAGES} pages")

    def close(self) -> None:
        """End the child or the session. Calls in progress, and later ones, are errors."""
        self._closed = True
        if supervisor := self._supervisors.get(os.getpid()):
            supervisor.close()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Server: {self._name}>"

    def __reduce__(self) -> Any:
        raise ConfigError("an MCP server cannot be pickled. Connect to it in each process.")

    def _call(self, params: Json, cancel: threading.Event, headers: Mapping[str, str]) -> Json:
        return self._request("tools/call", params, cancel, headers)

    def _request(
        self, method: str | None, params: Json, cancel: threading.Event, headers: Mapping[str, str]
    ) -> Json:
        """With no `method`, only see that the server runs."""
        try:
            return self._attempt(method, params, cancel, headers)
        except http.SessionExpired:
            return self._attempt(method, params, cancel, headers)

    def _attempt(
        self, method: str | None, params: Json, cancel: threading.Event, headers: Mapping[str, str]
    ) -> Json:
        if self._closed:
            raise ConfigError(f"{self._name} is closed")
        supervisor = self._supervisor()
        with supervisor.session(cancel) as session:
            if method is None:
                return {}
            with supervisor.timed(session, cancel) as stop:
                return session.request(method, params, stop, headers)

    def _supervisor(self) -> Supervisor:
        pid = os.getpid()
        if pid not in self._supervisors:
            made = Supervisor(self._name, self._new_session, self._timeout)
            if self._supervisors.setdefault(pid, made) is made:
                weakref.finalize(self, made.let_go, pid).atexit = False
        return self._supervisors[pid]


def _words(command: object) -> list[str]:
    words = list(command) if isinstance(command, (list, tuple)) else []
    if not words or not all(isinstance(word, (str, os.PathLike)) for word in words):
        raise ConfigError(
            "an MCP server is an http(s) URL or a list of words, such as ['uvx', 'mcp-server-git']"
        )
    return [os.fspath(word) for word in words]


def _cwd() -> str | None:
    """A later start must mean the same by a relative path, such as ``--repository .``."""
    try:
        return os.getcwd()
    except OSError:  # It was deleted.
        return None


def _strings(given: Mapping[str, str] | None, what: str) -> dict[str, str]:
    if not isinstance(given or {}, Mapping) or not all(
        isinstance(text, str) for pair in (given or {}).items() for text in pair
    ):
        raise ConfigError(f"{what} must be a dict of strings")
    return dict(given or {})
