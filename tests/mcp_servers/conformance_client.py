"""The client that the official conformance suite runs: an agent that calls each tool once."""

import json
import os
import sys

import reasonix
import reasonix.mcp
from reasonix.testing import ScriptedProvider, call

SAMPLES = {"number": 2, "integer": 2, "boolean": True, "string": "a"}


def calls(tools):
    given = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")).get("toolCalls")
    if given:
        return [call(each["name"], each["arguments"]) for each in given]
    made = []
    for tool in tools:
        fields = tool.spec.parameters.get("properties", {})
        values = {name: SAMPLES.get(str(field.get("type"))) for name, field in fields.items()}
        if "schema" in fields:  # It wants to see another tool's schema as we have it.
            values["schema"] = tools[0].spec.parameters
        made.append(call(tool.spec.name, values))
    return made


with reasonix.mcp.connect(sys.argv[-1], timeout=20, elicit=lambda question, form: {}) as server:
    tools = server.tools()
    result = reasonix.Agent(ScriptedProvider(calls(tools), "done"), tools=tools).run("Go.")
    print([message.text for message in result.messages])
