"""From ``vendor/model``, or an alias, to a provider: its address, its key and its prices.

An argument wins over a variable, and that over the config file; but a region or project in the
file wins over the clouds' variables, which other programs share. What the environment and the file
hold is private: none of it goes to a ``base_url`` argument.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

import attrs

from ..checks import suggest
from ..errors import ConfigError, UnknownModelError
from ..imports import importing
from ..prices import Price
from ..providers.endpoint import Auth, Endpoint, EnvKey, Key, KeySource
from ..providers.http import HTTPProvider
from ..providers.provider import Provider
from ..transport.client import Client
from ..transport.policy import Retry, Timeouts
from ..wires.wire import Target, wire_named
from . import clouds, file, urls
from .file import Config, OwnEndpoint
from .options import Options, Trace
from .presets import BROKER, PRESETS, SOME_VENDORS

if TYPE_CHECKING:
    import requests

_OPENAI_HEADERS = {"OPENAI_ORG_ID": "OpenAI-Organization", "OPENAI_PROJECT_ID": "OpenAI-Project"}
_KEY_NAME = re.compile(r"authorization|.*key", re.IGNORECASE).fullmatch


def connect(
    ref: str,
    *,
    base_url: str | None = None,
    api_key: KeySource = None,
    session: requests.Session | None = None,
    headers: Mapping[str, str] | None = None,
    retry: Retry = Retry(),  # noqa: B008
    timeouts: Timeouts = Timeouts(),  # noqa: B008
    bearer: KeySource = None,
    region: str | None = None,
    project: str | None = None,
    price: Price | None = None,
    context_window: int | None = None,
    trace: Trace = None,
    reconnect: float | None = None,
) -> Provider:
    """Return a provider for ``"vendor/model"``, or for an alias from the config file.

    Nothing is sent yet. ``api_key`` is a string, or a function that is asked before each request.
    Without it the key comes from the vendor's variable, but never for a ``base_url`` given here.
    ``bearer`` takes its place, and is sent as ``Authorization: Bearer`` to any vendor.
    The adapters, proxies and certificates of ``session`` apply; it is neither changed nor closed.

    ``region`` is for Bedrock and Vertex, and ``project`` for Vertex. At Azure, ``region="global"``
    says that the deployment has the global prices. ``price`` and ``context_window`` replace the
    catalog's. ``trace`` is a file that each attempt is appended to; ``False`` overrules
    ``REASONIX_TRACE`` and the config file. ``reconnect`` is how many seconds a broker holds a
    stream whose link has dropped.
    """
    options = Options(
        base_url=base_url,
        api_key=api_key,
        bearer=bearer,
        session=session,
        headers=headers,
        retry=retry,
        timeouts=timeouts,
        region=region,
        project=project,
        price=price,
        context_window=context_window,
        trace=trace,
        reconnect=reconnect,
    )
    return resolve(ref, options, load_config(), os.environ)


def load_config() -> Config:
    """Return what the user's config file holds. Only the one in the usual place may be missing."""
    path = file.location()
    if not os.environ.get("REASONIX_CONFIG") and not (path.is_absolute() and os.path.exists(path)):
        return Config()
    with importing:
        from . import parser

    return parser.read(path)


def resolve(ref: str, options: Options, config: Config, environ: Mapping[str, str]) -> Provider:
    """Do as `connect` does, with this config and these variables in place of the user's."""
    if not isinstance(ref, str):
        raise ConfigError(f"a model is named by a string, not {type(ref).__name__}")
    ref = ref.strip()
    members = [_split(member, config) for member in config.members(ref)]
    pool = config.pool(ref)
    if pool is None:
        return _provider(*members[0], options, config, environ)

    with importing:
        from ..routing.pool import Pool

    names = [name for name, _ in members]
    shares = _member_options(ref, names, options, config)
    providers = [_provider(*each, share, config, environ) for each, share in zip(members, shares)]
    return Pool(providers, **pool.settings)


