"""``reasonix models``: the known vendors, or one vendor's models and their prices."""

from __future__ import annotations

import argparse

from .. import catalog
from ..config import file
from ..config.connect import load_config
from ..config.presets import PRESETS
from ..errors import ConfigError, UnknownModelError
from ..prices import Price
from . import options
from .terminal import harmless, note, print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("vendor", nargs="?", help="a vendor, or an endpoint from the config file")
    parser.add_argument("-m", "--model", help="ask this model's server instead")
    options.add_server_flags(parser, streams=False)
    parser.add_argument("--prices", action="store_true", help="also show prices and windows")


def run(args: argparse.Namespace) -> int:
    config = load_config()
    ref = args.vendor or args.model or config.default
    if not ref:
        _list_vendors(config)
        return 0
    vendor = config.members(ref)[0].partition("/")[0]
    if args.prices:
        _list_prices(args, vendor)
    else:
        for name in _names(args, vendor):
            print(harmless(f"{vendor}/{name}"))
    return 0


def _names(args: argparse.Namespace, vendor: str) -> list[str]:
    """Ask a vendor's server for the names of its models."""
    with options.provider_from(args, f"{vendor}/models") as provider:  # Any name will do.
        return provider.models()


def _list_vendors(config: file.Config) -> None:
    rows = [("vendor", "key")]
    for vendor in {**PRESETS, **config.endpoints}:
        preset = config.endpoint(vendor).preset
        if found := options.keys_found(preset):
            rows.append((vendor, f"found in {found[0]}"))
        elif preset.key_variables:
            optional = "" if preset.needs_key else "optional: "
            rows.append((vendor, f"{optional}set {preset.key_variables[0]}"))
        else:
            rows.append((vendor, "none is sent"))
    print_table(rows)
    note("`reasonix models VENDOR` lists a vendor's models")


def _list_prices(args: argparse.Namespace, vendor: str) -> None:
    rows: list[tuple[object, ...]] = [
        ("model", "input", "output", "cached", "window", "max_output")
    ]
    try:
        names = _names(args, vendor)
    except ConfigError as error:  # With no key, the catalog still knows the vendor's prices.
        listed = [] if args.base_url else catalog.listed(vendor.lower())
        if not listed or isinstance(error, UnknownModelError):
            raise
        note(f"{error}. These are the catalog's models; the vendor may have retired some.")
        rows += [
            _row(f"{vendor}/{e.name}", e.price, e.context_window, e.max_output) for e in listed
        ]
    else:
        for name in names:
            with options.provider_from(args, f"{vendor}/{name}") as model:
                entry = catalog.lookup(vendor.lower(), name)
                limit = entry.max_output if entry and model.price else None
                rows.append(_row(model.name, model.price, model.context_window, limit))
    print_table(rows)
    note(f"US dollars for a million tokens. The catalog is of {catalog.date()}.")


def _row(name: str, price: Price | None, *limits: int | None) -> tuple[object, ...]:
    rates = (price.input, price.output, price.cached) if price else (None,) * 3
    shown = ("-" if rate is None else f"{float(rate):.6g}" for rate in rates)
    return (name, *shown, *(limit or "-" for limit in limits))
