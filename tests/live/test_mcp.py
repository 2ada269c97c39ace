"""A real model calls a tool of a server on the official SDK."""

import sys

import pytest

import reasonix
import reasonix.mcp

from ..observe import Seen
from .conftest import connect

SERVER = '''
from typing import Literal
from mcp.server.mcpserver import MCPServer

server = MCPServer("weather")

@server.tool()
def weather(city: Literal["Paris", "Oslo"]) -> str:
    """Get the weather in a city."""
    return f"It is sunny in {city}."

server.run()
'''


def test_the_model_calls_a_real_mcp_tool():
    pytest.importorskip("mcp.server.mcpserver")
    with reasonix.mcp.connect([sys.executable, "-c", SERVER]) as server:
        settings = {"temperature": 0, "max_tokens": 60, "max_steps": 1}
        agent = reasonix.Agent(connect(), tools=server.tools(), **settings)
        (result,) = Seen(agent.stream("What is the weather in Paris?")).of(reasonix.ToolResult)
    assert result.message.text == f"It is sunny in {result.call.arguments['city']}."
