"""The broker's routes, and the order of its checks."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import ConfigError, ProtocolError, ReasonixError
from ..providers.provider import Provider
from ..results import Usage
from . import limits
from .door import DoorRoute
from .http.connection import Connection
from .link import Link
from .refusal import Refusal, invalid
from .relay import check_extra, relay
from .routes.native import NativeRoute
from .stores import StoreDown
from .tokens import Token

if TYPE_CHECKING:
    from .http.listener import Listener

log = logging.getLogger("reasonix.broker")

_ROUTES: dict[str, Callable[..., Any]] = {"/stream": NativeRoute, "/chat/completions": DoorRoute}
_METHODS = {"/healthz": "GET", "/models": "GET", **dict.fromkeys(_ROUTES, "POST")}


class Handler(Connection):
    server: Listener

    def setup(self) -> None:
        super().setup()
        self._facts: dict[str, object] = {}

    def serve(self) -> None:
        path = self.path.partition("?")[0].rstrip("/").removeprefix("/v1")
        if path in _METHODS:  # Only our own words go into the log.
            self._facts["route"] = path[1:]
        try:
            if path == "/healthz" and self.command in ("GET", "HEAD"):
                self.close_connection = True
                self.server.gate.check_store()
                self.send_json(200, {"status": "ok"})
            else:
                self._serve_caller(path)
        except StoreDown as error:
            log.error("%s", error)
            raise Refusal(503, "store_unavailable", "the broker's store is down") from None

    def finished(self, status: int | None) -> None:
        facts, self._facts = self._facts, {}
        facts |= {"status": status or "-", "seconds": f"{time.monotonic() - self.started:.3f}"}
        log.info("%s %s", self.client_address[0], " ".join(f"{k}={v}" for k, v in facts.items()))

    def _serve_caller(self, path: str) -> None:
        server = self.server
        token = server.gate.identify(self.headers.get("Authorization", ""))
        self._facts["token"] = token.name
        if path not in _METHODS:
            raise Refusal(404, "unknown_route", "the broker has no such route")
        if self.command != _METHODS[path]:
            raise Refusal(405, "wrong_method", f"this route takes {_METHODS[path]}")
        if path == "/models":
            listed = {"object": "model", "created": 0, "owned_by": "reasonix"}
            data = [{"id": name, **listed} for name in server.models if token.allows(name)]
            self.send_json(200, {"object": "list", "data": data})
            return
        size = self.body_size()
        with server.working(token.name, size):
            link = Link(self.connection, chunked=self.request_version == "HTTP/1.1")
            try:
                self._answer(self._read_route(path, size, link), token, link)
            finally:
                if link.streaming:
                    self.status = 200
                self.close_connection |= link.gone or self.request_version != "HTTP/1.1"

    def _read_route(self, path: str, size: int, link: Link) -> Any:
        body = self.read_body(size)
        try:
            limits.check_marks(body)
            route = _ROUTES[path](body, self.headers, link)
        except (ConfigError, ProtocolError) as error:
            raise invalid(error) from None
        check_extra(route.request, self.server.allowed_extra)
        return route

    def _provider(self, model: str, token: Token) -> Provider:
        if model not in self.server.models:
            offered = ", ".join(filter(token.allows, self.server.models)) or "none"
            said = f"the broker has no model {model!r:.100}. For this token it has: {offered}"
            raise Refusal(404, "model_not_found", said)
        self._facts["model"] = model
        if not token.allows(model):
            raise Refusal(403, "model_not_allowed", f"this broker token may not use {model}")
        return self.server.models[model]

    def _answer(self, route: Any, token: Token, link: Link) -> None:
        provider, gate = self._provider(route.model, token), self.server.gate
        lease, usage = gate.admit(token), Usage()
        try:
            with self.server.keeper.watching(link):
                route.admitted()
                outcome, usage = relay(provider, route.request, link.cancel, route)
        finally:
            # Before the last frame, so that the client's next request finds its slot free.
            gate.settle(token, lease, route.model, usage)
        ending = type(outcome).__name__ if isinstance(outcome, ReasonixError) else "whole"
        self._facts["end"] = "client-left" if link.gone else ending
        self._facts |= {"in": usage.input_tokens, "out": usage.output_tokens}
        if not link.gone and (body := route.end(outcome)) is not None:
            self.send_json(200, body)
