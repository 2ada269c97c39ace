"""``reasonix broker serve``: the broker as a process, with its log and its signals."""

from __future__ import annotations

import argparse
import collections
import contextlib
import datetime
import functools
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator

from ..broker import Broker
from ..broker.limits import Limits
from ..broker.manage import TokenManager
from ..broker.records import log
from ..broker.stores import TokenStore
from ..checks import check_number
from ..config import file
from ..config.connect import load_config
from ..errors import ConfigError, ReasonixError
from ..providers.provider import Provider
from ..routing.pool import Pool
from . import options
from .terminal import harmless


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m",
        "--model",
        metavar="[NAME=]MODEL",
        action="append",
        help="a model to serve; repeatable, and a name given twice is a pool",
    )
    options.add_server_flags(parser, traces=False)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8765, help="default: %(default)s")
    parser.add_argument("--cert", metavar="PEM", help="serve HTTPS with this certificate")
    parser.add_argument("--key", metavar="PEM", help="the certificate's private key")
    parser.add_argument("--insecure", action="store_true", help="allow plain HTTP off loopback")
    parser.add_argument(
        "--allow-extra", metavar="FIELD", action="append", default=[], help="let clients set it"
    )
    parser.add_argument(
        "--allow-origin",
        metavar="ORIGIN",
        dest="allow_origins",
        action="append",
        default=[],
        help="let its web pages call the broker",
    )
    parser.add_argument(
        "--max-reconnect",
        metavar="SECONDS",
        type=float,
        default=60,
        help="the longest hold of a dropped stream; default: 60",
    )
    parser.add_argument(
        "--grace", metavar="SECONDS", type=float, default=30, help="for streams to end; default: 30"
    )
    parser.add_argument(
        "--log", choices=["text", "json"], type=str.lower, default="text", help="default: text"
    )


def run(args: argparse.Namespace, store: TokenStore) -> None:
    check_number("--grace", args.grace)
    models = _models(args)
    master = os.environ.get("REASONIX_BROKER_TOKEN", "").strip() or None
    _raise_file_limit()
    # Each thread that waits for the GIL wakes once in this interval. At the usual 5 ms, a burst of
    # some hundred streams spends both cores on that, and never catches up.
    sys.setswitchinterval(0.1)
    _start_log(args.log)
    # Signals are caught until the broker has closed: one that killed us would lose the charges of
    # the open streams.
    with (
        catching_signals() as signals,
        Broker(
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
        ) as broker,
    ):
        if master is None and not store.tokens():
            secret = TokenManager(store, is_command=True).add("default", {})
            log.info("this is the token default. It is stored hashed, and will not be shown again.")
            print(secret, flush=True)
        log.info("serving %s at %s", harmless(", ".join(models)), broker.url)
        signals.wait_for_stop(reload=lambda: _reload(broker, args))
        seen = len(signals.stops)
        log.info("stopping; streams have %g s to finish", args.grace)
        broker._close(args.grace, is_urgent=lambda: len(signals.stops) > seen)
    if signal.SIGINT in signals.stops:
        raise KeyboardInterrupt


def _models(args: argparse.Namespace) -> dict[str, Provider]:
    members: dict[str, list[Provider]] = {}
    for entry in args.model or load_config().broker_models:
        name, _, ref = (part.strip() for part in entry.partition("="))
        members.setdefault(name, []).append(options.provider_from(args, ref or name))
    if not members:
        raise ConfigError(f"name models with -m, or under [broker] in {file.location()}")
    return {name: Pool(some) if len(some) > 1 else some[0] for name, some in members.items()}


def _reload(broker: Broker, args: argparse.Namespace) -> None:
    try:
        models = _models(args)
        broker.reload(models)
    except Exception as error:  # noqa: BLE001  # No mistake in the file may end the open streams.
        why = str(error) if isinstance(error, (ReasonixError, OSError)) else type(error).__name__
        log.error("not reloaded, so the old config stays: %s", harmless(" ".join(why.split())))
    else:
        log.info("reloaded; serving %s", harmless(", ".join(models)))


class Signals:
    """The signals that have come. A handler only notes one, and the main thread acts on it."""

    def __init__(self) -> None:
        self.stops: list[int] = []
        self.reloads: collections.deque[int] = collections.deque(maxlen=1)

    def wait_for_stop(self, reload: Callable[[], None]) -> None:
        while not self.stops:
            time.sleep(0.1)
            if self.reloads:
                self.reloads.clear()
                reload()


@contextlib.contextmanager
def catching_signals() -> Iterator[Signals]:
    """Catch the signals that this system has: Windows lacks SIGHUP, and only it has SIGBREAK."""
    signals = Signals()
    notes = dict.fromkeys(("SIGTERM", "SIGINT", "SIGBREAK"), signals.stops.append)
    notes["SIGHUP"] = signals.reloads.append
    by_number = {getattr(signal, name): notes[name] for name in notes if hasattr(signal, name)}
    before = {n: signal.signal(n, lambda got, _: by_number[got](got)) for n in by_number}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _TextLines(logging.Formatter):
    """Writes ``%(asctime)s %(message)s``, but formats each second only once."""

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record) if record.exc_info else record.getMessage()
        return f"{_local_time(int(record.created))},{int(record.msecs):03} {message}"


@functools.lru_cache(maxsize=1)
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


class _JSONLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.timezone.utc)
        line = {
            "time": moment.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "level": record.levelname.lower(),
        }
        facts = getattr(record, "facts", None) or {"message": super().format(record)}
        return json.dumps(line | facts, default=float)


def _start_log(shape: str) -> None:
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False  # None is shown.
    handler = logging.StreamHandler()
    handler.setFormatter(_JSONLines() if shape == "json" else _TextLines())
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.INFO)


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
