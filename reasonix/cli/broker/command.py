"""reasonix broker"""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator

from ...broker import Broker
from ...broker.limits import Limits
from ...broker.stores import Store, open_store
from ...broker.tokens import mint
from ...checks import check_number
from ...config import file
from ...errors import ConfigError
from ...providers.provider import Provider
from ...routing.pool import Pool
from .. import options
from ..terminal import note
from . import tokens, usage


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    serve = _action(actions, "serve", _serve, "serve models until SIGTERM or Ctrl-C")
    serve.add_argument(
        "-m",
        "--model",
        metavar="[NAME=]MODEL",
        action="append",
        help="a model to serve; repeatable, and a name given twice is a pool",
    )
    options.add_server_flags(serve, traces=False)
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=int, default=8765, help="default: %(default)s")
    serve.add_argument("--cert", metavar="PEM", help="serve HTTPS with this certificate")
    serve.add_argument("--key", metavar="PEM", help="the certificate's private key")
    serve.add_argument("--insecure", action="store_true", help="allow plain HTTP off loopback")
    serve.add_argument(
        "--allow-extra", metavar="FIELD", action="append", default=[], help="let clients set it"
    )
    serve.add_argument(
        "--allow-origin",
        metavar="ORIGIN",
        dest="allow_origins",
        action="append",
        default=[],
        help="let its web pages call the broker",
    )
    serve.add_argument(
        "--max-reconnect",
        metavar="SECONDS",
        type=float,
        default=60,
        help="the longest hold of a dropped stream; default: 60",
    )
    serve.add_argument(
        "--grace", metavar="SECONDS", type=float, default=30, help="for streams to end; default: 30"
    )

    token = actions.add_parser("token", help="add, list, change or revoke tokens")
    verbs = token.add_subparsers(metavar="VERB", required=True)
    add = _action(verbs, "add", tokens.add, "make a token, and print it once")
    tokens.add_scope_flags(add)
    _action(verbs, "list", tokens.show, "show the tokens")
    change = _action(verbs, "set", tokens.change, "change its limits; none removes one")
    tokens.add_scope_flags(change)
    change.add_argument(
        "--no-metrics", dest="metrics", action="store_const", const=False, help="undo --metrics"
    )
    revoke = _action(verbs, "revoke", tokens.revoke, "refuse a token from now on")
    revoke.add_argument("name")
    report = _action(actions, "usage", usage.report, "report usage by day, token and model")
    usage.configure(report)


def run(args: argparse.Namespace) -> int:
    where = args.store or os.environ.get("REASONIX_BROKER_STORE")
    creates = args.action in (_serve, tokens.add)
    if not where:
        folder = file.user_folder("XDG_DATA_HOME", ".local/share")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        where = str(folder / "broker.db")
    elif not (creates or "://" in where or os.path.exists(where)):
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
    models = _models(args)
    master = os.environ.get("REASONIX_BROKER_TOKEN", "").strip() or None
    _raise_file_limit()
    # Each thread that waits for the GIL wakes once in this interval. At the usual 5 ms, a burst of
    # some hundred streams spends both cores on that, and never catches up.
    sys.setswitchinterval(0.1)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("reasonix.broker").setLevel(logging.INFO)
    with contextlib.ExitStack() as stack:
        with _catching(signal.SIGTERM, signal.SIGINT) as caught:
            broker = Broker(
                models,
                token=master,
                store=args.store,
                host=args.host,
                port=args.port,
                cert=args.cert,
                key=args.key,
                insecure=args.insecure,
                allow_extra=args.allow_extra,
                allow_origins=args.allow_origins,
                max_reconnect=args.max_reconnect,
            )
            stack.enter_context(broker)
            if master is None and not store.tokens():
                tokens.issue(store, *mint("default"))
            note(f"serving {', '.join(models)} at {broker.url}")
            while not caught:
                time.sleep(0.1)
        note(f"stopping; streams have {args.grace:g} s to finish")  # Another signal ends the wait.
        broker.close(args.grace)
    if caught[0] == signal.SIGINT:
        raise KeyboardInterrupt


def _models(args: argparse.Namespace) -> dict[str, Provider]:
    members: dict[str, list[Provider]] = {}
    for entry in args.model or file.load().broker_models:
        name, _, ref = (part.strip() for part in entry.partition("="))
        members.setdefault(name, []).append(options.provider_from(args, ref or name))
    if not members:
        raise ConfigError(f"name models with -m, or under [broker] in {file.location()}")
    return {name: Pool(some) if len(some) > 1 else some[0] for name, some in members.items()}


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
