"""The broker's routes, and the order of its checks."""

from __future__ import annotations

import contextlib
import socket
from typing import Any, cast
from urllib.parse import unquote

from .. import observe
from ..errors import ConfigError, ProtocolError, ReasonixError
from ..providers.provider import Provider
from ..providers.remote import protocol
from ..results import Embeddings, Reply
from . import metrics, rejoin
from .backlog import Backlog, unknown_stream
from .generation import Generation
from .http.connection import Connection
from .http.error import HTTPError, busy, invalid
from .http.events import EventStream
from .log import Entry, log
from .parts import Parts
from .routes import models
from .routes.chat import ChatRoute
from .routes.embeddings import EmbeddingsRoute
from .routes.messages import CountTokensRoute, MessagesRoute
from .routes.native import NativeCount, NativeEmbed, NativeStream
from .routes.responses import ResponsesRoute
from .routes.route import CountRoute, EmbedRoute, Route, StreamRoute
from .stores import StoreDown
from .tokens import Token
from .workload import Job

#: The routes that reach a model, by their paths below ``/v1``.
ROUTES: dict[str, type[Route]] = {
    protocol.STREAM: NativeStream,
    protocol.STRICT_STREAM: NativeStream,
    protocol.EMBED: NativeEmbed,
    protocol.COUNT: NativeCount,
    "/chat/completions": ChatRoute,
    "/messages": MessagesRoute,
    "/messages/count_tokens": CountTokensRoute,
    "/responses": ResponsesRoute,
    "/embeddings": EmbeddingsRoute,
}
_METHODS = {
    **dict.fromkeys(["/healthz", "/metrics", "/models", "/models/ID", protocol.REJOIN], "GET"),
    **dict.fromkeys([*ROUTES, protocol.STOP], "POST"),
}


