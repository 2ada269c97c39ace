"""From ``vendor/model``, or an alias, to a provider."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

from ..checks import suggest
from ..errors import ConfigError, UnknownModelError
from ..imports import importing
from ..prices import Price
from ..providers.auth import KeySource
from ..providers.provider import Provider
from ..transport.policy import Retry, Timeouts
from . import file
from .options import Options, Trace
from .presets import PRESETS
from .vendors import provider_for

if TYPE_CHECKING:
    import requests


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

    ``region`` is for Bedrock and Vertex, and ``project`` for Vertex. ``price`` and
    ``context_window`` replace the catalog's. ``trace`` is a file that each attempt is appended to;
    ``False`` overrules ``REASONIX_TRACE`` and the config file. ``reconnect`` is how many seconds a
    broker holds a stream whose link has dropped.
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
    return resolve(ref, options, file.load(), os.environ)


def resolve(
    ref: str, options: Options, config: file.Config, environ: Mapping[str, str]
) -> Provider:
    """Do as `connect` does, with this config and these variables in place of the user's."""
    if not isinstance(ref, str):
        raise ConfigError(f"a model is named by a string, not {type(ref).__name__}")
    ref = ref.strip()
    members = [_split(member, config) for member in config.members(ref)]
    pool = config.pool(ref)
    if pool is None:
        return provider_for(*members[0], options, config, environ)

    with importing:
        from ..routing.pool import Pool

    names = [name for name, _ in members]
    shares = _shares(ref, names, options, config)
    providers = [
        provider_for(*each, share, config, environ) for each, share in zip(members, shares)
    ]
    return Pool(providers, **pool.settings)


def _shares(ref: str, names: list[str], options: Options, config: file.Config) -> list[Options]:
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


def _split(ref: str, config: file.Config) -> tuple[str, str]:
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
