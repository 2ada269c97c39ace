"""The MCP servers that a command uses, and the user's say in each call."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from ..checks import suggest
from ..config import file
from ..errors import ConfigError
from ..messages import ToolCall
from ..providers.auth import EnvKey
from .terminal import note


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mcp",
        metavar="NAME",
        action="append",
        default=[],
        help="a server from the config file; repeatable",
    )
    parser.add_argument("--yes", action="store_true", help="run its tools without asking")


@contextlib.contextmanager
def agent_options(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Start the servers, and yield what an agent needs to use them."""
    if not args.mcp:
        yield {}
        return
    from .. import mcp

    known, names = file.load().mcp, list(dict.fromkeys(name.lower() for name in args.mcp))
    for name in names:
        if name not in known:
            advice = suggest(name, known) if known else f"Add [mcp.{name}] to {file.location()}."
            raise ConfigError(f"the config file has no MCP server {name!r}. {advice}")
    if not (args.yes or (sys.stdin is not None and sys.stdin.isatty())):
        raise ConfigError("with no terminal, nobody can approve a tool's call: pass --yes")
    with contextlib.ExitStack() as stack:
        tools = []
        for name in names:
            entry = known[name]
            bearer = {"Authorization": f"Bearer {EnvKey(entry.key_env)()}"} if entry.key_env else {}
            server = mcp.connect(
                entry.url or entry.command,
                env=entry.env,
                headers={**entry.headers, **bearer},
                timeout=entry.timeout,
            )
            tools += stack.enter_context(server).tools(prefix=f"{name}_" if len(names) > 1 else "")
        yield {"tools": tools, "approve": _Approver(asks=not args.yes)}


class _Approver:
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
