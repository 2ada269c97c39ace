"""Plain functions as tools."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from ...attachments import File, Image
from ...codec import unstructure
from ...codec.annotations import Field, evaluate
from ...codec.converter import structure_fields
from ...codec.schema import describe_fields
from ...errors import ConfigError, ToolError
from ...formats import jsontext
from ...messages import Part, Tool
from . import docstring

MAX_RESULT_TEXT = 100_000
MAX_RESULT_BYTES = 20 * 2**20

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}").fullmatch


class FunctionTool:
    """A function, what the model is told of it, and the check of what the model sends."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise ConfigError(f"an agent's tools are functions, not {type(function).__name__}")
        inner, self.bound = _unbound(function)
        name = getattr(function, "__name__", "") or getattr(inner, "__name__", type(inner).__name__)
        if not _NAME(name):
            raise ConfigError(
                f"{name!r} cannot name a tool: use up to 64 ASCII letters, digits, _ and -"
            )
        refuse_async(function, f"the tool {name}")
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:
            raise ConfigError(f"the tool {name} has no signature. Wrap it in a function.") from None
        offered = [
            p
            for p in parameters
            if p.name not in self.bound and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        if any(type(p.default).__name__ == "FieldInfo" for p in offered):
            raise ConfigError(f"the tool {name} has a pydantic Field as a default. Use Annotated.")
        written = {p.name: Any if p.annotation is p.empty else p.annotation for p in offered}
        hints = evaluate(written, getattr(_code_of(inner), "__globals__", {}), {}, name)
        own_doc = vars(function).get("__doc__") if function is not inner else None
        description, notes = docstring.parse(own_doc or inspect.getdoc(inner) or "")
        self.function = function
        self._fields = [Field(p.name, hints[p.name], p.default is p.empty) for p in offered]
        self._positional = [p for p in offered if p.kind is p.POSITIONAL_ONLY]
        self.spec = Tool(name, description, describe_fields(self._fields, notes, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionTool, (self.function,)

    def prepare(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """Return the call, ready to run, or raise `Mismatch`."""
        values = structure_fields(arguments, self._fields)
        first = [values.pop(p.name, p.default) for p in self._positional]
        return functools.partial(self.function, *first, **values)


def refuse_async(function: Callable[..., Any], what: str) -> None:
    inner = _unbound(function)[0]
    tests = (inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction)
    if any(test(inner) or test(type(inner).__call__) for test in tests):
        raise ConfigError(f"{what} is async or a generator. It must be a plain function.")


def settled(value: Any, what: str) -> Any:
    """Return a callback's result. A coroutine is truthy, so it would pass for an approval."""
    if inspect.isawaitable(value):
        getattr(value, "close", bool)()
        raise ConfigError(f"{what} returned an awaitable. It must be a plain function.")
    return value


def render(value: Any) -> str | list[Part]:
    """Return a tool's result as a message's content, within the caps."""
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    media = [item for item in items if isinstance(item, (Image, File))]
    if not media:
        return _capped(_text(value))
    if sum(len(item.data or b"") for item in media) > MAX_RESULT_BYTES:
        raise ToolError(f"The tool ran, but its attachments are over {MAX_RESULT_BYTES >> 20} MiB.")
    parts: list[Part] = []
    room = MAX_RESULT_TEXT
    for item in items:
        parts.append(item if isinstance(item, (Image, File)) else _capped(_text(item), room))
        room = max(0, room - len(parts[-1])) if isinstance(parts[-1], str) else room
    return parts


def _text(value: Any) -> str:
    try:
        plain = unstructure(value)
        return plain if isinstance(plain, str) else jsontext.compact(plain)
    except (TypeError, ValueError, RecursionError) as error:
        # The model must not think that the call failed, or it would make it again.
        raise ToolError("The tool ran, but its result cannot be written as JSON.") from error


def _capped(text: str, room: int = MAX_RESULT_TEXT) -> str:
    if len(text) <= room:
        return text
    return f"{text[:room]}\n[Truncated: {len(text) - room} more characters.]"


def _unbound(function: Callable[..., Any]) -> tuple[Any, dict[str, Any]]:
    """Return the function inside any partials, and the keywords that they bind."""
    bound: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        bound, function = {**function.keywords, **bound}, function.func
    return function, bound


def _code_of(inner: Any) -> Any:
    """Return the function in whose module the annotations were written."""
    inner = inspect.unwrap(inner)
    if inspect.isroutine(inner):
        return inner
    return inspect.unwrap(getattr(inner, "__init__" if isinstance(inner, type) else "__call__"))
