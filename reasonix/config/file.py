"""What the config file holds, and where it and the commands' data are. `parser` reads it."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from .options import Options
from .presets import PRESETS, Preset

#: What a variable's name looks like. A long run of letters and digits is a key, typed by mistake.
VARIABLE = r"(?!.*[A-Za-z0-9]{24})[A-Za-z_][A-Za-z0-9_]*"


@attrs.frozen(eq=False, repr=False)
class OwnEndpoint:
    """An ``[endpoints.NAME]`` table: the preset named `vendor`, with the file's changes."""

    vendor: str
    preset: Preset
    base_url: str | None = attrs.field(default=None, repr=False)
    #: The file has a key_env for it.
    names_key: bool = False
    bearer_variable: str | None = None
    defaults: Options = attrs.Factory(Options)


@attrs.frozen(eq=False, repr=False)
class PoolAlias:
    models: tuple[str, ...]
    #: Keywords for `Pool`.
    settings: Mapping[str, Any]


@attrs.frozen(eq=False, repr=False, kw_only=True)
class McpConfig:
    """An ``[mcp.NAME]`` table: a `command` with `env`, or a `url` with a key or a login."""

    command: tuple[str, ...] = attrs.field(default=(), converter=tuple, repr=False)
    url: str | None = attrs.field(default=None, repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    key_env: str | None = None
    timeout: float = 60.0
    client_id: str | None = None
    client_secret_env: str | None = None
    issuer: str | None = None
    scope: str | None = None
    redirect_uri: str | None = None

    @property
    def has_key(self) -> bool:
        return bool(self.key_env) or "authorization" in map(str.lower, self.headers)


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Config:
    """The whole file. Names are in lower case, except the model in a key of `models`."""

    default: str | None = None
    aliases: dict[str, str] = attrs.Factory(dict)
    pools: dict[str, PoolAlias] = attrs.Factory(dict)
    endpoints: dict[str, OwnEndpoint] = attrs.Factory(dict)
    models: dict[str, Options] = attrs.Factory(dict)
    broker_models: tuple[str, ...] = ()
    mcp: dict[str, McpConfig] = attrs.Factory(dict)

    def endpoint(self, name: str) -> OwnEndpoint:
        return self.endpoints.get(name) or OwnEndpoint(name, PRESETS[name])

    def pool(self, ref: str) -> PoolAlias | None:
        return self.pools.get(self.aliases.get(ref.lower(), ref).lower())

    def members(self, ref: str) -> list[str]:
        """Return what `ref` stands for: a pool's models, an alias's one, or else itself."""
        pool = self.pool(ref)
        if pool is None:
            return [self.aliases.get(ref.lower(), ref)]
        return [
            name if "/" in name else self.aliases.get(name.lower(), name) for name in pool.models
        ]


def data_path(name: str) -> Path:
    """Return where the command keeps the file or folder `name`."""
    # What is in APPDATA follows its user to other machines. Release 0.2 kept its data there.
    earlier = _user_folder("XDG_DATA_HOME", "APPDATA", ".local/share") / name
    local = _user_folder("XDG_DATA_HOME", "LOCALAPPDATA", ".local/share") / name
    return earlier if os.path.exists(earlier) else local


def _user_folder(variable: str, on_windows: str, fallback: str) -> Path:
    """Return our folder under an XDG `variable`; never one relative to the working directory."""
    for name in (variable, on_windows) if sys.platform == "win32" else (variable,):
        if os.path.isabs(os.environ.get(name, "")):
            return Path(os.environ[name], "reasonix")
    return Path(os.path.expanduser("~"), fallback, "reasonix")


def location() -> Path:
    named = os.path.expanduser(os.environ.get("REASONIX_CONFIG", ""))
    return Path(named or _user_folder("XDG_CONFIG_HOME", "APPDATA", ".config") / "config.toml")
