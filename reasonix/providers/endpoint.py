"""Where requests go, and with which key. Secrets stop here: see `Redactor`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Union
from urllib.parse import parse_qsl, quote

import attrs

from ..errors import ConfigError
from ..transport.call import Call
from ..version import __version__
from ..wires.error_reader import ErrorReader

KeySource = Union[str, Callable[[], str], None]

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch
_HEADER_VALUE = re.compile(r"[ -~]*").fullmatch
_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|pass|sig|code", re.IGNORECASE).search


class EnvKey:
    """A key from the first of `variables` that is set. A pickle carries the names alone."""

    def __init__(self, *variables: str, required: bool = True) -> None:
        self.variables = variables
        self.required = required
        self.variable = variables[0]
        self._key = ""

    def __call__(self) -> str:
        for variable in () if self._key else self.variables:
            if key := os.environ.get(variable, "").strip():
                self.variable, self._key = variable, key
                break
        if self.required and not self._key:
            raise ConfigError(f"no key: set {' or '.join(self.variables)}")
        return self._key

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_key": ""}


class Redactor:
    """Takes secrets out of a server's text, as they are or as JSON or a URL would spell them."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = [secret for secret in secrets if secret]

    def __call__(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            escaped = json.dumps(secret)[1:-1]
            for form in {secret, escaped, escaped.replace("/", "\\/"), quote(secret, safe="")}:
                if len(secret) >= 8:
                    text = text.replace(form, "[redacted]")
                else:  # A placeholder such as "x" must not eat into words.
                    text = re.sub(rf"(?<![\w-]){re.escape(form)}(?![\w-])", "[redacted]", text)
            if len(secret) > 8 and (at := text.rfind(secret[:8], -len(secret))) >= 0:
                text = text[:at] if secret.startswith(text[at:]) else text  # Cut by a size limit.
        return text


@attrs.frozen
class Endpoint:
    """`base_url` has no trailing slash, and its `query` is held apart."""

    name: str
    base_url: str
    query: str = attrs.field(repr=False)
    key: KeySource = attrs.field(repr=False)
    key_header: str
    headers: Mapping[str, str] = attrs.field(repr=False)

    def __attrs_post_init__(self) -> None:
        for name, value in self.headers.items():
            if not (isinstance(name, str) and _HEADER_NAME(name)):
                raise ConfigError("a header's name must be one word of ASCII")
            if not (isinstance(value, str) and _HEADER_VALUE(value.strip())):
                raise ConfigError(f"the header {name} must be one line of ASCII text")
        if isinstance(self.key, EnvKey) or not callable(self.key):
            self._current_key()

    def call(
        self, path: str, body: bytes | None, more: Mapping[str, str] | None = None
    ) -> tuple[Call, ErrorReader]:
        key = self._current_key()
        headers = {"User-Agent": f"reasonix/{__version__}", **(more or {})}
        if body is not None:
            headers |= {"Content-Type": "application/json", "Accept": "text/event-stream"}
        if key:
            headers[self.key_header] = (
                f"Bearer {key}" if self.key_header == "Authorization" else key
            )
        headers |= {name: value.strip() for name, value in self.headers.items()}
        url = self.base_url + path
        if self.query:
            url += ("&" if "?" in path else "?") + self.query
        given = [*self.headers.items(), *parse_qsl(self.query)]
        others = [value.strip().rpartition(" ")[2] for name, value in given if _SECRET_NAME(name)]
        redact = Redactor([key, *others])
        call = Call(self.name, url, headers, body, bool(key or others), redact)
        return call, ErrorReader(self.name, self._key_note(bool(key)), redact)

    def _current_key(self) -> str:
        key = self.key() if callable(self.key) else self.key or ""
        if not (isinstance(key, str) and _HEADER_VALUE(key.strip())):
            raise ConfigError(f"a key must be one line of ASCII text. {self._key_note(True)}")
        return key.strip()

    def _key_note(self, sent: bool) -> str:
        if isinstance(self.key, EnvKey):
            how = "It was read from" if sent else "None was sent: set"
            return f"{how} {self.key.variable}."
        if sent:
            return "It was passed as api_key."
        return (
            "None was sent: pass api_key (--key-env on the command line). "
            "A key from the environment is not sent to a base_url."
        )
