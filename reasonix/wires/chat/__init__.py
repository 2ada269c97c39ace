"""OpenAI's chat completions, as most servers speak it."""

from ..wire import Wire
from .events import ChatEvents
from .request import amend, build, hints, takes

WIRE = Wire(
    name="chat",
    path="/chat/completions",
    build=build,
    events=ChatEvents,
    amend=amend,
    takes=takes,
    hints=hints,
)
