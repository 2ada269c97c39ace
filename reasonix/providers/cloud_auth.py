"""Credentials that take time to get: a caller's token function, and the clouds' own logins.

Those come from botocore, google-auth and azure-identity, which block and know no cancel. So each is
imported and asked on a thread of its own, a `TokenFetch`, and callers wait for that as they wait
for a socket. A fetch that nobody waits for runs to its end.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import datetime
import functools
import importlib.util
import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import attrs

from ..errors import AuthError, ConfigError, ConnectError, ReasonixError, cancelled
from ..imports import importing
from ..observe import log
from ..threads import TICK, start_daemon
from .endpoint import Signature, UnsignedRequest, key_signature

T = TypeVar("T")

#: A token is renewed this many seconds before it expires, or after half of a shorter life.
RENEW_BEFORE = 240.0
#: So close to its end, a token might expire on its way.
LAST_SECONDS = 10.0
#: The pause after a renewal that failed while the old token was still good.
RETRY_AFTER = 10.0
GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
#: botocore renews credentials a quarter of an hour before their end, if it is asked by then.
AWS_SECONDS = 120
#: For a token that names no end.
DEFAULT_SECONDS = 600

_MODULES = {"aws": "botocore", "gcp": "google.auth", "azure": "azure.identity"}
_LOGINS = {
    "aws": "Set AWS_BEARER_TOKEN_BEDROCK or AWS_PROFILE, or run `aws sso login`.",
    "gcp": "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`.",
    "azure": "Set AZURE_OPENAI_API_KEY, or run `az login`.",
}
#: By the names of the libraries' exceptions, what they are to us. The rest are refusals.
_MISSING = r"DefaultCredentials|NoCredentials|PartialCredentials|ProfileNotFound|Unavailable|Import"
_UNREACHABLE = r"Transport|Connect|Timeout|ServiceRe(quest|sponse)"
_TOKEN_LIKE = re.compile(r"(https?://[\w./-]+)|[\w+/=~.-]{20,}")
#: At DEBUG these log the session token, and the whole answers of AWS's login services.
_BOTOCORE_LOGGERS = ("botocore.auth", "botocore.endpoint", "botocore.parsers")
_in_botocore = contextvars.ContextVar("in_botocore", default=False)


class TokenFetch(Generic[T]):
    """Runs `work` at once, in a copy of the caller's context."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._done = threading.Event()
        self._started = time.monotonic()
        self._error: BaseException | None = None
        start_daemon(lambda: self._run(work), "reasonix-token", "get a token")

    def is_running(self, timeout: float) -> bool:
        """Tell whether it runs and is not overdue. One that hangs must not block the next."""
        return not self._done.is_set() and time.monotonic() - self._started <= timeout

    def result(self, unsigned: UnsignedRequest, timeout: float) -> T:
        deadline = time.monotonic() + timeout
        while not self._done.wait(TICK):
            if unsigned.cancel.is_set():
                raise cancelled(unsigned.name)
            if time.monotonic() > deadline:
                raise ConnectError(f"no token for {unsigned.name} came within {timeout:g} s")
        if isinstance(self._error, ReasonixError):
            raise copy.copy(self._error)  # Each caller's run writes its own history on it.
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except BaseException as error:  # noqa: BLE001  (It is raised on the threads that wait.)
            self._error = error
        finally:
            self._done.set()


@attrs.frozen
class BearerFunction:
    """Signs with a token from the caller's function, which does its own caching."""

    function: Callable[[], str] = attrs.field(repr=False)
    timeout: float

    def sign(self, unsigned: UnsignedRequest) -> Signature:
        token = TokenFetch(self.function).result(unsigned, self.timeout)
        return key_signature(token, "Authorization", "It came from the function passed as bearer.")


class _AccessToken(NamedTuple):
    value: Any
    renew: float
    expires: float


