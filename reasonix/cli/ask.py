"""reasonix ask"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys

import attrs

from ..attachments import attach
from ..chunks import Finished
from ..errors import ConfigError
from ..formats import textfile
from ..messages import Message
from ..results import Usage
from . import options
from .terminal import Screen, note, note_ending


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", help="the question; piped input is added to it")
    options.add_model_flags(parser)
    parser.add_argument(
        "--attach", metavar="FILE", action="append", default=[], help="a file or URL; repeatable"
    )
    options.add_schema_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON")
    parser.add_argument("--usage", action="store_true", help="print token counts on stderr")


def run(args: argparse.Namespace) -> int:
    agent, schema = options.agent_from(args), options.schema_from(args)
    attached = [attach(source) for source in args.attach]
    piped = (
        "" if sys.stdin is None or sys.stdin.isatty() else textfile.decode(sys.stdin.buffer.read())
    )
    text = "\n\n".join(part for part in (" ".join(args.prompt), piped) if part.strip())
    if not (text or attached):
        raise ConfigError("there is nothing to ask: give a prompt, or pipe one in")
    message = Message("user", [*attached, text] if attached else text)
    as_it_comes = not args.json and schema is None
    with Screen() as screen, contextlib.closing(agent.stream(message, output=schema)) as chunks:
        while not isinstance(chunk := next(chunks), Finished):
            if as_it_comes:
                screen.show(chunk)
    result = chunk.result
    if not as_it_comes:
        whole = {
            "text": result.text,
            "output": result.output,
            "finish_reason": result.finish_reason,
        }
        whole["usage"] = attrs.asdict(result.usage, filter=lambda field, _: bool(field.eq))
        print(json.dumps(whole if args.json else result.output))
        note_ending(result.finish_reason)
    if args.usage:
        note(_counts(result.usage) if result.usage_by_model else "the server reported no usage")
    return 0


def _counts(usage: Usage) -> str:
    return (
        f"{usage.input_tokens} input tokens ({usage.cached_tokens} cached), "
        f"{usage.output_tokens} output tokens ({usage.reasoning_tokens} reasoning)"
    )
