"""The flags that commands share, and the providers, agents and tools that are made from them."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .. import jsontext, textfile
from ..config import file
from ..config.connect import connect, load_config
from ..config.file import VARIABLE
from ..config.presets import PRESETS, Preset
from ..errors import ConfigError, ReasonixError
from ..messages import ToolCall
from ..providers.endpoint import EnvKey
from ..providers.provider import Provider
from ..request import EFFORTS
from ..transport.policy import Retry, Timeouts
from .terminal import note

if TYPE_CHECKING:
    from ..agent import Agent

#: The flags that say where one vendor is, and with which key.
VENDOR_FLAGS = ("base_url", "key_env", "bearer_env", "region", "project", "reconnect")
#: How an error about text that is not Unicode shows the flag for it.
ENCODING = "--encoding cp1252"


def add_encoding_flag(parser: argparse.ArgumentParser, what: str) -> None:
    """Add --encoding, for the text that `what` describes."""
    parser.add_argument("--encoding", metavar="NAME", help=f"of {what}, such as cp1252 or gbk")


def add_server_moved_flag(parser: argparse.ArgumentParser) -> None:
    moved = "the journal's server is the same one, at a new address"
    parser.add_argument("--server-moved", action="store_true", help=moved)


def add_server_flags(
    parser: argparse.ArgumentParser, *, streams: bool = True, traces: bool = True
) -> None:
    """Add the flags that say where the server is, and how to reach it.

    Without `streams` there is no --reconnect. Without `traces` there is no --trace, and neither
    the environment nor the config file starts a trace.
    """
    parser.add_argument("--base-url", metavar="URL", help="another server than the vendor's own")
    parser.add_argument("--key-env", metavar="NAME", help="the variable that holds the key")
    parser.add_argument("--bearer-env", metavar="NAME", help="or the one that holds a bearer token")
    parser.add_argument(
        "--region", help="for bedrock and vertex; at azure, global for the global prices"
    )
    parser.add_argument("--project", help="for vertex")
    if streams:
        rejoin = "rejoin a broker's stream for this long"
        parser.add_argument("--reconnect", metavar="SECONDS", type=float, help=rejoin)
    else:
        parser.set_defaults(reconnect=None)
    if traces:
        parser.add_argument("--trace", metavar="FILE", help="append each request and answer to it")
    else:
        parser.set_defaults(trace=False)


def add_model_flags(parser: argparse.ArgumentParser, *, several: bool = False) -> None:
    """Add the flags that `agent_from` reads. With `several`, -m may be repeated, into `models`."""
    model = "vendor/model, or an alias from the config file"
    if several:
        repeated: dict[str, Any] = {"action": "append", "dest": "models", "metavar": "MODEL"}
        parser.add_argument("-m", "--model", **repeated, help=f"{model}; repeatable")
    else:
        parser.add_argument("-m", "--model", help=model)
    add_server_flags(parser)
    parser.add_argument("--system", metavar="TEXT", help="system text")
    parser.add_argument("--max-tokens", metavar="N", type=int, help="the longest answer")
    parser.add_argument("--temperature", metavar="T", type=float, help="randomness")
    parser.add_argument("--effort", metavar="LEVEL", help=f"reasoning: {', '.join(EFFORTS)}")


def add_schema_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--schema",
        help='fields, such as "mood: happy|sad, stars: int"; or a JSON Schema or its file',
    )


def add_tool_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mcp",
        metavar="NAME",
        action="append",
        default=[],
        help="a server from the config file; repeatable",
    )
    parser.add_argument("--yes", action="store_true", help="run its tools without asking")


def provider_from(
    args: argparse.Namespace,
    ref: str | None,
    *,
    announce: bool = False,
    timeouts: Timeouts = Timeouts(),  # noqa: B008
    needs_key: bool = True,
) -> Provider:
    """Connect to the model `ref`, or else to the default one, as the server's flags say.

    With `announce`, a terminal is told of each retry. Without `needs_key`, as in a dry run, a
    missing key is only remarked on.
    """
    connect_with = functools.partial(
        connect,
        ref or default_model(),
        base_url=args.base_url,
        region=args.region,
        project=args.project,
        trace=args.trace,
        reconnect=args.reconnect,
        retry=Retry(notify=_announce if announce and sys.stderr.isatty() else None),
        timeouts=timeouts,
    )
    key = _from_variable("--key-env", args.key_env)
    bearer = _from_variable("--bearer-env", args.bearer_env)
    try:
        return connect_with(api_key=key, bearer=bearer)
    except ConfigError as error:
        if needs_key:
            raise
        provider = connect_with(api_key="")  # Any other mistake is raised again.
        note(f"a real run would stop here: {error}")
        return provider


def _from_variable(flag: str, name: str | None) -> EnvKey | None:
    if name and not re.fullmatch(VARIABLE, name):
        raise ConfigError(f"{flag} takes the name of a variable, not the key itself")
    return EnvKey(name) if name else None


def agent_from(args: argparse.Namespace, provider: Provider | None = None, **options: Any) -> Agent:
    """Return the agent that the model's flags describe, with any further `options` of `Agent`."""
    from ..agent import Agent

    return Agent(
        provider or provider_from(args, args.model, announce=True),
        system=args.system,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        effort=args.effort,
        **options,
    )


