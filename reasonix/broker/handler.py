"""Serving one request: which route it is for, and the order of the broker's checks."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Collection, Mapping
from typing import Any, cast
from urllib.parse import unquote

import attrs

from .. import observe
from ..codec import dumps
from ..doors import DOORS, models
from ..doors.intake import NotAllowedError, taken_by
from ..doors.messages import MessagesDoor
from ..doors.route import CountRoute, EmbedRoute, HTTPError, Route, StreamRoute, invalid
from ..errors import ConfigError, DeadlineError, ProtocolError, ReasonixError
from ..providers.provider import Provider
from ..providers.remote import protocol
from ..request import Request
from ..results import Embeddings, Reply
from . import admin, metrics
from .connection import ClientConnection, EventStream
from .cors import Origins
from .gate import Gate, check_valid, end_user
from .generation import ActiveRequest, Generation, Workload
from .held import (
    HeldStreams,
    StreamBacklog,
    follow_held,
    hold_asked,
    key_of,
    position_in,
    start_held,
    unknown_stream,
)
from .limits import Limits, busy
from .listener import ClientMonitor
from .metrics import Metrics
from .native import NativeCount, NativeEmbed, NativeStream, check_revision, facts_of
from .records import REQUEST_ID, LogEntry, log
from .stores import StoreDown
from .tokens import Token


@attrs.define(kw_only=True)
class BrokerParts:
    """What all of a broker's handlers share."""

    #: A reload puts another mapping here. A request keeps the one that it began with.
    models: Mapping[str, Provider]
    allowed_extra: Collection[str]
    origins: Origins
    limits: Limits
    gate: Gate
    workload: Workload
    monitor: ClientMonitor
    held: HeldStreams
    metrics: Metrics


#: The routes that reach a model, by their paths below ``/v1``.
ROUTES: dict[str, type[Route]] = {
    protocol.STREAM: NativeStream,
    protocol.EMBED: NativeEmbed,
    protocol.COUNT: NativeCount,
    **DOORS,
}
_METHODS = {
    **dict.fromkeys(["/healthz", "/metrics", "/models", "/models/ID", protocol.REJOIN], "GET"),
    **dict.fromkeys([*ROUTES, protocol.STOP], "POST"),
}


