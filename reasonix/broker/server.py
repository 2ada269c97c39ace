"""The broker, put together."""

from __future__ import annotations

import os
import re
import ssl
import threading
from collections.abc import Iterable, Mapping
from typing import Union

from ..checks import check_number
from ..errors import ConfigError
from ..providers.provider import Provider
from ..transport.address import is_loopback
from . import limits
from .gate import Gate
from .http.listener import Listener
from .link import Keeper
from .relay import SAFE_EXTRA
from .stores import open_store

Path = Union[str, "os.PathLike[str]"]


class Broker:
    """Serves ``models`` on a thread, from its creation until `close` or the end of a ``with``.

    ``token`` may use every model without limits. ``store``, an SQLite path or a ``redis://`` URL,
    adds scoped tokens and keeps usage. One of the two is required. A ``host`` other than loopback
    needs ``cert`` and ``key`` (PEM files), or ``insecure=True``. Port 0 takes a free one.
    ``allow_extra`` names further fields that clients may set in ``extra``.
    """

    def __init__(
        self,
        models: Mapping[str, Provider],
        *,
        token: str | None = None,
        store: Path | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        cert: Path | None = None,
        key: Path | None = None,
        insecure: bool = False,
        allow_extra: Iterable[str] = (),
    ) -> None:
        named = models if isinstance(models, Mapping) else {}
        if not named or not all(
            isinstance(n, str) and isinstance(named[n], Provider) for n in named
        ):
            raise ConfigError("a broker needs models: a dict from names to providers")
        if token is None and store is None:
            raise ConfigError("a broker needs a token, or a store that has some")
        if token is not None and not re.fullmatch(f"[!-~]{{{limits.MIN_TOKEN},}}", token.strip()):
            raise ConfigError(
                f"a token needs {limits.MIN_TOKEN} or more ASCII characters and no spaces. "
                "secrets.token_urlsafe() makes one."
            )
        if not (is_loopback(host) or cert or insecure):
            raise ConfigError(
                f"on {host!r}, tokens and prompts would cross the network unencrypted. Give a "
                "certificate (--cert and --key), or say that the network is trusted (--insecure)."
            )
        tls, host = _tls(cert, key), host.strip("[]")
        opened = None if store is None else open_store(store)
        try:
            self._listener = listener = Listener(host, port, tls)
        except (OSError, OverflowError) as error:
            if opened:
                opened.close()
            why = getattr(error, "strerror", error)
            raise ConfigError(f"cannot listen on {host} port {port}: {why}") from None
        listener.models, listener.allowed_extra = dict(models), SAFE_EXTRA.union(allow_extra)
        listener.gate, listener.keeper = Gate(opened, token and token.strip()), Keeper()
        shown = f"[{host}]" if ":" in host else host or "0.0.0.0"
        #: The base URL for clients.
        self.url = f"http{'s' if tls else ''}://{shown}:{listener.server_address[1]}"
        self._once = threading.Lock()  # Taken by the first close, and never released.
        serve = listener.serve_forever
        threading.Thread(target=serve, args=(0.05,), name="reasonix-broker", daemon=True).start()

    def close(self, grace: float = 0) -> None:
        """Stop accepting, give streams ``grace`` seconds to finish, then interrupt the rest."""
        check_number("grace", grace)
        if self._once.acquire(blocking=False):
            self._listener.drain(grace)

    def __enter__(self) -> Broker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Broker {self.url}>"


def _tls(cert: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if cert is None and key is None:
        return None
    if cert is None:
        raise ConfigError("a TLS key needs its certificate (--cert)")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(cert, key)
    except OSError as error:
        raise ConfigError(f"cannot load the certificate {cert} and its key: {error}") from None
    return context
