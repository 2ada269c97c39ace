"""What a journal knows a row by: all that decides its answer, besides its request, as text.

The text is hashed into the key of every stored row, so it must never change.

Only plain data can be compared between processes. Any other value that may decide an answer, such
as a tenant's object in `data` or a variable in a tool's closure, is "uncounted". A batch that has
one must be given a `key` which stands for it.
"""

from __future__ import annotations

import array
import collections
import contextlib
import dataclasses
import datetime
import decimal
import dis
import enum
import functools
import hashlib
import inspect
import ipaddress
import json
import math
import numbers
import pathlib
import pkgutil
import re
import types
import uuid
import zoneinfo
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView
from typing import Any, get_origin

import attrs

from ..agent.agent import SubAgent
from ..agent.output import Output
from ..agent.run import AgentConfig
from ..agent.tool_results import is_text
from ..agent.tools import AgentTool, DeclaredTool, FunctionTool
from ..codec import dumps
from ..codec.annotations import is_pydantic
from ..errors import ConfigError
from ..messages import Message
from ..request import Request

# Each is known by its str(), under the name here: that of its class can differ between Pythons.
_SCALARS: dict[str, Any] = {
    "bool": bool,
    "number": (numbers.Number, decimal.Decimal),
    "time": (datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
    "zone": zoneinfo.ZoneInfo,
    "slice": slice,
    "uuid": uuid.UUID,
    "path": pathlib.PurePath,
    "range": range,
    "address": (ipaddress.IPv4Address, ipaddress.IPv6Address),
    "network": (ipaddress.IPv4Network, ipaddress.IPv6Network),
}
_SEQUENCES = (list, tuple, collections.deque, collections.UserList, array.array, ValuesView)
#: Code that carries no value of the user's.
_BARE_CODE = (type, types.ModuleType, types.MethodDescriptorType, types.WrapperDescriptorType)


class Identity:
    """The parts of the text for one batch. Without a `key`, an uncounted value is a ConfigError."""

    def __init__(
        self, config: AgentConfig, output: Output | None, data: object, key: str | None
    ) -> None:
        self.config, self.output, self.key = config, output, key
        hasher = _Hasher(strict=key is None)
        try:
            self._bound = _bound_values(config, hasher)
            self._data = hasher.fingerprint(data, "data")
        except RecursionError:
            raise ConfigError("a bound value or data is nested too deeply for a journal") from None
        #: For each tool's login, text that changes whenever its account may have. These are not in
        #: `text`, since starting over would repeat the tools of rows that are likely still good.
        self.accounts = hasher.accounts

    def text(self, parameters: Mapping[str, Any] = {}, schema: object = None) -> str:
        """Return the text. Tools' `parameters`, by name, and `schema` replace today's schemas."""
        output = self.output
        parts = _agent_parts(self.config, self._bound, parameters)
        parts += [output.name, schema or output.schema] if output else [None, None]
        text = dumps(parts if self._data is None else [*parts, self._data])
        return text + json.dumps(self.key) if self.key else text


def _agent_parts(config: AgentConfig, bound: object, parameters: Mapping[str, Any]) -> list[object]:
    specs = [
        attrs.evolve(tool.spec, parameters=parameters[name]) if name in parameters else tool.spec
        for name, tool in config.toolbox.tools.items()
    ]
    settings = Request([*config.system, Message("user")], **{**config.settings, "tools": specs})
    return [config.providers[0].name, settings, bound]


def _bound_values(config: AgentConfig, hasher: _Hasher) -> dict[str, dict[str, object]]:
    """Return, for each tool, the values that decide its results besides the arguments."""
    hasher.check_uncounted(config.approve, "approve")
    return {name: _values_of(tool, hasher) for name, tool in config.toolbox.tools.items()}


def _values_of(tool: AgentTool, hasher: _Hasher) -> dict[str, object]:
    if isinstance(tool, SubAgent):
        parts = _agent_parts(tool.config, _bound_values(tool.config, hasher), {})
        return {"agent": dumps([*parts, None, None])}
    where = f"the tool {tool.spec.name}"
    if isinstance(tool, FunctionTool):
        hasher.check_uncounted(_code_in(tool.function), where)
    counted: dict[str, object] = {}
    for name, value in tool.identity().items():
        if name == "(account)":
            hasher.accounts.add(str(value))
            continue
        if isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value)):
            counted[name] = value
            continue
        what = "self" if name == "(self)" else f"the argument {name} that a partial binds"
        if digest := hasher.fingerprint(value, f"{what} in {where}"):
            counted[name] = [digest]
    return counted