class _ProcessCache:
    """One process's part of a `TokenCache`. A forked child must not use its parent's."""

    def __init__(self, source: Callable[[], tuple[Any, float]]) -> None:
        self.source = source
        self.lock = threading.RLock()  # Guards fetch. A signal handler may come in again.
        self.fetch: TokenFetch[Any] | None = None
        self.held = _AccessToken(None, -math.inf, -math.inf)

    def renew(self) -> Any:
        try:
            value, expires = self.source()
        except ReasonixError as error:
            log.info("a token could not be renewed (%s)", type(error).__name__)
            self.held = self.held._replace(renew=time.time() + RETRY_AFTER)
            raise
        early = min(RENEW_BEFORE, (expires - time.time()) / 2)
        self.held = _AccessToken(value, expires - early, expires - LAST_SECONDS)
        return value


class TokenCache(Generic[T]):
    """A secret that is renewed before it expires, once for all threads. A pickle has none of it.

    `new_source` makes a function that returns the secret and its end, in seconds since the epoch.
    """

    def __init__(
        self, new_source: Callable[[], Callable[[], tuple[T, float]]], timeout: float
    ) -> None:
        self._new_source = new_source
        self._timeout = timeout
        self._processes: dict[int, _ProcessCache] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenCache, (self._new_source, self._timeout)

    def get(self, unsigned: UnsignedRequest) -> T:
        pid = os.getpid()
        if pid not in self._processes:
            self._processes.setdefault(pid, _ProcessCache(self._new_source()))
        process = self._processes[pid]
        with process.lock:
            fetch = process.fetch
            running = fetch is not None and fetch.is_running(self._timeout)
            held, now = process.held, time.time()
            usable = now < held.expires
            if not running and (now >= held.renew or not usable):
                fetch = process.fetch = TokenFetch(process.renew)
        value: T = fetch.result(unsigned, self._timeout) if fetch and not usable else held.value
        return value


def require(extra: str, vendor: str, otherwise: str) -> None:
    """Raise unless the library of `extra` is installed."""
    with contextlib.suppress(ImportError, ValueError):
        if importlib.util.find_spec(_MODULES[extra]):
            return
    raise ConfigError(
        f"no key: {otherwise}. Or, for {vendor} to use the cloud's own credentials, "
        f'pip install "reasonix[{extra}]".'
    )


class _Source:
    """Asks one library for a secret and its end. What goes wrong becomes an error of ours."""

    extra: str
    _credentials: Any = None

    def __call__(self) -> tuple[Any, float]:
        try:
            return self._fetch()
        except Exception as error:  # noqa: BLE001  (Their classes are many, and none is ours.)
            failure = self._failure(error)
        raise failure  # Outside the handler: the original may hold a server's whole answer.

    def _fetch(self) -> tuple[Any, float]:
        raise NotImplementedError

    def _failure(self, error: Exception) -> ReasonixError:
        kind = type(error).__name__
        said = _TOKEN_LIKE.sub(_unless_word, " ".join(str(error)[:2000].split()))[:500]
        message = f"{_MODULES[self.extra]} gave no credentials ({kind}: {said.rstrip('.')})."
        if re.search(_UNREACHABLE, kind) or getattr(error, "retryable", False):
            return ConnectError(message)
        refusal = ConfigError if re.search(_MISSING, kind) else AuthError
        return refusal(f"{message} {_LOGINS[self.extra]}")


def _unless_word(match: re.Match[str]) -> str:
    """Redact a long run of characters as a secret, unless it is a name or a URL's start."""
    word = re.fullmatch(r"[A-Z_.]+|[A-Za-z][a-z_./-]+|(?:[A-Z][a-z]+)+\.?", match[0])
    return match[0] if word or match[1] else "[redacted]"


@contextlib.contextmanager
def _botocore_silenced() -> Iterator[None]:
    """Drop botocore's DEBUG records about our own calls. The application's calls still log."""
    for name in _BOTOCORE_LOGGERS:
        logging.getLogger(name).addFilter(_may_log)  # Added only once.
    token = _in_botocore.set(True)
    try:
        yield
    finally:
        _in_botocore.reset(token)


