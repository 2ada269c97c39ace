"""``POST /v1/responses``: OpenAI's Responses protocol, without state, in front of any wire."""

from __future__ import annotations

from ....request import Request
from ....wires.wire import Json
from ..door.intake import Intake
from ..door.route import TurnDoor
from .request import read
from .tools import Toolset
from .writer import ResponsesWriter


class ResponsesRoute(TurnDoor):
    wire = "responses"

    def read(self, asked: Json, intake: Intake) -> Request:
        toolset = Toolset(intake)
        self.writer = ResponsesWriter(self.model, asked, toolset)
        return read(asked, toolset, intake)
