"""``POST /v1/messages`` and ``/count_tokens``: Anthropic's protocol, in front of any wire."""

from __future__ import annotations

from ....formats.openai_dicts import field
from ....request import Request
from ....wires.wire import Json
from ...http.error import HTTPError
from ..door.intake import Intake
from ..door.route import Door, TurnDoor
from ..route import CountRoute
from .request import read
from .writer import PING, MessagesWriter, error_body


class _Messages(Door):
    wire = "messages"

    @classmethod
    def error_body(cls, error: HTTPError) -> Json:
        return error_body(error)

    def read(self, asked: Json, intake: Intake) -> Request:
        return read(asked, self._headers, intake)


class MessagesRoute(_Messages, TurnDoor):
    heartbeat = PING

    def read(self, asked: Json, intake: Intake) -> Request:
        request = super().read(asked, intake)
        wanted = field(asked, "thinking", dict, {}).get("type") not in (None, "disabled")
        self.writer = MessagesWriter(self.model, request, thinks=wanted and bool(intake.vendor))
        return request


class CountTokensRoute(_Messages, CountRoute):
    def answer(self, count: int) -> Json:
        return {"input_tokens": count}