def _member_options(ref: str, names: list[str], options: Options, config: Config) -> list[Options]:
    """Return what each member of a pool gets of `options`."""
    if len(set(names)) > 1 and options.base_url is None:
        for secret in ("api_key", "bearer", "headers"):
            if getattr(options, secret):
                raise ConfigError(
                    f"{ref} is a pool of several vendors, and {secret} would go to them all. "
                    "Give each its own in the config file."
                )
    presets = [config.endpoint(name).preset for name in names]
    # An option that no member takes stays, so that the first one reports it.
    taken = {option for preset in presets for option in preset.options}
    shares = []
    for preset in presets:
        without: dict[str, Any] = dict.fromkeys(taken.difference(preset.options))
        shares.append(attrs.evolve(options, **without))
    return shares


def _split(ref: str, config: Config) -> tuple[str, str]:
    vendor, _, model = ref.partition("/")
    vendor, known = vendor.lower(), {**PRESETS, **config.endpoints}
    if not model.isprintable():
        raise UnknownModelError(f"the name {ref!a:.80} has a character that cannot be printed")
    if vendor in known and model:
        return vendor, model
    if vendor in known:
        raise UnknownModelError(
            f"name a model: {vendor}/MODEL. `reasonix models {vendor}` lists them."
        )
    if model:
        raise UnknownModelError(f"there is no vendor {vendor!r}. {suggest(vendor, known)}")
    if vendor in config.aliases:
        raise UnknownModelError(
            f"an alias cannot stand for another: in {file.location()}, "
            f"write vendor/model in place of {ref!r}"
        )
    names = [*config.aliases, *config.pools]
    aliases = f" Or did you mean an alias? {suggest(ref, names)}" if names else ""
    raise UnknownModelError(
        f"{ref!r} names no vendor: write vendor/model, as in openai/gpt-6-luna.{aliases}"
    )


def _provider(
    name: str, model: str, given: Options, config: Config, environ: Mapping[str, str]
) -> Provider:
    own, ref = config.endpoint(name), f"{name}/{model}"
    for option, takers in SOME_VENDORS.items():
        if getattr(given, option) is not None and option not in own.preset.options:
            raise ConfigError(f"{option} is for {takers}, not for {name}")
    options = given.over(config.models.get(ref, Options())).over(own.defaults)
    trace = _trace(given, options, environ)
    client = Client(options.retry, options.timeouts, options.session, trace=trace)
    typed = _configured_url(name, own, environ) if given.base_url is None else given.base_url
    preset = own.preset

    if preset.wire == BROKER:
        with importing:
            from ..providers.remote import RemoteProvider

        base, query = urls.normalise(typed or "", preset.url, "v1", "/stream")
        headers = _headers(name, own, options, base, environ)
        auth = _auth(own, options, "Authorization", base, [])
        return RemoteProvider(
            model,
            Endpoint(ref, base, query, auth, headers),
            client,
            price=options.price,
            context_window=options.context_window,
            reconnect=options.reconnect,
        )

    wire, base, query = _address(own, model, typed, options, environ)
    at_home = urls.host_of(base) == urls.host_of(preset.url) or clouds.is_own(own.vendor, base)
    quirks = preset.quirks if at_home else preset.elsewhere or preset.quirks
    headers = {**wire.headers, **_headers(name, own, options, base, environ)}
    fields = [*headers, *dict(parse_qsl(query))]
    auth = _auth(own, options, quirks.key_header or wire.key_header, base, fields)
    return HTTPProvider(
        wire,
        Target(name, model, quirks),
        Endpoint(ref, base, query, auth, headers),
        client,
        price=options.price,
        context_window=options.context_window,
        catalog=clouds.price_list(own.vendor, base, options.region) if at_home else None,
        service=own.vendor,
    )


