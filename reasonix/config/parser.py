"""Reading the config file's TOML, and checking each field. Without a file, this is not imported."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from .. import textfile
from ..checks import check_number, suggest
from ..errors import ConfigError
from ..prices import Price
from . import urls
from .file import VARIABLE, Config, McpConfig, OwnEndpoint, PoolAlias
from .options import Options
from .presets import PRESETS, SOME_VENDORS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSIONS = ("1", "2", "3")

_PRESETS_SINCE_2 = ("bedrock", "vertex", "voyage")
_NUMBER = (int, float)
_AMOUNT = (int, float, str)
_TOP = {"version": object, "default": str, "aliases": dict, "endpoints": dict, "broker": dict}
_TOP |= {"models": dict, "mcp": dict}
_MODEL = {"price": dict, "context_window": int}
_OPTIONS = {**_MODEL, "region": str, "project": str, "trace": str, "reconnect": _NUMBER}
_ENDPOINT = {"vendor": str, "base_url": str, "key_env": str, "bearer_env": str, "headers": dict}
_PRICE = dict.fromkeys(("input", "output", "cached", "cache_write", "search"), _AMOUNT)
_POOL = {"models": list, "balance": bool, "cooldown": _NUMBER, "hedge": _NUMBER}
_BROKER = {"models": list}
_MCP: dict[str, Any] = {"command": list, "url": str, "env": dict, "headers": dict, "key_env": str}
_LOGIN = dict.fromkeys(("client_id", "client_secret_env", "issuer", "scope", "redirect_uri"), str)
_MCP |= {"timeout": _NUMBER, **_LOGIN}
_KINDS = {str: "a string", dict: "a table", list: "a list", bool: "true or false"}
_KINDS |= {int: "a whole number"}


def read(path: Path) -> Config:
    text = textfile.read(path).replace("\xa0", " ")  # As web pages have their spaces.
    try:
        return _config(tomllib.loads(text), path.parent)
    except (ValueError, RecursionError) as error:
        why = str(error)
    raise ConfigError(f"{path}: {why}")


def _config(data: dict[str, Any], folder: Path) -> Config:
    version = str(data.get("version", 1))
    if version not in VERSIONS:
        raise ValueError(f"version is {version:.20}, and this release reads versions 1 to 3")
    top = _table(data, "", _TOP)
    for section in ("aliases", "endpoints", "mcp"):
        names = [name.lower() for name in top.get(section, {})]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{section}.{twice[0]} is given twice, in different letter case")
    served = _table(top.get("broker", {}), "broker.", _BROKER).get("models", [])
    aliases = {name.lower(): value for name, value in top.get("aliases", {}).items()}
    config = Config(
        default=top.get("default"),
        aliases={name: ref.strip() for name, ref in aliases.items() if isinstance(ref, str)},
        pools={name: _pool(name, ref) for name, ref in aliases.items() if not isinstance(ref, str)},
        endpoints={
            name.lower(): _endpoint(name, table, version, folder)
            for name, table in top.get("endpoints", {}).items()
        },
        broker_models=_words(served, "broker.models"),
        mcp={name.lower(): _mcp(name, table) for name, table in top.get("mcp", {}).items()},
    )
    for name in config.pools:
        if inner := [ref for ref in config.members(name) if "/" not in ref and config.pool(ref)]:
            raise ValueError(f"aliases.{name}: {inner[0]} is a pool too. List its models instead.")
    for ref, table in top.get("models", {}).items():
        vendor, _, model = ref.strip().partition("/")
        if not model or vendor.lower() not in {**PRESETS, **config.endpoints}:
            raise ValueError(
                f'models.{ref} must name a vendor and a model: [models."vendor/model"]'
            )
        where = f'models."{ref}"'
        options = _options(_table(table, f"{where}.", _MODEL), where, folder)
        config.models[f"{vendor.lower()}/{model}"] = options
    return config


def _pool(name: str, data: Any) -> PoolAlias:
    where = f"aliases.{name}"
    if not isinstance(data, (list, dict)):
        raise ValueError(f"{where} must be a string, or a list of them")
    table = _table(data, f"{where}.", _POOL) if isinstance(data, dict) else {"models": data}
    models = tuple(ref.strip() for ref in _words(table.pop("models", []), where))
    if not models:
        raise ValueError(f"{where} needs at least one model")
    with _within(where):
        for setting in ("cooldown", "hedge"):
            check_number(setting, table.get(setting, 0))
    return PoolAlias(models, table)


def _endpoint(name: str, data: Any, version: str, folder: Path) -> OwnEndpoint:
    where, own_name = f"endpoints.{name}", name.lower()
    if not isinstance(data, dict) or "/" in name:
        raise ValueError(f"{where} must be a table, with no slash in its name")
    table = _table(data, f"{where}.", _ENDPOINT | _OPTIONS)
    known = own_name in PRESETS
    if version == "1" and own_name in _PRESETS_SINCE_2 and "base_url" in table:
        known = "region" in table or "project" in table
    vendor = table.get("vendor", name if known else "openai").lower()
    if vendor not in PRESETS:
        raise ValueError(
            f"{where}.vendor: there is no vendor {vendor!r}. {suggest(vendor, PRESETS)}"
        )
    if not (known or "vendor" in table or "base_url" in table):
        raise ValueError(f"{where} needs a base_url or a vendor")
    for option in SOME_VENDORS:
        if option in table and option not in PRESETS[vendor].options:
            raise ValueError(f"{where}.{option}: the vendor {vendor} has none")
    if "key_env" in table and "bearer_env" in table:
        raise ValueError(f"{where} takes key_env or bearer_env, not both")
    with _within(f"{where}.base_url"):
        urls.split(table.get("base_url", "localhost"))
    headers = _strings(table.get("headers", {}), f"{where}.headers")
    preset = attrs.evolve(PRESETS[vendor], headers=headers)
    if "key_env" in table:
        preset = attrs.evolve(preset, key_variables=(table["key_env"],), needs_key=True)
    elif "base_url" in table and vendor != own_name:  # The vendor's key is not for this host.
        preset = attrs.evolve(preset, key_variables=())
    return OwnEndpoint(
        vendor,
        preset,
        table.get("base_url"),
        "key_env" in table,
        table.get("bearer_env"),
        _options(table, where, folder),
    )


def _options(table: dict[str, Any], where: str, folder: Path) -> Options:
    values = {name: table[name] for name in _OPTIONS if name in table}
    if values.get("trace"):
        values["trace"] = folder.absolute() / os.path.expanduser(values["trace"])
    rates = _table(values.get("price", {}), f"{where}.price.", _PRICE)
    if "price" in values and not {"input", "output"} <= rates.keys():
        raise ValueError(f"{where}.price needs input and output, in dollars for a million tokens")
    with _within(where):
        return Options(**{**values, "price": Price(**rates) if rates else None})


def _mcp(name: str, data: Any) -> McpConfig:
    where = f"mcp.{name}"
    table = _table(data, f"{where}.", _MCP)
    if bool(table.get("command")) == bool(table.get("url")):
        raise ValueError(f"{where} needs either a command or a url")
    only_with = {**dict.fromkeys(("headers", "key_env", *_LOGIN), "url"), "env": "command"}
    for field, needs in only_with.items():
        if field in table and not table.get(needs):
            raise ValueError(f"{where}.{field} is for a server with a {needs}")
    _words(table.get("command", []), f"{where}.command")
    for field in ("env", "headers"):
        _strings(table.get(field, {}), f"{where}.{field}")
    with _within(where):
        check_number("timeout", table.get("timeout", 1), zero=False)
    entry = McpConfig(**table)
    for field in filter(table.__contains__, _LOGIN):
        if entry.has_key:
            raise ValueError(f"{where}.{field} is for a login, but this server is given a key")
        if not table[field]:
            raise ValueError(f"{where}.{field} is empty")
    if entry.client_secret_env and not (entry.client_id and entry.issuer):
        raise ValueError(
            f"{where}.client_secret_env needs client_id, and issuer: the URL of the authorization "
            "server that gave the secret, and the only one to get it"
        )
    return entry


@contextlib.contextmanager
def _within(where: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ValueError(f"{where}: {error}") from None


def _table(data: Any, where: str, kinds: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise ValueError(f"{where.rstrip('.')} must be a table")
    table = {}
    for typed, value in data.items():
        name = typed.lower().replace("-", "_")
        if name in ("key", "api_key", "token", "bearer", "client_secret"):
            instead = f"{name}_env" if f"{name}_env" in kinds else "key_env"
            raise ValueError(f"{where}{typed}: keys stay out of this file. Set {instead} instead.")
        if name in table:
            raise ValueError(f"{where}{name} is given twice, in different spellings")
        if name not in kinds:
            raise ValueError(f"{where}{typed} is not a field. {suggest(name, kinds)}")
        if not isinstance(value, kinds[name]):
            raise ValueError(f"{where}{typed} must be {_KINDS.get(kinds[name], 'a number')}")
        table[name] = value.strip() if isinstance(value, str) else value
        if name.endswith("_env") and not re.fullmatch(VARIABLE, table[name]):
            raise ValueError(f"{where}{name} must be the name of a variable, not the key itself")
    return table


def _words(values: list[Any], where: str) -> tuple[str, ...]:
    return tuple(_strings(dict(enumerate(values)), where).values())


def _strings(table: dict[Any, Any], where: str) -> dict[str, str]:
    for name, value in table.items():
        if not isinstance(value, str):
            raise ValueError(f"{where}.{name} must be a string")
    return table
