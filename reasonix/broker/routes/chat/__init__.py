"""``POST /v1/chat/completions``: OpenAI's chat protocol, in front of any wire."""

from __future__ import annotations

from ....formats.openai_dicts import field
from ....request import Request
from ....wires.wire import Json
from ..door.intake import Intake
from ..door.route import TurnDoor
from .request import read
from .writer import ChatWriter


class ChatRoute(TurnDoor):
    wire = "chat"

    def read(self, asked: Json, intake: Intake) -> Request:
        with_usage = bool(field(asked, "stream_options", dict, {}).get("include_usage"))
        self.writer = ChatWriter(self.model, with_usage=with_usage)
        return read(asked, intake)