def _trace(given: Options, options: Options, environ: Mapping[str, str]) -> str | None:
    path = given.trace
    if path is None:
        path = environ.get("REASONIX_TRACE", "").strip() or options.trace
    return os.path.abspath(os.path.expanduser(path)) if path else None


def _address(
    own: OwnEndpoint, model: str, typed: str | None, options: Options, environ: Mapping[str, str]
) -> clouds.Address:
    if own.vendor == "bedrock":
        return clouds.bedrock(typed, options, environ)
    if own.vendor == "vertex":
        has_bearer = options.bearer is not None or own.bearer_variable
        keyed = bool(options.api_key or (_has_env_key(own, options) and not has_bearer))
        return clouds.vertex(model, typed, options, environ, keyed)
    wire = wire_named(own.preset.wire)
    route = wire.path.format(model=model.removeprefix("models/"))
    return clouds.Address(wire, *urls.normalise(typed or "", own.preset.url, wire.version, route))


def _configured_url(name: str, own: OwnEndpoint, environ: Mapping[str, str]) -> str | None:
    """Return None for a cloud whose address follows from its region."""
    preset = own.preset
    variable = re.sub(r"\W", "_", name).upper() + "_BASE_URL"
    ollama_host = environ.get("OLLAMA_HOST", "").strip() if own.vendor == "ollama" else ""
    candidates = [
        environ.get(variable),
        own.base_url,
        *map(environ.get, preset.url_variables),
        ollama_host and urls.ollama_url(ollama_host),
        preset.url if urls.host_of(preset.url) else None,
    ]
    url = next((url for url in candidates if url and url.strip()), None)
    if url is None and own.vendor not in ("bedrock", "vertex"):
        raise ConfigError(f"{name} has no fixed address: set {variable}, or pass base_url")
    return url


def _headers(
    name: str, own: OwnEndpoint, options: Options, base_url: str, environ: Mapping[str, str]
) -> dict[str, str]:
    headers = {}
    if own.vendor in ("openai", "openai-responses"):
        at_home = urls.host_of(base_url) == urls.host_of(own.preset.url)
        if at_home or (name == own.vendor and options.base_url is None):
            found = {to: environ.get(variable, "") for variable, to in _OPENAI_HEADERS.items()}
            headers = {header: value for header, value in found.items() if value.strip()}
    if options.base_url is None:
        headers |= own.preset.headers
    return {**headers, **(options.headers or {})}


def _has_env_key(own: OwnEndpoint, options: Options) -> bool:
    variables = own.preset.key_variables if options.base_url is None else ()
    return bool(variables and EnvKey(*variables, required=False)())


def _auth(
    own: OwnEndpoint, options: Options, header: str, base_url: str, fields: list[str]
) -> Auth:
    """`fields` are the names in the headers and the query, where a caller may have put a key."""
    timeouts, variables = options.timeouts, own.preset.key_variables
    token_timeout = min(timeouts.idle or math.inf, timeouts.total or math.inf)
    if callable(options.bearer) and not isinstance(options.bearer, EnvKey):
        with importing:
            from ..providers.cloud_auth import BearerFunction

        return BearerFunction(options.bearer, token_timeout)
    if options.bearer is not None:
        return Key(options.bearer, argument="bearer")
    if options.api_key is not None:
        return Key(options.api_key, header)
    from_file = options.base_url is None
    if from_file and own.bearer_variable:
        return Key(EnvKey(own.bearer_variable))
    keyed = _has_env_key(own, options) or (from_file and own.names_key)
    if clouds.is_own(own.vendor, base_url) and not keyed and not any(map(_KEY_NAME, fields)):
        otherwise = f"set {variables[0]}" if variables and from_file else "pass api_key or bearer"
        return clouds.own_auth(own.vendor, base_url, token_timeout, otherwise)
    if from_file and variables:
        return Key(EnvKey(*variables, required=own.preset.needs_key), header)
    return Key(None, header)
