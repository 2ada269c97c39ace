"""Plain functions as tools."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, Optional

from ...codec import Mismatch
from ...codec.annotations import Field, evaluate, unwrap
from ...codec.converter import checked, structure_fields, with_repair
from ...codec.schema import describe_fields
from ...codec.schema_released import released_fields
from ...errors import ConfigError
from ...messages import Tool
from . import docstring
from .context import Context
from .declared import Declared, check_name

_COLLECTORS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class FunctionTool:
    """A function, what the model is told of it, and the check of what the model sends."""

    def __init__(self, function: object) -> None:
        if not callable(function):
            raise ConfigError(
                f"an agent's tools are functions, not {type(function).__name__}. "
                "Use agent.as_tool(...) for another agent, and *server.tools() for an MCP server."
            )
        self.function = function
        layers = _Layers(function)
        name = layers.name
        check_name(name)
        refuse_async(function, f"the tool {name}")
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            raise ConfigError(f"the tool {name} has no signature. Wrap it in a function.") from None
        parameters = self._signature.parameters.values()
        free = [
            p for p in parameters if p.name not in layers.keywords and p.kind not in _COLLECTORS
        ]
        scope = getattr(_code_of(layers.inner), "__globals__", {})
        self._contexts = [p.name for p in free if _is_context(p, scope)]
        self._hidden = {*layers.keywords, *self._contexts}
        self._positional = [p for p in free if p.kind is p.POSITIONAL_ONLY]
        self._validator = layers.validator
        description, self._notes = docstring.parse(layers.doc)
        if self._validator is not None:
            schema = self._validator.schema
            if clash := self._hidden.intersection(schema.get("properties", ())):
                raise ConfigError(f"the tool {name} offers {min(clash)}, which no model may set")
        else:
            self._fields = _fields([p for p in free if p.name not in self._contexts], scope, name)
            takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
            if takes_any and not (self._fields or layers.keywords or layers.positional):
                raise ConfigError(
                    f"the tool {name} has only **kwargs, so a model could pass it nothing. Name "
                    "its parameters, or give a schema: reasonix.tool(function, parameters=...)."
                )
            schema = describe_fields(self._fields, self._notes, name)
        told = description if layers.description is None else str(layers.description)
        self.spec = Tool(name, told, schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionTool, (self.function,)

    def prepare(self, arguments: dict[str, Any], context: Context) -> Callable[[], Any]:
        values = with_repair(self._read, arguments, self.spec.parameters)
        values.update(dict.fromkeys(self._contexts, context))
        given = [p for p in self._positional if p.name in values or p.default is not p.empty]
        first = [values.pop(p.name, p.default) for p in given]
        if self._validator is not None:
            try:
                self._signature.bind(*first, **values)
            except TypeError as error:  # The schema allows what the function does not take.
                raise Mismatch(("", str(error)[:200])) from None
        return functools.partial(self.function, *first, **values)

    def identity(self) -> dict[str, object]:
        layers = _Layers(self.function)
        positional = {str(place): value for place, value in enumerate(layers.positional)}
        return {**layers.keywords, **positional, "(self)": layers.instance}

    def released_parameters(self) -> dict[str, Any] | None:
        """Return the schema as reasonix 0.1 wrote it, if that was another."""
        if self._validator is not None:
            return None
        return released_fields(self._fields, self._notes)

    def _read(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._validator is None:
            return structure_fields(arguments, self._fields)
        if forged := self._hidden.intersection(arguments):
            raise Mismatch(*((f".{name}", "is not a field") for name in sorted(forged)))
        values: dict[str, Any] = checked(arguments, self._validator)
        return values


class _Layers:
    """The function inside any partials and calls of `tool`, and what those add. Outer ones win."""

    def __init__(self, function: Any) -> None:
        self.keywords: dict[str, Any] = {}
        self.positional: tuple[Any, ...] = ()
        self.instance = self.description = self.validator = None
        name = doc = None
        while True:
            if inspect.ismethod(function) and isinstance(function.__func__, Declared):
                self.instance, function = function.__self__, function.__func__
            elif isinstance(function, Declared):
                name = name or function.name
                if self.description is None:
                    self.description = function.description
                self.validator = self.validator or function.validator
                function = function.function
            elif isinstance(function, functools.partial):
                name = name or vars(function).get("__name__")
                doc = doc or vars(function).get("__doc__")
                self.keywords = {**function.keywords, **self.keywords}
                self.positional = (*function.args, *self.positional)
                function = function.func
            else:
                break
        self.inner = function
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self.doc: str = doc or inspect.getdoc(function) or ""
        if self.instance is None:
            self.instance = getattr(function, "__self__", function)


def refuse_async(function: Callable[..., Any], what: str) -> None:
    inner = _Layers(function).inner
    tests = (inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(inner) or test(type(inner).__call__) for test in tests):
        raise ConfigError(f"{what} is async. It must be a plain function.")


def _fields(offered: list[Parameter], scope: dict[str, Any], name: str) -> list[Field]:
    if any(type(p.default).__name__ == "FieldInfo" for p in offered):
        raise ConfigError(f"the tool {name} has a pydantic Field as a default. Use Annotated.")
    written = {p.name: Any if p.annotation is p.empty else p.annotation for p in offered}
    hints = evaluate(written, scope, {}, name)
    return [Field(p.name, hints[p.name], p.default is p.empty) for p in offered]


def _is_context(parameter: Parameter, scope: dict[str, Any]) -> bool:
    try:
        hint = unwrap(evaluate({"it": parameter.annotation}, scope, {}, "")["it"])[0]
    except ConfigError:  # Beside a schema of the caller's own, annotations need not be readable.
        return False
    return hint in (Context, Optional[Context])


def _code_of(inner: Any) -> Any:
    """Return the function in whose module the annotations were written."""
    inner = inspect.unwrap(inner)
    if inspect.isroutine(inner):
        return inner
    return inspect.unwrap(inner.__init__ if inspect.isclass(inner) else inner.__call__)