def _code_in(function: Any) -> object:
    """Return the code that a tool runs, without the partials and the `self`, which are counted."""
    while isinstance(function, (functools.partial, DeclaredTool, types.MethodType)):
        if isinstance(function, functools.partial):
            function = function.func
        else:
            function = function.__func__ if inspect.ismethod(function) else function.function
    if isinstance(function, types.FunctionType):
        return function
    return inspect.getattr_static(type(function), "__call__", None)


class _Hasher:
    """Hashes the plain data in values. If it is `strict`, it refuses every uncounted value."""

    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self.accounts: set[str] = set()
        # These two keep each value, so that no other takes its id.
        self._hashes: dict[int, tuple[object, str | None]] = {}
        self._checked: dict[int, object] = {}
        #: The keys and attributes that lead to the current value, from the one called `_root`.
        self._root, self._path = "", list[object]()

    def fingerprint(self, value: object, where: str) -> str | None:
        """Return a hash that is the same in every process, or None if `value` holds no data."""
        self._root, self._hashes = where, {}
        return None if value is None else self._hash(value)

    def check_uncounted(self, value: object, where: str) -> None:
        """Refuse a value that is not hashed, unless it is code which carries only code."""
        if not self._strict or value is None or id(value) in self._checked:
            return
        self._checked[id(value)] = value
        carried = _carried_by(value, where)
        if carried is None:
            raise ConfigError(
                f"a journal cannot tell rows apart by {where} ({type(value).__name__}), so it "
                "might give back answers that were made for another. Pass run_many(..., key=TEXT) "
                "with text that stands for it, such as a tenant's id. If it does not decide the "
                'answers, pass key="", which also finds the rows that earlier releases stored.'
            )
        for place, each in carried:
            self.check_uncounted(each, place)

    def _hash(self, value: Any) -> str | None:
        if id(value) not in self._hashes:
            self._hashes[id(value)] = value, "itself"  # What a value that holds itself finds.
            parts = self._parts(value)
            digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest() if parts else None
            self._hashes[id(value)] = value, digest
        return self._hashes[id(value)][1]

    def _hash_at(self, step: object, value: Any) -> str | None:
        self._path.append(step)
        digest = self._hash(value)
        self._path.pop()
        return digest

    def _parts(self, value: Any) -> list[Any] | None:
        if isinstance(value, type):
            return None
        if value is None:
            return ["none"]
        if isinstance(value, enum.Enum):
            strict, self._strict = self._strict, False  # Its name tells it apart.
            parts = ["enum", type(value).__name__, value.name, self._hash(value.value)]
            self._strict = strict
            return parts
        for kind, classes in _SCALARS.items():
            if isinstance(value, classes):
                return [kind, str(value)]
        if isinstance(value, (bytes, bytearray, memoryview)):
            return ["bytes", hashlib.sha256(bytes(value)).hexdigest()]
        if is_text(value):
            return ["text", str(value)]
        if isinstance(value, re.Pattern):
            return self._items("pattern", [value.pattern, value.flags])
        if isinstance(value, collections.OrderedDict):
            return self._items("ordered", value.items())
        if isinstance(value, Mapping):
            pairs = (self._hash_at(pair[0], pair) or "" for pair in value.items())
            return ["mapping", sorted(pairs)]
        if isinstance(value, Set):
            return ["set", sorted(self._hash(item) or "" for item in value)]
        if isinstance(value, _SEQUENCES):
            return self._items("sequence", value)
        if isinstance(value, functools.partial):
            self.check_uncounted(value.func, self._where())
            return self._fields("partial", {**dict(enumerate(value.args)), **value.keywords})
        if hasattr(type(value), "get_secret_value"):  # Pydantic's, whose str() is stars.
            return self._items("secret", [value.get_secret_value()])
        if hasattr(type(value), "unicode_string"):  # Pydantic's URLs.
            return ["url", str(value)]
        fields = _fields_of(value)
        if fields is None:
            self.check_uncounted(value, self._where())
            return None
        for name, each in _attributes_of(value):
            if name not in fields:  # As `__post_init__` may set one.
                self.check_uncounted(each, self._where(name))
        return self._fields(type(value).__name__, fields)

    def _items(self, kind: str, items: Iterable[Any]) -> list[Any] | None:
        hashes = [self._hash(item) for item in items]
        return [kind, hashes] if any(hashes) or not hashes else None

    def _fields(self, kind: str, fields: Mapping[Any, Any]) -> list[Any] | None:
        hashes = {str(name): self._hash_at(name, item) for name, item in fields.items()}
        return [kind, sorted(hashes.items())] if any(hashes.values()) else None

    def _where(self, *more: str) -> str:
        """Name the current value for a message. A key that is no name may be private."""
        steps = [*self._path, *more]
        names = [step[:40] for step in steps if isinstance(step, str) and step.isidentifier()]
        return f"{'.'.join(names)} in {self._root}" if names else self._root


