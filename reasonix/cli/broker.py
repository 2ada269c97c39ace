"""reasonix broker"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import logging
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator

from ..broker import Broker
from ..broker.limits import Limits
from ..broker.stores import Charge, Store, open_store
from ..broker.tokens import Token, mint
from ..checks import check_count, check_number
from ..config import file
from ..errors import ConfigError
from . import options
from .terminal import note, print_table

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    serve = _action(actions, "serve", _serve, "serve models until SIGTERM or Ctrl-C")
    serve.add_argument(
        "-m",
        "--model",
        metavar="[NAME=]MODEL",
        action="append",
        help="a model to serve; repeatable",
    )
    options.add_server_flags(serve)
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=int, default=8765, help="default: %(default)s")
    serve.add_argument("--cert", metavar="PEM", help="serve HTTPS with this certificate")
    serve.add_argument("--key", metavar="PEM", help="the certificate's private key")
    serve.add_argument("--insecure", action="store_true", help="allow plain HTTP off loopback")
    serve.add_argument(
        "--allow-extra", metavar="FIELD", action="append", default=[], help="let clients set it"
    )
    serve.add_argument(
        "--grace", metavar="SECONDS", type=float, default=30, help="for streams to end; default: 30"
    )

    tokens = actions.add_parser("token", help="add, list or revoke tokens")
    verbs = tokens.add_subparsers(metavar="VERB", required=True)
    add = _action(verbs, "add", _add, "make a token, and print it once")
    add.add_argument("name", help="what logs and reports call it")
    add.add_argument(
        "-m", "--model", action="append", default=[], help="allow only these; * matches; repeatable"
    )
    add.add_argument("--expires", metavar="WHEN", help="such as 12h, 30d or 2030-01-31 (UTC)")
    add.add_argument("--per-minute", metavar="N", type=int, help="requests in any 60 seconds")
    add.add_argument("--streams", metavar="N", type=int, help="streams at once")
    add.add_argument("--budget", metavar="N", type=int, help="model tokens, input and output")
    _action(verbs, "list", _list, "show the tokens")
    _action(verbs, "revoke", _revoke, "refuse a token from now on").add_argument("name")
    _action(actions, "usage", _usage, "report usage by day, token and model")


def run(args: argparse.Namespace) -> int:
    where = args.store or os.environ.get("REASONIX_BROKER_STORE")
    if not where:
        folder = file.user_folder("XDG_DATA_HOME", ".local/share")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        where = str(folder / "broker.db")
    elif "://" not in where and args.action not in (_serve, _add) and not os.path.exists(where):
        raise ConfigError(f"there is no store at {where}")
    args.store = where
    with contextlib.closing(open_store(where)) as store:
        args.action(args, store)
    return 0


def _action(
    choices: argparse._SubParsersAction[argparse.ArgumentParser],
    name: str,
    action: Callable[[argparse.Namespace, Store], None],
    summary: str,
) -> argparse.ArgumentParser:
    parser = choices.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
    )
    parser.add_argument("--store", help="an SQLite path or a redis:// URL")
    parser.set_defaults(action=action)
    return parser


def _serve(args: argparse.Namespace, store: Store) -> None:
    check_number("--grace", args.grace)
    models = {}
    for entry in args.model or file.load().broker_models:
        name, _, ref = (part.strip() for part in entry.partition("="))
        models[name] = options.provider_from(args, ref or name)
    if not models:
        raise ConfigError(f"name models with -m, or under [broker] in {file.location()}")
    master = os.environ.get("REASONIX_BROKER_TOKEN", "").strip() or None
    _raise_file_limit()
    # Each thread that waits for the GIL wakes once in this interval. At the usual 5 ms, a burst of
    # some hundred streams spends both cores on that, and never catches up.
    sys.setswitchinterval(0.1)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("reasonix.broker").setLevel(logging.INFO)
    chosen = ("store", "host", "port", "cert", "key", "insecure", "allow_extra")
    with contextlib.ExitStack() as stack:
        with _catching(signal.SIGTERM, signal.SIGINT) as caught:
            broker = Broker(models, token=master, **{name: getattr(args, name) for name in chosen})
            stack.enter_context(broker)
            if master is None and not store.tokens():
                _issue(store, *mint("default"))
            note(f"serving {', '.join(models)} at {broker.url}")
            while not caught:
                time.sleep(0.1)
        note(f"stopping; streams have {args.grace:g} s to finish")  # Another signal ends the wait.
        broker.close(args.grace)
    if caught[0] == signal.SIGINT:
        raise KeyboardInterrupt


@contextlib.contextmanager
def _catching(*numbers: int) -> Iterator[list[int]]:
    caught: list[int] = []
    before = [signal.signal(number, lambda got, _: caught.append(got)) for number in numbers]
    try:
        yield caught
    finally:
        for number, handler in zip(numbers, before):
            signal.signal(number, handler)


def _raise_file_limit() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 4 * Limits().connections  # A stream takes three.
        if 0 <= soft < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(
                    resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard)
                )


def _add(args: argparse.Namespace, store: Store) -> None:
    bounds = {name: getattr(args, name) for name in ("per_minute", "streams", "budget")}
    for name, bound in bounds.items():
        if bound is not None:
            check_count(f"--{name.replace('_', '-')}", bound)
    expires = None if args.expires is None else _moment(args.expires)
    _issue(store, *mint(args.name, models=args.model, expires=expires, **bounds))


def _issue(store: Store, secret: str, token: Token) -> None:
    if not store.add(token):
        raise ConfigError(f"there is a token named {token.name} already. Revoke it first.")
    note(f"this is the token {token.name}. It is stored hashed, and will not be shown again.")
    print(secret, flush=True)


def _moment(text: str) -> float:
    if span := re.fullmatch(r"(\d{1,6})([smhd])", text.lower()):
        return time.time() + int(span[1]) * _UNITS[span[2]]
    try:
        moment = datetime.datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        raise ConfigError("--expires takes a span such as 30d, or a date as YYYY-MM-DD") from None
    stamp = moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc).timestamp()
    if stamp <= time.time():
        raise ConfigError(f"--expires {text} is in the past")
    return stamp


def _list(args: argparse.Namespace, store: Store) -> None:
    rows: list[tuple[object, ...]] = [
        ("name", "state", "models", "expires", "per_minute", "streams", "budget", "spent")
    ]
    for token in sorted(store.tokens(), key=lambda token: (token.name, token.revoked)):
        state = "revoked" if token.revoked else "expired" if token.expired else "active"
        expires = token.expires and time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(token.expires))
        bounds = (
            bound or "-" for bound in (expires, token.per_minute, token.streams, token.budget)
        )
        rows.append((token.name, state, ",".join(token.models) or "*", *bounds, token.spent))
    print_table(rows)


def _revoke(args: argparse.Namespace, store: Store) -> None:
    if not store.revoke(args.name):
        raise ConfigError("no active token has this name. `reasonix broker token list` shows them.")


def _usage(args: argparse.Namespace, store: Store) -> None:
    print_table([Charge._fields, *sorted(store.usage())])
