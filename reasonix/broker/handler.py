"""The broker's routes, and the order of its checks."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import re
import socket
import threading
import time
from collections.abc import Collection, Mapping
from typing import Any, cast
from urllib.parse import unquote

import attrs

from .. import observe
from ..errors import ConfigError, ProtocolError, ReasonixError
from ..providers import remote_protocol as protocol
from ..providers.provider import Provider
from ..results import Embeddings, Reply
from . import metrics
from .gate import Gate
from .generation import Generation
from .held import Backlog, HeldStreams, Key, unknown_stream
from .http.connection import Connection
from .http.cors import Origins
from .http.error import HTTPError, busy, invalid
from .http.events import EventStream
from .http.monitor import Monitor
from .limits import Limits
from .routes import models
from .routes.doors import DOORS
from .routes.native import NativeCount, NativeEmbed, NativeStream, seconds_in
from .routes.route import CountRoute, EmbedRoute, Route, StreamRoute
from .stores import StoreDown
from .tokens import Token
from .workload import Job, Workload

log = logging.getLogger("reasonix.broker")

ROUTES: dict[str, type[Route]] = {
    protocol.STREAM: NativeStream,
    protocol.STRICT_STREAM: NativeStream,
    protocol.EMBED: NativeEmbed,
    protocol.COUNT: NativeCount,
    **DOORS,
}
_METHODS = {
    **dict.fromkeys(["/healthz", "/metrics", "/models", "/models/ID", protocol.REJOIN], "GET"),
    **dict.fromkeys([*ROUTES, protocol.STOP], "POST"),
}
_STREAM_ID = re.compile(r"[\w-]{16,64}", re.ASCII).fullmatch


@attrs.frozen(kw_only=True)
class Parts:
    """What all of a broker's handlers share."""

    models: Mapping[str, Provider]
    allowed_extra: Collection[str]
    origins: Origins
    limits: Limits
    gate: Gate
    workload: Workload
    monitor: Monitor
    held: HeldStreams
    metrics: metrics.Metrics


