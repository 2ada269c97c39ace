"""``POST /v1/messages`` and ``/count_tokens``: Anthropic's protocol, in front of any wire."""

from __future__ import annotations

from ...errors import ConfigError
from ...openai_dicts import field
from ...request import Request
from ...wires.wire import Json
from ..door import Door, TurnDoor, event
from ..intake import Intake
from ..route import CountRoute, HTTPError
from .answer import MessagesWriter, error_body
from .request import read_request


class _MessagesBase(Door):
    wire = "messages"

    @classmethod
    def error_body(cls, error: HTTPError) -> Json:
        return error_body(error)

    def read(self, asked: Json, intake: Intake) -> Request:
        return read_request(asked, self._headers, intake)


class MessagesDoor(_MessagesBase, TurnDoor):
    heartbeat = event("ping")

    def read(self, asked: Json, intake: Intake) -> Request:
        request = super().read(asked, intake)
        thinks = field(asked, "thinking", dict, {}).get("type") not in (None, "disabled")
        only_caches = asked.get("max_tokens") == 0
        if only_caches and self.streams:
            raise ConfigError("max_tokens of 0 writes nothing, so it cannot be streamed")
        if request.stop:
            intake.hint("name_stop", True, translated=True)
        self.writer = MessagesWriter(
            self.model, request, thinks=thinks and bool(intake.vendor), only_caches=only_caches
        )
        return request


class CountTokensDoor(_MessagesBase, CountRoute):
    def answer(self, count: int) -> Json:
        return {"input_tokens": count}
