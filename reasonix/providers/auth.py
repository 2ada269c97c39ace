"""Who we are to a server. An `Auth` signs each attempt, so a retry gets a fresh key or token."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, Union

import attrs

from ..errors import ConfigError

KeySource = Union[str, Callable[[], str], None]

is_header_value = re.compile(r"[ -~]*").fullmatch


class Attempt(NamedTuple):
    """A request that is about to be sent. `name` is the provider's."""

    name: str
    method: str
    url: str
    headers: Mapping[str, str]
    body: Any
    cancel: threading.Event


@attrs.frozen(eq=False, repr=False)
class Signature:
    """The headers to add, the secrets in them, and what to tell a user if they are refused."""

    headers: Mapping[str, str] = attrs.field(repr=False)
    secrets: tuple[str, ...] = attrs.field(repr=False)
    note: str


class Auth(Protocol):
    def sign(self, attempt: Attempt) -> Signature:
        """Return the attempt's signature. Whatever waits in here must end on its cancel."""


class EnvKey:
    """A key from the first of `variables` that is set. A pickle carries the names alone."""

    def __init__(self, *variables: str, required: bool = True) -> None:
        self.variables = variables
        self.required = required
        self.variable = variables[0]
        self._key = ""

    def __call__(self) -> str:
        if self._key:
            return self._key
        for variable in self.variables:
            if key := os.environ.get(variable, "").strip():
                self.variable, self._key = variable, key
                return key
        if self.required:
            raise ConfigError(f"no key: set {' or '.join(self.variables)}")
        return ""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_key": ""}


@attrs.frozen(eq=False, repr=False)
class Key:
    """A key in a header, or no key at all. `argument` is what the caller passed it as."""

    source: KeySource = attrs.field(repr=False)
    header: str = "Authorization"
    argument: str = "api_key"

    def check(self) -> None:
        """Raise now for a key that is missing or malformed. A caller's function is not asked."""
        if isinstance(self.source, EnvKey) or not callable(self.source):
            self._current()

    def sign(self, attempt: Attempt) -> Signature:
        return self._current()

    def _current(self) -> Signature:
        key = self.source() if callable(self.source) else self.source or ""
        return key_signature(key, self.header, self._note(bool(key)))

    def _note(self, sent: bool) -> str:
        if isinstance(self.source, EnvKey):
            how = "It was read from" if sent else "None was sent: set"
            return f"{how} {self.source.variable}."
        if sent:
            return f"It was passed as {self.argument}."
        return (
            "None was sent: pass api_key (--key-env on the command line). "
            "A key from the environment is not sent to a base_url."
        )


def key_signature(key: object, header: str, note: str) -> Signature:
    if not (isinstance(key, str) and is_header_value(key.strip())):
        raise ConfigError(f"a key must be one line of ASCII text. {note}")
    key = key.strip()
    if not key:
        return Signature({}, (), note)
    return Signature({header: f"Bearer {key}" if header == "Authorization" else key}, (key,), note)