class Handler(Connection):
    def __init__(self, parts: Parts, sock: socket.socket, address: Any, server: Any) -> None:
        self._parts = parts
        # Only our own words and the operator's go in here, and so into logs and metrics.
        self._facts: dict[str, object] = {}
        self._dialect: type[Route] = NativeStream
        super().__init__(sock, address, server, parts.limits)

    def serve(self) -> None:
        self._headers = headers = cast("Mapping[str, str]", self.headers)
        path, name = self.path.partition("?")[0].rstrip("/").removeprefix("/v1"), ""
        if path.startswith("/models/"):
            path, name = "/models/ID", unquote(path.removeprefix("/models/"))
        if path in _METHODS:
            self._facts["route"] = path[1:]
        like = "/messages" if path not in ROUTES and models.is_anthropic(headers) else path
        self._dialect = ROUTES.get(like, NativeStream)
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
        return self._dialect.error_body(error)

    def finished(self, status: int | None) -> None:
        facts, self._facts, self._dialect = self._facts, {}, NativeStream
        _record(self._parts, self.client_address[0], facts, status, self.started)

    def _health(self) -> None:
        self.close_connection = True
        if self._parts.workload.closing:
            raise busy("is shutting down")
        self._parts.gate.check_store()
        self.send_json(200, {"status": "ok"})

    def _preflight(self) -> None:
        self.close_connection = True
        allowed = self._parts.origins.preflight(self._headers)
        if allowed is None:
            said = "pages of this origin may not call the broker. --allow-origin lets them."
            raise HTTPError(403, "origin_not_allowed", said)
        self.response_headers |= allowed
        self.send_body(200, b"", "text/plain")

    def _serve_caller(self, path: str, name: str) -> None:
        parts, headers = self._parts, self._headers
        token = parts.gate.identify(self._dialect.secret(headers))
        self._facts["token"] = token.name
        if path not in _METHODS:
            raise HTTPError(404, "unknown_route", "the broker has no such route")
        if self.command != _METHODS[path]:
            raise HTTPError(405, "wrong_method", f"this route takes {_METHODS[path]}")
        if path in ROUTES:
            with contextlib.ExitStack() as cleanup, observe.continuing(headers):
                job = cleanup.enter_context(contextlib.closing(parts.workload.begin(token.name)))
                self._work(self._read_route(job), token, job, cleanup)
        elif path == "/models":
            self.send_json(200, models.listing(list(filter(token.allows, parts.models)), headers))
        elif path == "/models/ID":
            self.send_json(200, models.description(name, self._provider(name, token), headers))
        elif path == protocol.REJOIN:
            self._rejoin(token)
        elif path == protocol.STOP:
            parts.held.stop(self._stream_key(token))
            self.send_json(200, {})
        elif token.metrics:
            self.send_body(200, parts.metrics.render(parts.held.waiting()), metrics.CONTENT_TYPE)
        else:
            said = "/metrics needs the master token, or one made with --metrics"
            raise HTTPError(403, "metrics_not_allowed", said)

    def _read_route(self, job: Job) -> Route:
        body = self.read_body(job.make_room)
        try:
            with self._parts.workload.parsing(body):
                return self._dialect(body, self._headers)
        except (ConfigError, ProtocolError) as error:
            raise invalid(error) from None

    def _provider(self, model: str, token: Token) -> Provider:
        if model not in self._parts.models:
            offered = ", ".join(filter(token.allows, self._parts.models)) or "none"
            said = f"the broker has no model {model!r:.100}. For this token it has: {offered}"
            raise HTTPError(404, "model_not_found", said)
        self._facts["model"] = model
        if not token.allows(model):
            raise HTTPError(403, "model_not_allowed", f"this broker token may not use {model}")
        return self._parts.models[model]

    def _admit(self, route: Route, provider: Provider, token: Token, job: Job) -> Generation:
        parts = self._parts
        lease = parts.gate.admit(token, route, provider)
        return Generation(provider, route.model, lease, job.cancel, parts.gate, parts.metrics)

    def _work(self, route: Route, token: Token, job: Job, cleanup: contextlib.ExitStack) -> None:
        provider = self._provider(route.model, token)
        try:
            route.fit(provider, self._parts.allowed_extra)
        except (ConfigError, ProtocolError) as error:
            raise invalid(error) from None
        self.response_headers |= route.response_headers
        if isinstance(route, NativeStream) and (hold := self._hold_wanted()) > 0:
            key = self._stream_key(token)
            backlog, is_new = self._parts.held.claim(key, hold, job.cancel)
            if is_new:  # Else the client has sent its request again, and joins the first.
                try:
                    generation = self._admit(route, provider, token, job)
                    self._start_held(key, backlog, route, generation, cleanup)
                except BaseException:
                    self._parts.held.discard(key, backlog)
                    raise
            self._follow(backlog, 0)
        else:
            self._answer(route, self._admit(route, provider, token, job))

    def _answer(self, route: Route, generation: Generation) -> None:
        events = self.events(on_lost=generation.cancel.set)
        with self._parts.monitor.watching(events):
            outcome = self._generate(route, generation, events)
        self._facts |= _ending(outcome, generation, left=events.lost)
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
            events.beat_every(self._heartbeat(route.heartbeat_seconds), route.heartbeat)
        if route.early_head:
            events.write(b"")
        return generation.stream(route, events)

    def _heartbeat(self, wanted: float) -> float:
        return max(self.limits.min_heartbeat, min(self.limits.heartbeat, wanted))

    # Streams that can be rejoined.

    def _hold_wanted(self) -> float:
        if protocol.RECONNECT not in self._headers:
            return 0
        return min(seconds_in(self._headers, protocol.RECONNECT), self._parts.held.longest_hold)

    def _stream_key(self, token: Token) -> Key:
        stream_id = self._headers.get(protocol.STREAM_ID, "").strip()
        if not _STREAM_ID(stream_id):
            raise invalid(f"{protocol.STREAM_ID} must be 16 to 64 letters, digits, - and _")
        return token.digest, stream_id

    def _start_held(
        self,
        key: Key,
        backlog: Backlog,
        route: NativeStream,
        generation: Generation,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """Hand the generation, its job and its line in the log to a thread of its own."""
        parts, facts, started = self._parts, dict(self._facts), self.started
        address, its_cleanup = self.client_address[0], cleanup.pop_all()

        def run() -> None:
            with its_cleanup, contextlib.ExitStack() as last:
                last.callback(parts.held.finish, key, backlog)
                last.callback(lambda: backlog.ended or backlog.stop())
                outcome = generation.stream(route, backlog)
                ending = _ending(outcome, generation, left=backlog.stopped)
                _record(parts, address, facts | ending, 200, started)
                whole = isinstance(outcome, Reply)
                backlog.end(route.done(outcome) if whole else route.failed(outcome))

        in_context = contextvars.copy_context().run
        thread = threading.Thread(target=in_context, args=[run], name="reasonix-held", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            cleanup.push(its_cleanup)
            generation.abandon()
            raise busy("is out of threads") from None
        self._facts["route"] = protocol.REJOIN[1:]

    def _rejoin(self, token: Token) -> None:
        backlog = self._parts.held.find(self._stream_key(token))
        position = self._headers.get(protocol.POSITION, "").strip()
        if not re.fullmatch(r"[0-9]{1,15}", position):
            raise invalid(f"{protocol.POSITION} must be the number of bytes that have arrived")
        if backlog is None:
            raise unknown_stream()
        with contextlib.closing(self._parts.workload.begin(token.name)):
            self._follow(backlog, int(position))

    def _follow(self, backlog: Backlog, position: int) -> None:
        limits, sent = self.limits, False
        heartbeat = self._heartbeat(seconds_in(self._headers, protocol.HEARTBEAT))
        self.response_headers[protocol.HELD] = f"{backlog.hold_seconds:g} {limits.backlog}"
        events = self.events(on_lost=backlog.wake)
        backlog.attach(events, position)
        try:
            with self._parts.monitor.watching(events):
                events.write(b"")
                sent = backlog.follow(
                    events, NativeStream.heartbeat, heartbeat, limits.write_timeout
                )
            if sent:
                events.end(b"")
        finally:
            backlog.detach(events, sent and not events.lost, unseen=3 * heartbeat)
        self.close_connection = self.close_connection or not sent
        self._facts["end"] = "whole" if sent else "client-left"


def _ending(outcome: object, generation: Generation, left: bool) -> dict[str, object]:
    end = type(outcome).__name__ if isinstance(outcome, ReasonixError) else "whole"
    usage = generation.usage
    return {
        "end": "client-left" if left else end,
        "in": usage.input_tokens,
        "out": usage.output_tokens,
    }


def _record(
    parts: Parts, address: str, facts: dict[str, object], status: int | None, started: float
) -> None:
    end = facts.get("end", "whole" if status == 200 else "refused")
    labels = (facts.get("route", ""), facts.get("model", ""), end, status or "")
    parts.metrics.ended(*map(str, labels))
    if log.isEnabledFor(logging.INFO):
        facts |= {"status": status or "-", "seconds": f"{time.monotonic() - started:.3f}"}
        log.info("%s %s", address, " ".join(f"{name}={fact}" for name, fact in facts.items()))