class Handler(Connection):
    def __init__(self, parts: Parts, sock: socket.socket, address: Any, server: Any) -> None:
        self._parts = parts
        super().__init__(sock, address, server, parts.limits)

    def began(self) -> None:
        self._entry = Entry(self.client_address[0], self._parts.metrics)
        self._route_class: type[Route] = NativeStream

    def serve(self) -> None:
        headers = self.request_headers
        path, name = self.path.partition("?")[0].rstrip("/").removeprefix("/v1"), ""
        if path.startswith("/models/"):
            path, name = "/models/ID", unquote(path.removeprefix("/models/"))
        if path in _METHODS:
            self._entry.facts["route"] = path[1:]
        if path in ROUTES:
            self._route_class = ROUTES[path]
        elif models.is_anthropic(headers):  # For the shape of its errors.
            self._route_class = MessagesRoute
        self.response_headers |= self._parts.origins.headers(headers)
        try:
            if path == "/healthz" and self.command in ("GET", "HEAD"):
                self._health()
            elif self.command == "OPTIONS" and "Origin" in headers:
                self._preflight()
            else:
                self._serve_caller(path, name)
        except StoreDown as error:
            log.error("%s", error)
            raise HTTPError(503, "store_unavailable", "the broker's store is down") from None

    def error_body(self, error: HTTPError) -> dict[str, Any]:
        return self._route_class.error_body(error)

    def finished(self, status: int | None) -> None:
        self._entry.write(status)

    def _health(self) -> None:
        self.close_connection = True
        if self._parts.workload.closing:
            raise busy("is shutting down")
        self._parts.gate.check_store()
        self.send_json(200, {"status": "ok"})

    def _preflight(self) -> None:
        self.close_connection = True
        allowed = self._parts.origins.preflight(self.request_headers)
        if allowed is None:
            said = "pages of this origin may not call the broker. --allow-origin lets them."
            raise HTTPError(403, "origin_not_allowed", said)
        self.response_headers |= allowed
        self.send_body(200, b"", "text/plain")

    def _serve_caller(self, path: str, name: str) -> None:
        parts, headers = self._parts, self.request_headers
        token = parts.gate.identify(self._route_class.secret(headers))
        self._entry.facts["token"] = token.name
        if path not in _METHODS:
            raise HTTPError(404, "unknown_route", "the broker has no such route")
        if self.command != _METHODS[path]:
            raise HTTPError(405, "wrong_method", f"this route takes {_METHODS[path]}")
        if path in ROUTES:
            with contextlib.ExitStack() as cleanup, observe.continuing(headers):
                job = cleanup.enter_context(contextlib.closing(parts.workload.begin(token.name)))
                self._work(self._read_route(token, job), token, job, cleanup)
        elif path == "/models":
            self.send_json(200, models.listing(list(filter(token.allows, parts.models)), headers))
        elif path == "/models/ID":
            self.send_json(200, models.description(name, self._provider(name, token), headers))
        elif path == protocol.REJOIN:
            self._rejoin(token)
        elif path == protocol.STOP:
            parts.held.stop(rejoin.key_of(token, headers))
            self.send_json(200, {})
        elif token.metrics:
            self.send_body(200, parts.metrics.render(parts.held.waiting()), metrics.CONTENT_TYPE)
        else:
            said = "/metrics needs the master token, or one made with --metrics"
            raise HTTPError(403, "metrics_not_allowed", said)

    def _read_route(self, token: Token, job: Job) -> Route:
        body = self.read_body(job.make_room)
        try:
            with self._parts.workload.parsing(job, body):
                route = self._route_class(body, self.request_headers)
                del body
                route.fit(self._provider(route.model, token), self._parts.allowed_extra)
        except (ConfigError, ProtocolError) as error:
            raise invalid(error) from None
        self.response_headers |= route.response_headers
        return route

    def _provider(self, model: str, token: Token) -> Provider:
        if model not in self._parts.models:
            offered = ", ".join(filter(token.allows, self._parts.models)) or "none"
            said = f"the broker has no model {model!r:.100}. For this token it has: {offered}"
            raise HTTPError(404, "model_not_found", said)
        self._entry.facts["model"] = model
        if not token.allows(model):
            raise HTTPError(403, "model_not_allowed", f"this broker token may not use {model}")
        return self._parts.models[model]

    def _admit(self, route: Route, token: Token, job: Job) -> Generation:
        parts, provider = self._parts, self._parts.models[route.model]
        lease = parts.gate.admit(token, route, provider)
        return Generation(provider, route.model, lease, job, parts.gate, parts.metrics)

    def _work(self, route: Route, token: Token, job: Job, cleanup: contextlib.ExitStack) -> None:
        hold = min(rejoin.hold_asked(self.request_headers), self._parts.held.longest_hold)
        if not (hold > 0 and isinstance(route, NativeStream)):
            self._answer(route, self._admit(route, token, job))
            return
        held, key = self._parts.held, rejoin.key_of(token, self.request_headers)
        backlog, is_new = held.claim(key, hold, job.cancel)
        if is_new:  # Else the client has sent its request again, and joins the first.
            cleanup.callback(held.finish, key, backlog)
            try:
                generation = self._admit(route, token, job)
                rejoin.start(generation, route, backlog, self._entry, cleanup)
            except BaseException:
                held.discard(key, backlog)
                raise
        self._entry = self._entry.fork(protocol.REJOIN[1:])
        self._follow(backlog, 0)

    def _rejoin(self, token: Token) -> None:
        position = rejoin.position_in(self.request_headers)
        backlog = self._parts.held.find(rejoin.key_of(token, self.request_headers))
        if backlog is None:
            raise unknown_stream()
        self._follow(backlog, position)

    def _follow(self, backlog: Backlog, position: int) -> None:
        with contextlib.closing(self._parts.workload.begin("")):
            sent = rejoin.follow(self, self._parts, backlog, position)
        self._entry.facts["end"] = "whole" if sent else "client-left"

    def _answer(self, route: Route, generation: Generation) -> None:
        events = self.events(on_lost=generation.cancel.set)
        with self._parts.monitor.watching(events):
            outcome = self._generate(route, generation, events)
        self._entry.note_end(outcome, generation.usage, left=events.lost)
        if events.lost:
            return
        if isinstance(route, StreamRoute) and route.streams and isinstance(outcome, Reply):
            events.end(route.done(outcome))
        elif not isinstance(outcome, ReasonixError):
            self.send_json(200, cast(Any, route).answer(outcome))
        elif isinstance(route, StreamRoute) and events.begun:
            events.end(route.failed(outcome))
        else:
            self.send_json(200, route.failure(outcome))

    def _generate(
        self, route: Route, generation: Generation, events: EventStream
    ) -> Reply | Embeddings | int | ReasonixError:
        if isinstance(route, EmbedRoute):
            return generation.embed(route, events)
        if isinstance(route, CountRoute):
            return generation.count(route, events)
        assert isinstance(route, StreamRoute)
        if route.streams:
            events.beat_every(self.limits.heartbeat_for(route.heartbeat_seconds), route.heartbeat)
        if route.early_head:
            events.write(b"")
        return generation.stream(route, events)
