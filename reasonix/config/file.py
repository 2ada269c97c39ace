"""The TOML config file: own endpoints, aliases, a default model and the broker's models."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any

import attrs

from ..checks import suggest
from ..errors import ConfigError
from ..formats import textfile
from . import urls
from .presets import PRESETS, Preset

VERSION = 1
#: What a variable's name looks like. A long run of letters and digits is a key, typed by mistake.
VARIABLE = r"(?!.*[A-Za-z0-9]{24})[A-Za-z_][A-Za-z0-9_]*"

_TOP = {"version": object, "default": str, "aliases": dict, "endpoints": dict, "broker": dict}
_ENDPOINT = {"vendor": str, "base_url": str, "key_env": str, "headers": dict}
_BROKER = {"models": list}
_KINDS = {str: "a string", dict: "a table", list: "a list"}


@attrs.frozen
class OwnEndpoint:
    preset: Preset
    base_url: str | None = attrs.field(repr=False)


@attrs.frozen
class Config:
    default: str | None = None
    aliases: dict[str, str] = attrs.Factory(dict)
    endpoints: dict[str, OwnEndpoint] = attrs.Factory(dict)
    broker_models: tuple[str, ...] = ()


def user_folder(variable: str, fallback: str) -> Path:
    """Return our folder under an XDG `variable`; never one relative to the working directory."""
    for name in (variable, "APPDATA") if sys.platform == "win32" else (variable,):
        if os.path.isabs(os.environ.get(name, "")):
            return Path(os.environ[name], "reasonix")
    return Path(os.path.expanduser("~"), fallback, "reasonix")


def location() -> Path:
    named = os.path.expanduser(os.environ.get("REASONIX_CONFIG", ""))
    return Path(named) if named else user_folder("XDG_CONFIG_HOME", ".config") / "config.toml"


def load() -> Config:
    path = location()
    if not os.environ.get("REASONIX_CONFIG") and not (path.is_absolute() and os.path.exists(path)):
        return Config()
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = textfile.read(path).replace("\xa0", " ")  # As web pages have their spaces.
    try:
        return _config(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        why = str(error)
    raise ConfigError(f"{path}: {why}")


def _config(data: dict[str, Any]) -> Config:
    version = data.get("version", VERSION)
    if str(version) != str(VERSION):
        raise ValueError(f"version is {version!r:.20}, and this release reads version {VERSION}")
    top = _table(data, "", _TOP)
    aliases = _strings(top.get("aliases", {}), "aliases")
    models = _table(top.get("broker", {}), "broker.", _BROKER).get("models", [])
    _strings(dict(enumerate(models)), "broker.models")
    return Config(
        top.get("default"),
        {name.lower(): ref for name, ref in aliases.items()},
        {name.lower(): _endpoint(name, table) for name, table in top.get("endpoints", {}).items()},
        tuple(models),
    )


def _endpoint(name: str, data: Any) -> OwnEndpoint:
    where = f"endpoints.{name}"
    if not isinstance(data, dict) or "/" in name:
        raise ValueError(f"{where} must be a table, with no slash in its name")
    table = _table(data, f"{where}.", _ENDPOINT)
    known = name.lower() in PRESETS
    vendor = table.get("vendor", name if known else "openai").lower()
    if vendor not in PRESETS:
        raise ValueError(
            f"{where}.vendor: there is no vendor {vendor!r}. {suggest(vendor, PRESETS)}"
        )
    if not (known or "vendor" in table or "base_url" in table):
        raise ValueError(f"{where} needs a base_url or a vendor")
    try:
        urls.split(table.get("base_url", "localhost"))
    except ConfigError as error:
        raise ValueError(f"{where}.base_url: {error}") from None
    headers = _strings(table.get("headers", {}), f"{where}.headers")
    preset = attrs.evolve(PRESETS[vendor], headers=headers)
    if "key_env" in table:
        if not re.fullmatch(VARIABLE, table["key_env"]):
            raise ValueError(f"{where}.key_env must be the name of a variable, not the key itself")
        preset = attrs.evolve(preset, key_variables=(table["key_env"],), needs_key=True)
    elif "base_url" in table and vendor != name.lower():  # The vendor's key is not for this host.
        preset = attrs.evolve(preset, key_variables=())
    return OwnEndpoint(preset, table.get("base_url"))


def _table(data: dict[str, Any], where: str, kinds: dict[str, Any]) -> dict[str, Any]:
    table = {}
    for typed, value in data.items():
        name = typed.lower().replace("-", "_")
        if name in ("key", "api_key", "token"):
            raise ValueError(f"{where}{typed}: keys stay out of this file. Set key_env instead.")
        if name not in kinds:
            raise ValueError(f"{where}{typed} is not a field. {suggest(name, kinds)}")
        if not isinstance(value, kinds[name]):
            raise ValueError(f"{where}{typed} must be {_KINDS[kinds[name]]}")
        table[name] = value.strip() if isinstance(value, str) else value
    return table


def _strings(table: dict[Any, Any], where: str) -> dict[str, str]:
    for name, value in table.items():
        if not isinstance(value, str):
            raise ValueError(f"{where}.{name} must be a string")
    return table