def schema_from(args: argparse.Namespace) -> dict[str, Any] | None:
    """Return the JSON Schema of --schema, which is a list of fields, JSON, or a file's name."""
    if args.schema is None:
        return None
    from . import short_schema

    if short_schema.is_short(args.schema):
        return short_schema.parse(args.schema)
    if args.schema.lstrip().startswith("{"):
        name, text = "--schema", args.schema
    else:
        name, text = args.schema, textfile.read(args.schema)
    try:
        schema = jsontext.parse(text)
    except ValueError as error:
        raise ConfigError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(schema, dict) or not isinstance(schema.get("properties", {}), dict):
        raise ConfigError(f"{name} must be a JSON Schema: an object, with an object of properties")
    return schema


def default_model() -> str:
    """Return the config file's default model, or raise an error that says how to choose one."""
    if default := load_config().default:
        return default
    found = {vendor: keys_found(preset) for vendor, preset in PRESETS.items()}
    variables = dict.fromkeys(name for names in found.values() for name in names)
    if variables:
        vendor = next(vendor for vendor, names in found.items() if names)
        advice = f"Found {', '.join(variables)}: try -m {vendor}/MODEL"
        advice += f" (`reasonix models {vendor}` lists them)"
    else:
        advice = "Found no key: set one, such as OPENAI_API_KEY, and pass -m openai/MODEL; "
        advice += "or run a local server and pass -m ollama/MODEL"
    raise ConfigError(f"no model is chosen. {advice}. A default goes in {file.location()}.")


def keys_found(preset: Preset) -> list[str]:
    """Return the names of those of a vendor's variables that hold a key."""
    return [name for name in preset.key_variables if os.environ.get(name, "").strip()]


def _announce(attempt: int, error: ReasonixError, seconds: float) -> None:
    note(f"{error} Trying again in {seconds:.1f} s.")


@contextlib.contextmanager
def tools_from(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Start the MCP servers of --mcp, and yield the options with which an agent uses them."""
    if not args.mcp:
        yield {}
        return
    from . import mcp

    entries = {name.lower(): mcp.entry_named(name) for name in args.mcp}
    if not (args.yes or (sys.stdin is not None and sys.stdin.isatty())):
        raise ConfigError("with no terminal, nobody can approve a tool's call: pass --yes")
    with contextlib.ExitStack() as stack:
        tools = []
        for name, entry in entries.items():
            server = stack.enter_context(mcp.connect_to(name, entry))
            tools += server.tools(prefix=f"{name}_" if len(entries) > 1 else "")
        yield {"tools": tools, "approve": _Approver(asks=not args.yes)}


class _Approver:
    """Shows each tool call and, if it `asks`, lets the user say whether it runs."""

    def __init__(self, *, asks: bool) -> None:
        self._asks = asks
        self._trusted: set[str] = set()

    def __call__(self, call: ToolCall) -> bool:
        # Whole, and with what does not print escaped: the user must see exactly what would run.
        text = json.dumps(call.arguments, ensure_ascii=False)
        note(f"{call.name} {''.join(c if c.isprintable() else ascii(c)[1:-1] for c in text)}")
        if not self._asks or call.name in self._trusted:
            return True
        print("Run it? [y]es, [N]o, [a]lways this tool: ", end="", file=sys.stderr, flush=True)
        answer = sys.stdin.readline().strip().lower()
        if answer in ("a", "always"):
            self._trusted.add(call.name)
        return answer in ("y", "yes", "a", "always")
