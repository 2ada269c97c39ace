"""``POST /v1/responses``: OpenAI's Responses protocol, without state, in front of any wire."""

from __future__ import annotations

from ...request import Request
from ...wires.wire import Json
from ..door import TurnDoor
from ..intake import Intake
from .answer import ResponsesWriter
from .request import read_request
from .tools import Toolset


class ResponsesDoor(TurnDoor):
    wire = "responses"

    def read(self, asked: Json, intake: Intake) -> Request:
        toolset = Toolset(intake)
        self.writer = ResponsesWriter(self.model, asked, toolset)
        return read_request(asked, toolset, intake)