def _fields_of(value: Any) -> Mapping[str, Any] | None:
    """Return the fields of a dataclass or its like, or None if `value` is another object."""
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if is_pydantic(type(value)):
        return {**dict(value), **(getattr(value, "__pydantic_private__", None) or {})}
    if attrs.has(type(value)):
        names = [field.name for field in attrs.fields(type(value))]
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        return None
    return {name: getattr(value, name, None) for name in names}


def _attributes_of(value: object) -> Iterator[tuple[str, object]]:
    """Yield what was set on an object, except Python's own entries and cached properties."""
    for name, each in getattr(value, "__dict__", {}).items():
        is_cached = isinstance(getattr(type(value), name, None), functools.cached_property)
        if not is_cached and not name.startswith("__"):
            yield name, each


def _carried_by(code: Any, where: str) -> list[tuple[str, object]] | None:
    """Return the values that `code` carries, each with words for its place. None is for no code."""
    if isinstance(code, _BARE_CODE) or get_origin(code) is not None:
        return []
    if isinstance(code, functools.partial):
        bound = [*enumerate(code.args), *code.keywords.items()]
        named = [(f"the argument {name} that a partial binds in {where}", v) for name, v in bound]
        return [(where, code.func), *named]
    if isinstance(code, DeclaredTool):
        return [(where, code.function)]
    if isinstance(code, functools._lru_cache_wrapper):
        return [(where, code.__wrapped__)]
    if isinstance(code, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)):
        return [(f"self in {where}", code.__self__), (where, getattr(code, "__func__", None))]
    if not isinstance(code, types.FunctionType):
        return None
    carried = [(f"the attribute {name} of {where}", each) for name, each in _attributes_of(code)]
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            carried.append((f"{name} in the closure of {where}", cell.cell_contents))
    return carried + [(f"the default of {name} in {where}", v) for name, v in _captured(code)]


def _captured(function: types.FunctionType) -> list[tuple[str, object]]:
    """Return the defaults that a nested function took from variables, as in ``user=user``.

    A default that is written out in the source, or is a global's name there, is part of the code.
    """
    outer_name, nested, _ = function.__qualname__.partition(".<locals>")
    code, positional = function.__code__, function.__defaults__ or ()
    defaults = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(positional)))
    defaults.update(function.__kwdefaults__ or {})
    if not nested or not defaults:
        return []
    written: list[object] = [True, False]
    with contextlib.suppress(ValueError, ImportError, AttributeError):
        outer = inspect.unwrap(pkgutil.resolve_name(f"{function.__module__}:{outer_name}"))
        written += _constants_in(outer.__code__, function.__globals__)
    ids = set(map(id, written))
    if id(positional) in ids:  # The compiler made one constant of them all.
        ids.update(map(id, positional))
    captured = [(name, value) for name, value in defaults.items() if id(value) not in ids]
    return [(name, value) for name, value in captured if not isinstance(value, enum.Enum)]


def _constants_in(code: types.CodeType, scope: Mapping[str, object]) -> Iterator[object]:
    """Yield the literals in a function and in those inside it, and the globals that they name."""
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            yield scope.get(step.argval)
        elif isinstance(step.argval, types.CodeType):
            yield from _constants_in(step.argval, scope)
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            yield step.argval
