"""``reasonix chat``: a conversation at the terminal, which a file can keep."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import textfile
from ..agent import Agent
from ..chunks import Compacted, Done, Finished, ToolResult
from ..codec import dumps, loads
from ..config.connect import load_config
from ..context import CallContext
from ..errors import ConfigError, ProtocolError, ReasonixError
from ..ledger import Ledger
from ..messages import Message, ToolCall
from . import options
from .terminal import Screen, describe_usage, harmless, keep_and_tell, note

_FENCE = '"""'
_STOPPED = "The tool may have run. The user stopped the call."
_HELP = f"""\
/help          show this
/model [NAME]  show the model, or go on with another
/usage         show the tokens and dollars of this chat
/exit          end the chat, as Ctrl-D does (Ctrl-Z and Enter on Windows)
{_FENCE}            on a line of its own, begins and ends a message of several lines
Ctrl-C stops an answer."""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model_flags(parser)
    parser.add_argument("--history", metavar="FILE", help="resume from this file, and save to it")
    options.add_encoding_flag(parser, "piped text")
    options.add_tool_flags(parser)


def run(args: argparse.Namespace) -> int:
    interactive = sys.stdin.isatty()
    with options.tools_from(args) as tooling:
        chat = _Chat(args, tooling)
        if interactive:
            _enable_line_editing()
            resumed = f"Resuming after {len(chat.messages)} messages. " if chat.messages else ""
            end = "/exit" if sys.platform == "win32" else "Ctrl-D"
            note(f"{resumed}/help lists the commands. Ctrl-C stops an answer; {end} ends the chat.")
        for text in _messages(interactive, args.encoding):
            if text.strip() == "/exit":
                break
            try:
                chat.handle(text)
            except ReasonixError as error:
                if not interactive:
                    raise
                note(str(error))
    return 0


class _Chat:
    """The conversation so far, and the agent that continues it."""

    def __init__(self, args: argparse.Namespace, tooling: dict[str, Any]) -> None:
        self._args = self._first_args = args
        self._tooling = tooling
        self._ledger = Ledger()
        self._agent = self._new_agent(args)
        self._file = _HistoryFile(args.history) if args.history else None
        self.messages = self._file.load() if self._file else []
        self._is_compacted = False  # Since the last save.
        self._save()  # Find out now if we cannot.

    def handle(self, text: str) -> None:
        """Obey a command, or send any other text as a message, even if it starts with a slash."""
        words = text.split()
        if words == ["/help"]:
            print(_HELP)
        elif words == ["/usage"]:
            by_model = self._ledger.usage_by_model.items()
            lines = [f"{name}: {describe_usage(usage)}" for name, usage in by_model]
            print(harmless("\n".join(lines)) or "Nothing was used yet.")
        elif words[:1] == ["/model"] and len(words) <= 2:
            if words[1:]:
                self._switch(words[1])
            print(harmless(self._args.model or options.default_model()))
        elif words:
            try:
                self._ask(Message("user", text))
            finally:
                self._save()

    def _save(self) -> None:
        if self._file:
            self._file.save(self.messages, is_compacted=self._is_compacted)
        self._is_compacted = False

    def _new_agent(self, args: argparse.Namespace) -> Agent:
        return options.agent_from(args, compact=True, **self._tooling)

    def _switch(self, ref: str) -> None:
        changed = {**vars(self._first_args), "model": ref}
        if _vendors(ref) != _vendors(self._first_args.model or options.default_model()):
            changed |= dict.fromkeys(options.VENDOR_FLAGS)  # One vendor's key is not another's.
        args = argparse.Namespace(**changed)
        self._agent, self._args = self._new_agent(args), args

    def _ask(self, question: Message) -> None:
        """Show the answer. However that ends, its whole turns and tool results are kept."""
        history, screen = [*self.messages, question], Screen()
        running: list[ToolCall] = []

        def approve(call: ToolCall) -> bool:
            if approved := bool(self._tooling["approve"](call)):
                running.append(call)
            return approved

        cancel = CallContext().child(ledger=self._ledger)
        chunks = self._agent.stream(history, cancel=cancel, approve=approve)
        try:
            with screen, contextlib.closing(chunks):
                while not isinstance(chunk := next(chunks), Finished):
                    if isinstance(chunk, Compacted):
                        history, self._is_compacted = list(chunk.messages), True
                        note("older turns gave way to a summary")
                    elif isinstance(chunk, (Done, ToolResult)):
                        whole = chunk.reply.message if isinstance(chunk, Done) else chunk.message
                        self.messages = history = [*history, whole]
                        running.clear()
                    screen.show(chunk)
        except KeyboardInterrupt:
            note("stopped")
            # Tell the model why these calls have no result, lest it call them again.
            stopped = [Message.tool_result(call, _STOPPED, is_error=True) for call in running]
            if shown := "".join(screen.shown):
                stopped.append(Message("assistant", f"{shown} [stopped by the user]"))
            if stopped:
                self.messages = [*history, *stopped]
        else:
            self.messages = list(chunk.result.messages)