class RequestHandler(ClientConnection):
    def __init__(self, parts: BrokerParts, sock: socket.socket, address: Any, server: Any) -> None:
        self._parts = parts
        super().__init__(sock, address, server, parts.limits)

    def began(self) -> None:
        parts = self._parts
        self._entry = LogEntry(self.client_address[0], parts.metrics, parts.gate.failures)
        self.response_headers[REQUEST_ID] = self._entry.request_id
        self._models = parts.models
        self._route_class: type[Route] = NativeStream

    def serve(self) -> None:
        path, _, query = self.path.partition("?")
        try:
            if path == "/admin" or path.startswith("/admin/"):
                self._serve_admin(path, query)
            else:
                self._serve_api(path.rstrip("/").removeprefix("/v1"))
        except StoreDown as error:
            log.error("%s", error)
            raise HTTPError(503, "store_unavailable", "the broker's store is down") from None

    def error_body(self, error: HTTPError) -> dict[str, Any]:
        return self._route_class.error_body(error)

    def refused(self, error: HTTPError) -> None:
        self._entry.note_refusal(error)

    def finished(self, status: int | None) -> None:
        self._entry.write(status)

    def _identify(self) -> Token:
        token = self._parts.gate.identify(_secret_in(self.request_headers))
        self._entry.facts["token"] = token.name
        check_valid(token)
        return token

    def _serve_admin(self, path: str, query: str) -> None:
        self._entry.facts["route"] = "admin"
        self.response_headers |= admin.HEADERS
        if admin.is_page(self.command, path):
            self.close_connection = True
            admin.send_page(self, path)
            return
        if not self._identify().admin:
            said = "this needs a token from `reasonix broker token add NAME --admin`"
            raise HTTPError(403, "admin_required", said)
        self._entry.is_kept = False  # The operator sees these answers, and they are no traffic.
        admin.serve(self, path, query, self._parts.gate, self._models, self._entry)

    def _serve_api(self, path: str) -> None:
        headers, name = self.request_headers, ""
        if path.startswith("/models/"):
            path, name = "/models/ID", unquote(path.removeprefix("/models/"))
        if path in _METHODS:
            self._entry.facts["route"] = path[1:]
        if path in ROUTES:
            self._route_class = ROUTES[path]
        elif models.is_anthropic(headers):  # For the shape of its errors.
            self._route_class = MessagesDoor
        self.response_headers |= self._parts.origins.headers(headers)
        if path == "/healthz" and self.command in ("GET", "HEAD"):
            self._health()
        elif self.command == "OPTIONS" and "Origin" in headers:
            self._preflight()
        else:
            self._serve_caller(path, name)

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
        token = self._identify()
        if token.admin and path != "/metrics":
            raise HTTPError(403, "model_not_allowed", "an admin token can call no model")
        if path not in _METHODS:
            if path.startswith("/stream/"):  # It may be a route of another revision.
                check_revision(headers)
            raise HTTPError(404, "unknown_route", "the broker has no such route")
        if self.command != _METHODS[path]:
            raise HTTPError(405, "wrong_method", f"this route takes {_METHODS[path]}")
        if path in ROUTES:
            with contextlib.ExitStack() as cleanup, observe.continuing(headers):
                active = cleanup.enter_context(contextlib.closing(parts.workload.begin(token.name)))
                self._work(self._read_route(token, active), token, active, cleanup)
        elif path == "/models":
            names = list(filter(token.allows, self._models))
            self.send_json(200, models.listing(names, headers, self.path.partition("?")[2]))
        elif path == "/models/ID":
            self.send_json(
                200, models.entry(name, headers) | _own_fields(self._provider(name, token))
            )
        elif path == protocol.REJOIN:
            self._rejoin(token)
        elif path == protocol.STOP:
            parts.held.stop(key_of(token, headers))
            self.send_json(200, {})
        elif token.metrics:
            self.send_body(200, parts.metrics.render(parts.held.waiting()), metrics.CONTENT_TYPE)
        else:
            said = "/metrics needs the master token, or one made with --metrics"
            raise HTTPError(403, "metrics_not_allowed", said)

    def _read_route(self, token: Token, active: ActiveRequest) -> Route:
        body = self.read_body(active.make_room)
        try:
            with self._parts.workload.parsing(active, body):
                route = self._route_class(body, self.request_headers)
                del body
                route.fit(self._provider(route.model, token), self._parts.allowed_extra)
        except NotAllowedError as error:
            raise invalid(
                f"the broker does not pass on {error.what}. Its operator can allow that with "
                f"--allow-extra {error.name:.60}."
            ) from None
        except (ConfigError, ProtocolError) as error:
            raise invalid(error) from None
        self.response_headers |= route.response_headers
        return route

    def _provider(self, model: str, token: Token) -> Provider:
        if model not in self._models:
            offered = ", ".join(filter(token.allows, self._models)) or "none"
            said = f"the broker has no model {model!r:.100}. For this token it has: {offered}"
            raise HTTPError(404, "model_not_found", said)
        self._entry.facts["model"] = model
        if not token.allows(model):
            raise HTTPError(403, "model_not_allowed", f"this broker token may not use {model}")
        return self._models[model]

    def _admit(self, route: Route, token: Token, active: ActiveRequest) -> Generation:
        parts, provider = self._parts, self._models[route.model]
        user = end_user(token, route, self.request_headers.get("Reasonix-User", ""), self.limits)
        self._entry.user = user or None
        lease = parts.gate.admit(self._entry.request_id, token, route, provider, user)
        return Generation(provider, route.model, lease, active, parts.gate, parts.metrics)

    def _work(
        self, route: Route, token: Token, active: ActiveRequest, cleanup: contextlib.ExitStack
    ) -> None:
        hold = min(hold_asked(self.request_headers), self._parts.held.longest_hold)
        if not (hold > 0 and isinstance(route, NativeStream)):
            self._answer(route, self._admit(route, token, active))
            return
        held, key = self._parts.held, key_of(token, self.request_headers)
        backlog, is_new = held.claim(key, hold, active.cancel)
        if is_new:  # Else the client has sent its request again, and joins the first.
            cleanup.callback(held.finish, key, backlog)
            try:
                generation = self._admit(route, token, active)
                start_held(generation, route, backlog, self._entry, cleanup)
            except BaseException:
                held.discard(key, backlog)
                raise
        self._entry = self._entry.fork(protocol.REJOIN[1:])
        self._follow(backlog, 0)

    def _rejoin(self, token: Token) -> None:
        position = position_in(self.request_headers)
        backlog = self._parts.held.find(key_of(token, self.request_headers))
        if backlog is None:
            raise unknown_stream()
        self._follow(backlog, position)

    def _follow(self, backlog: StreamBacklog, position: int) -> None:
        with contextlib.closing(self._parts.workload.begin("")):
            sent = follow_held(self, self._parts.monitor, backlog, position)
        self._entry.facts["end"] = "whole" if sent else "client-left"

    def _answer(self, route: Route, generation: Generation) -> None:
        events = self.events(on_lost=generation.cancel.set)
        with self._parts.monitor.watching(events):
            outcome = self._generate(route, generation, events)
        if events.timed_out and isinstance(outcome, ReasonixError):
            outcome = DeadlineError("the model was silent for longer than your client's timeout")
        self._entry.note_end(outcome, generation.usage, generation.member, left=events.lost)
        if events.lost:
            return
        if (cost := self._entry.facts["cost"]) is not None:  # A stream's head is made already.
            self.response_headers["Reasonix-Cost"] = f"{cost:f}"
        if isinstance(route, StreamRoute) and route.streams and isinstance(outcome, Reply):
            events.end(route.done(outcome))
            if route.undelivered:
                self._entry.note_refusal(route.undelivered)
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
            return generation.embed(route)
        if isinstance(route, CountRoute):
            return generation.count(route)
        assert isinstance(route, StreamRoute)
        if route.streams:
            seconds = self.limits.heartbeat_for(route.heartbeat_seconds)
            events.keep_alive(route.heartbeat, seconds, route.open_timeout, route.read_timeout)
        if route.early_head:
            events.write(b"")
        return generation.stream(route, events)


def _secret_in(headers: Mapping[str, str]) -> str:
    """Return the token that the client sent, or an empty string."""
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer" and bearer.strip():
        return bearer.strip()
    return headers.get("X-Api-Key", "")


def _own_fields(provider: Provider) -> dict[str, Any]:
    """Return what our own client reads from a model's description."""
    takes = taken_by(provider, Request("."))
    return {
        "reasonix": dumps(facts_of(provider)),
        "takes": None if takes is None else sorted(takes),
    }