def _may_log(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG or not _in_botocore.get()


class _AwsSource(_Source):
    extra = "aws"

    @_botocore_silenced()
    def _fetch(self) -> tuple[Any, float]:
        with importing:
            import botocore.auth
            import botocore.awsrequest
            import botocore.exceptions
            import botocore.session

        self._credentials = self._credentials or botocore.session.Session().get_credentials()
        if self._credentials is None:
            raise botocore.exceptions.NoCredentialsError
        return self._credentials.get_frozen_credentials(), time.time() + AWS_SECONDS


class _GoogleSource(_Source):
    extra = "gcp"

    def _fetch(self) -> tuple[Any, float]:
        with importing:
            import google.auth
            import google.auth.transport.requests

        find: Any = google.auth.default
        credentials = self._credentials = self._credentials or find(scopes=[GOOGLE_SCOPE])[0]
        request: Any = google.auth.transport.requests.Request
        credentials.refresh(request())
        end = credentials.expiry and credentials.expiry.replace(tzinfo=datetime.timezone.utc)
        expires = end.timestamp() if end else time.time() + DEFAULT_SECONDS
        return (credentials.token, getattr(credentials, "quota_project_id", None)), expires


class _EntraSource(_Source):
    extra = "azure"

    def __init__(self, scope: str) -> None:
        self._scope = scope

    def _fetch(self) -> tuple[Any, float]:
        with importing:
            import azure.identity

        self._credentials = self._credentials or azure.identity.DefaultAzureCredential()
        token = self._credentials.get_token(self._scope)
        return token.token, token.expires_on


class AwsAuth:
    """Signature Version 4, over the method, URL and body."""

    def __init__(self, region: str, timeout: float) -> None:
        self._region = region
        self._credentials = TokenCache(_AwsSource, timeout)

    def sign(self, unsigned: UnsignedRequest) -> Signature:
        credentials = self._credentials.get(unsigned)
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        covered = {
            name: value
            for name, value in unsigned.headers.items()
            if name.lower().startswith(("x-amz", "content-type"))
        }
        request = AWSRequest(unsigned.method, unsigned.url, covered, unsigned.body)
        with _botocore_silenced():
            SigV4Auth(credentials, "bedrock", self._region).add_auth(request)
        headers = dict(request.headers.items())
        proof = headers["Authorization"].rpartition("=")[2]
        secrets = (proof, credentials.access_key, credentials.secret_key, credentials.token or "")
        return Signature(headers, secrets, "It was signed with botocore's credentials.")


class GoogleAuth:
    def __init__(self, timeout: float) -> None:
        self._token = TokenCache(_GoogleSource, timeout)

    def sign(self, unsigned: UnsignedRequest) -> Signature:
        token, quota_project = self._token.get(unsigned)
        signed = key_signature(token, "Authorization", "It is google-auth's default credential.")
        quota = {"x-goog-user-project": quota_project} if quota_project else {}
        return Signature({**signed.headers, **quota}, signed.secrets, signed.note)


class EntraAuth:
    def __init__(self, scope: str, timeout: float) -> None:
        self._token = TokenCache(functools.partial(_EntraSource, scope), timeout)

    def sign(self, unsigned: UnsignedRequest) -> Signature:
        note = "It is azure-identity's default credential."
        return key_signature(self._token.get(unsigned), "Authorization", note)


def profile_region() -> str | None:
    """Return the region of the user's AWS profile. This reads files, and seeks no credentials."""
    try:
        with importing:
            import botocore.exceptions
            import botocore.session
    except ImportError:
        return None
    try:
        region: str | None = botocore.session.Session().get_config_variable("region")
    except botocore.exceptions.BotoCoreError as error:
        raise ConfigError(f"botocore cannot read the AWS profile: {error}") from None
    return region