def _vendors(ref: str) -> set[str]:
    """Return the vendor of a model, or those of an alias's members."""
    return {member.partition("/")[0].lower() for member in load_config().members(ref)}


def _enable_line_editing() -> None:
    if sys.platform != "win32":  # There the console does it.
        with contextlib.suppress(ImportError):
            import readline  # Importing it gives input() line editing and a history.

            if "libedit" not in (readline.__doc__ or ""):  # So that pasted lines are one message.
                readline.parse_and_bind("set enable-bracketed-paste on")


def _messages(interactive: bool, encoding: str | None) -> Iterator[str]:
    """Yield each line of the input as a message. The lines between two fences are one."""
    piped = textfile.lines(sys.stdin.buffer, "the piped text", encoding, option=options.ENCODING)
    fenced: list[str] | None = None
    while True:
        line = _type("> " if fenced is None else ". ") if interactive else next(piped, None)
        if line is None:
            break
        line = line.removesuffix("\n")
        if line.strip() == _FENCE:
            if fenced is not None:
                yield "\n".join(fenced)
            fenced = [] if fenced is None else None
        elif fenced is None:
            yield line
        else:
            fenced.append(line)
    if fenced is not None:
        yield "\n".join(fenced)


def _type(prompt: str) -> str | None:
    """Return the line that the user types, or None for Ctrl-D."""
    while True:
        try:
            line = input(prompt)
            line.encode()  # It fails on the lone surrogates that stand for undecodable bytes.
        except UnicodeError:
            note("that line is not text in the terminal's encoding. Type it again.")
        except EOFError:
            print()
            return None
        else:
            return line


class _HistoryFile:
    """The file of --history. A save that would lose any of it keeps it under another name."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._known = b""  # The file as we last read or wrote it.

    def load(self) -> list[Message]:
        path = self._path
        text = textfile.read(path) if os.path.exists(path) else ""
        self._known = self._content()
        try:
            messages = loads(text) if text.strip() else []
        except ProtocolError as error:
            raise ConfigError(f"{path} is not a saved conversation ({error})") from None
        if not isinstance(messages, list) or not all(isinstance(m, Message) for m in messages):
            raise ConfigError(f"{path} is not a saved conversation (it is not a list of messages)")
        return messages

    def save(self, messages: list[Message], *, is_compacted: bool) -> None:
        def protect(draft: str) -> None:
            found = self._content()
            if found and found != self._known:
                keep_and_tell(self._path, "is not as this chat last wrote it")
            elif found and is_compacted:
                keep_and_tell(self._path, "has the turns that gave way to the summary")
            self._known = Path(draft).read_bytes()

        try:
            with textfile.replacing(self._path, before=protect) as draft:
                draft.write(dumps(messages))
        except OSError as error:
            raise ReasonixError(f"cannot save {self._path}: {error.strerror}") from None

    def _content(self) -> bytes:
        return Path(self._path).read_bytes() if os.path.isfile(self._path) else b""
