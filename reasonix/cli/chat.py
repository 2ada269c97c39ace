"""reasonix chat"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys

from ..agent import Agent
from ..chunks import Finished
from ..codec import dumps, loads
from ..errors import ConfigError, ProtocolError, ReasonixError
from ..formats import textfile
from ..messages import Message
from . import options
from .terminal import Screen, note


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model_flags(parser)
    parser.add_argument("--history", metavar="FILE", help="resume from this file, and save to it")


def run(args: argparse.Namespace) -> int:
    agent, interactive = options.agent_from(args), sys.stdin.isatty()
    messages = _load(args.history)
    _save(args.history, messages)  # Find out now if we cannot.
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (Importing it gives input() line editing.)
        resumed = f"Resuming after {len(messages)} messages. " if messages else ""
        note(f"{resumed}Ctrl-C stops an answer; Ctrl-D ends the chat.")
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            print(end="\n" if interactive else "")
            return 0
        if not line.strip():
            continue
        try:
            messages += _exchange(agent, messages, Message("user", line))
        except ReasonixError as error:
            if not interactive:
                raise
            note(str(error))
        _save(args.history, messages)


def _exchange(agent: Agent, history: list[Message], question: Message) -> list[Message]:
    """Ask, and return the messages to add to the history."""
    screen = Screen()
    try:
        with screen, contextlib.closing(agent.stream([*history, question])) as chunks:
            while not isinstance(chunk := next(chunks), Finished):
                screen.show(chunk)
    except KeyboardInterrupt:
        note("stopped")
        shown = "".join(screen.shown)
        return [question, Message("assistant", f"{shown} [stopped by the user]")] if shown else []
    return list(chunk.result.messages[len(history) :])


def _load(path: str | None) -> list[Message]:
    text = textfile.read(path) if path and os.path.exists(path) else ""
    try:
        messages = loads(text) if text.strip() else []
    except ProtocolError as error:
        raise ConfigError(f"{path} is not a saved conversation ({error})") from None
    if not isinstance(messages, list) or not all(isinstance(m, Message) for m in messages):
        raise ConfigError(f"{path} is not a saved conversation (it is not a list of messages)")
    return messages


def _save(path: str | None, messages: list[Message]) -> None:
    try:
        if path:
            with textfile.replacing(path) as file:
                file.write(dumps(messages))
    except OSError as error:
        raise ReasonixError(f"cannot save {path}: {error.strerror}") from None
