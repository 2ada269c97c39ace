"""OpenAI's Responses, used without state on the server."""

from ..wire import Wire
from .events import ResponsesEvents
from .request import amend, build, hints, takes

WIRE = Wire(
    name="responses",
    path="/responses",
    build=build,
    events=ResponsesEvents,
    amend=amend,
    takes=takes,
    hints=hints,
)
