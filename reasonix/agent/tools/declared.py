"""`tool`: a function with a name, a description or a schema that is not its own."""

from __future__ import annotations

import functools
import pkgutil
import re
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from ...codec.validation import Validator
from ...errors import ConfigError
from .results import is_text

F = TypeVar("F", bound=Callable[..., Any])

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


@overload
def tool(
    function: F,
    *,
    name: str | None = None,
    description: str | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> F: ...


@overload
def tool(
    function: None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Callable[[F], F]: ...


def tool(
    function: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Any:
    """Return ``function`` with what a model is to be told of it. This is also a decorator.

    With ``parameters``, a JSON Schema, the function gets the checked arguments as keywords.
    What is left out comes from the function's own name, docstring and signature.
    """
    if function is None:
        return functools.partial(tool, name=name, description=description, parameters=parameters)
    if not callable(function):
        raise ConfigError(f"tool takes a function, not {type(function).__name__}. Use name=...")
    if name is not None:
        check_name(name)
    if description is not None and not is_text(description):
        raise ConfigError(f"a tool's description is text, not {type(description).__name__}")
    if parameters is not None and not isinstance(parameters, Mapping):
        raise ConfigError("a tool's parameters are a JSON Schema, as a dict")
    validator = None if parameters is None else Validator(parameters, "the tool's parameters")
    return Declared(function, name, description, validator)


def check_name(name: object) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ConfigError(
            f"{name!r:.80} cannot name a tool: use up to 64 ASCII letters, digits, _ and -. "
            "reasonix.tool(function, name=...) gives it another."
        )


class Declared:
    """Is the function in all else: it can be called, bound, and be a method."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        description: str | None,
        validator: Validator | None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name = name
        self.description = description
        self.validator = validator

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not isinstance(self.function, types.FunctionType):
            return self
        return types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator it has taken the function's place, so pickle cannot find that by name.
        place = vars(self).get("__qualname__", "")
        try:
            if pkgutil.resolve_name(f"{self.__module__}:{place}") is self:
                return str(place)
        except (ValueError, ImportError, AttributeError):
            pass
        return Declared, (self.function, self.name, self.description, self.validator)
