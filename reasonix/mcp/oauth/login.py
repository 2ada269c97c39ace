"""One server's login: the token that requests carry, and getting the next one.

Threads take turns to renew it. Each first looks whether the one before it, or another process, has
already got what it needs; and if the one before it failed, it shares that failure. So however many
callers meet an expired token, there is one refresh, or one page in the browser.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import json
import os
import secrets
import threading
from collections.abc import Callable, Iterator

import attrs

from ...context import CallContext
from ...errors import AuthError, CancelledError, ConfigError, ReasonixError, cancelled
from ...providers.endpoint import Redactor, Signature, UnsignedRequest, key_signature
from ...threads import TICK, start_daemon
from ..rpc import THREAD_NAME, LoginNeeded, fingerprint
from . import grants
from .discovery import Authority, Discovery, is_private, read_challenge, same_issuer, scopes_in
from .fetch import quoted
from .grants import OAuthClient
from .redirect import Redirect
from .settings import OAuth
from .store import FileStore, LoginFile, LoginStore, MemoryStore, StoredLogin

#: Seconds between two looks at a lease that another has.
LEASE_POLL = 0.05
#: How many of the latest tokens are taken out of a server's errors.
REMEMBERED_SECRETS = 64


class _Process:
    """What a forked child must not share: a lock, and a refresh token that no file guards."""

    def __init__(self, store: LoginStore) -> None:
        self.store = store
        self.turn = threading.Lock()  # Held during a renewal. Waiters can be cancelled.
        self.failure: ReasonixError | None = None


class Login:
    """The login to the server at `url`, which messages call `name`. It is an `endpoint.Auth`."""

    def __init__(self, auth: OAuth, name: str, url: str) -> None:
        if not is_private(url):
            raise ConfigError(f"{name} needs an https URL for a login, or its token could be read")
        self._auth = auth
        self._name = name
        self._url = url
        self._is_program = bool(auth._client_secret and not auth._open_url)
        # It is in stored files: never change it.
        parts = [url, auth._client_id, auth._issuer, auth._scope, self._is_program]
        self._key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
        self._file = LoginFile(auth._store) if auth._store else None
        self._processes: dict[int, _Process] = {}
        self._secrets: tuple[str, ...] = ()
        self._record = StoredLogin()
        #: Whether a person is there to log in, and what an error advises if not.
        self.can_ask = auth._open_url is not None
        self.advice = "Pass OAuth(open_url=webbrowser.open), or a store that holds a login."
        #: Whether to pass over the stored login, until a new one takes its place.
        self._replacing = False
        self._load()

    @staticmethod
    def of(auth: OAuth, name: str, url: str) -> Login:
        logins: dict[str, Login] = auth._logins
        return logins.get(url) or logins.setdefault(url, Login(auth, name, url))

    def sign(self, request: UnsignedRequest) -> Signature:
        tokens = self._record.tokens
        signature = key_signature(tokens.access if tokens else "", "Authorization", "")
        return attrs.evolve(signature, secrets=(*signature.secrets, *self._secrets))

    def redact(self, text: str) -> str:
        return Redactor(self._secrets)(text)

    def identity(self) -> tuple[str, int]:
        """Return what journals know this login by, and how often its account may have changed."""
        if self._is_program:
            return self._key, 0
        record = self._record
        if not record.issuer:
            record = self._hold(self._process().store.load_or_add())
        return record.id, record.unverified

    def keep_fresh(self, stop: threading.Event) -> None:
        """Refresh a token that is about to expire. If that fails, the server may still take it."""
        tokens = self._record.tokens
        if tokens and tokens.are_due:
            try:
                self.refresh(fingerprint(tokens.access), stop)
            except CancelledError:
                raise
            except ReasonixError:
                pass

    def refresh(self, stale: str, stop: threading.Event) -> bool:
        """Replace the token with the fingerprint `stale`, if that needs no person."""
        with self._turn(stop):
            return self._refreshed(stale, stop)

    def renew(self, refusal: LoginNeeded, stop: threading.Event) -> bool:
        """Get a token that may satisfy the server. Return False if a new one would be no better."""
        challenge = read_challenge(refusal.challenge)
        needed = scopes_in(challenge.get("scope"))
        lacks_scope = challenge.get("error") == "insufficient_scope"
        if refusal.status == 403 and not lacks_scope:
            return False
        with self._turn(stop):
            record = self._load()
            was_asked = set(needed) <= set(record.scopes)
            if _is_newer(record, refusal.token) and (was_asked or not lacks_scope):
                return True
            if lacks_scope and was_asked and record.tokens:
                return False
            authority = self._discover(challenge.get("resource_metadata"), stop)
            if (authority.issuer, authority.resource) != (record.issuer, record.resource):
                self._check_move(record, authority)
                record = StoredLogin() if record.issuer else record
            elif not lacks_scope and self._refreshed(refusal.token, stop):
                return True
            first = scopes_in(self._auth._scope) or needed or authority.resource_scopes
            scopes = scopes_in(*record.scopes, *(needed if lacks_scope else first))
            self._log_in(authority, scopes, record if lacks_scope else None, stop)
        return True

    @contextlib.contextmanager
    def replaced(self, stop: threading.Event) -> Iterator[None]:
        """Log in anew: when the server asks inside the block, or else after it."""
        self._replacing = True
        self._load()
        yield
        if self._replacing:  # It asks only when a tool is called, if ever.
            authority = self._discover(None, stop)
            if not authority.is_described:
                raise ConfigError(f"{self._name} does not ask for a login, and describes none")
            scopes = scopes_in(self._auth._scope) or authority.resource_scopes
            self._log_in(authority, scopes, None, stop)

    def _discover(self, metadata_url: str | None, stop: threading.Event) -> Authority:
        discovery = Discovery(self._name, self._url, stop, self.redact)
        return discovery.authority(metadata_url, self._auth._issuer)

    def _check_move(self, record: StoredLogin, authority: Authority) -> None:
        """A client that the user registered belongs to one issuer, unless its id is a URL."""
        client_id = self._auth._client_id
        if client_id and not _is_url(client_id) and record.issuer not in ("", authority.issuer):
            raise AuthError(
                f"{self._name} has moved its logins to {quoted(authority.issuer, self.redact)}, "
                "where your client_id was not registered. If it is now, give that as the issuer."
            )

    def _log_in(
        self,
        authority: Authority,
        scopes: tuple[str, ...],
        widened: StoredLogin | None,
        stop: threading.Event,
    ) -> None:
        """Get and keep new tokens: for a new login, or with more scope for the `widened` one."""
        auth, store = self._auth, self._process().store
        if not (self._is_program or self.can_ask):
            words = quoted(" ".join(scopes), self.redact)
            wanted = f" with more scope: set scope to {words}" if widened else ""
            raise AuthError(f"{self._name} asks for a login{wanted}. {self.advice}", status=401)
        before = store.load_or_add()  # Now, so that a store that fails wastes nobody's login.
        if auth._open_url:
            client, form = self._ask_user(authority, scopes, widened, auth._open_url, stop)
        else:
            client = grants.known_client(authority, str(auth._client_id), auth._client_secret)
            form = {"grant_type": "client_credentials", "scope": " ".join(scopes)}
        form["resource"] = authority.resource
        tokens = grants.get_tokens(authority.token_url, client, form, stop)
        record = StoredLogin(
            issuer=authority.issuer,
            resource=authority.resource,
            token_url=authority.token_url,
            revocation_url=authority.revocation_url,
            scopes=scopes,
            client=attrs.evolve(client, secret=None) if auth._client_secret else client,
            tokens=tokens,
        )
        # On the page that asks for more scope, the user can pick another account.
        if widened and widened.tokens:
            old, new = widened.tokens.account, tokens.account
            if not (old and new):
                record = attrs.evolve(record, id=widened.id, unverified=widened.unverified + 1)
            elif old == new:
                record = attrs.evolve(record, id=widened.id, unverified=widened.unverified)
        elif not before.issuer:
            record = attrs.evolve(record, id=before.id)
        store.save(record)
        self._replacing = False
        self._hold(record)

    def _ask_user(
        self,
        authority: Authority,
        scopes: tuple[str, ...],
        widened: StoredLogin | None,
        open_url: Callable[[str], object],
        stop: threading.Event,
    ) -> tuple[OAuthClient, dict[str, str]]:
        """Return the client that the user approved in their browser, and the grant to it."""
        if not (authority.authorization_url and authority.has_pkce):
            raise AuthError(
                f"the login server of {self._name} does not offer a login in a browser with PKCE "
                "(S256), without which another program could take the login."
            )
        client = widened.client if widened else None
        registered_uri = client.redirect_uri if client else None
        try:
            redirect = Redirect(self._auth._redirect_uri or registered_uri)
        except ConfigError:  # The port that we registered is taken, so we register another.
            redirect = Redirect(self._auth._redirect_uri)
        with contextlib.closing(redirect):
            if client is None or client.redirect_uri != redirect.uri:
                client = self._client_for(authority, redirect.uri, stop)
            asked = {"client_id": client.id, "resource": authority.resource}
            if scopes and authority.has_offline_access:  # OpenID's way to ask for a refresh token.
                scopes, asked["prompt"] = scopes_in(*scopes, "offline_access"), "consent"
            if scopes:
                asked["scope"] = " ".join(scopes)
            return client, redirect.grant(authority, asked, open_url, stop, self.redact)

    def _client_for(self, authority: Authority, uri: str, stop: threading.Event) -> OAuthClient:
        client_id, secret = self._auth._client_id, self._auth._client_secret
        can_register = authority.registration_url and not (secret or authority.takes_url_as_id)
        if client_id is None or (_is_url(client_id) and can_register):
            return grants.register(authority, uri, stop, self.redact)
        return grants.known_client(authority, client_id, secret)

    def _refreshed(self, stale: str, stop: threading.Event) -> bool:
        """Refresh on a thread of its own, and return whether there is a newer token now.

        A cancel frees the caller, but lets the request end: its answer may hold the only refresh
        token that still works.
        """
        store, holder = self._process().store, secrets.token_hex(8)
        done = CallContext(stop)
        outcome: list[bool | Exception] = []

        def work() -> None:
            try:
                while not store.take_lease(holder):
                    if stop.wait(LEASE_POLL):
                        return
                outcome.append(self._refresh_under_lease(store, holder, stale))
            except Exception as error:  # noqa: BLE001  (The caller raises it.)
                outcome.append(error)
            finally:
                done.set()

        start_daemon(work, THREAD_NAME, "refresh a login", shared=True)
        done.wait()
        if not outcome:
            raise cancelled(self._name)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def _refresh_under_lease(self, store: LoginStore, holder: str, stale: str) -> bool:
        changed = None
        try:
            record = self._load()
            if _is_newer(record, stale):
                return True
            if self._is_program:
                form = {"grant_type": "client_credentials", "scope": " ".join(record.scopes)}
            elif record.tokens and record.tokens.refresh:
                form = {"grant_type": "refresh_token", "refresh_token": record.tokens.refresh}
            else:
                return False
            if record.client is None:
                return False
            client = _with_secret(record.client, self._auth._client_secret)
            form["resource"] = record.resource
            try:
                tokens = grants.get_tokens(record.token_url, client, form, CallContext())
            except AuthError as error:
                if self._is_program or not _ends_login(error, client):
                    raise
                tokens = None
            changed = attrs.evolve(record, tokens=tokens)
            self._hold(changed)
            return tokens is not None
        finally:
            store.end_lease(holder, changed)

    @contextlib.contextmanager
    def _turn(self, stop: threading.Event) -> Iterator[None]:
        process = self._process()
        earlier_failure = process.failure
        while not process.turn.acquire(timeout=TICK):
            if stop.is_set():
                raise cancelled(self._name)
        try:
            if process.failure is not None and process.failure is not earlier_failure:
                raise copy.copy(process.failure)
            yield
        except ReasonixError as error:
            if not isinstance(error, CancelledError):  # A cancel is the one caller's own.
                process.failure = error
            raise
        finally:
            process.turn.release()

    def _process(self) -> _Process:
        pid = os.getpid()
        if pid not in self._processes:
            tokens = self._record.tokens and attrs.evolve(self._record.tokens, refresh=None)
            inherited = MemoryStore(attrs.evolve(self._record, tokens=tokens))
            store = FileStore(self._file, self._key) if self._file else inherited
            self._processes.setdefault(pid, _Process(store))
        return self._processes[pid]

    def _load(self) -> StoredLogin:
        record = None if self._replacing else self._process().store.load()
        return self._hold(record or StoredLogin())

    def _hold(self, record: StoredLogin) -> StoredLogin:
        """Make `record` the one that signs requests."""
        held = [self._auth._client_secret, record.client.secret if record.client else None]
        held += [record.tokens.access, record.tokens.refresh] if record.tokens else []
        known = dict.fromkeys(filter(None, (*held, *self._secrets)))
        self._secrets = tuple(known)[:REMEMBERED_SECRETS]
        self._record = record
        return record


def log_out(path: str, secret: str | None, issuer: str | None) -> list[ReasonixError] | None:
    """Delete the logins in a file, and ask their servers to revoke the tokens.

    Return the failures of that, or None if there was no login. `secret` goes only to `issuer`.
    """
    failures, found = [], False
    for record in LoginFile(path).clear():
        found = found or record.tokens is not None
        if record.tokens and record.client and record.revocation_url:
            is_theirs = issuer is not None and same_issuer(issuer, record.issuer)
            client = _with_secret(record.client, secret if is_theirs else None)
            try:
                grants.revoke(record.revocation_url, client, record.tokens, CallContext())
            except ReasonixError as error:
                failures.append(error)
    return failures if found else None


def _with_secret(client: OAuthClient, secret: str | None) -> OAuthClient:
    """Return a stored client with the user's own secret, which is never stored."""
    return attrs.evolve(client, secret=secret) if secret else client


def _is_newer(record: StoredLogin, stale: str) -> bool:
    tokens = record.tokens
    return tokens is not None and fingerprint(tokens.access) != stale and not tokens.are_due


def _ends_login(error: AuthError, client: OAuthClient) -> bool:
    """Tell whether a refused refresh is final, unlike a proxy's refusal or a wrong secret."""
    if error.code == "invalid_client":
        return client.redirect_uri is not None  # We registered it, and the server has forgotten.
    if error.code in ("temporarily_unavailable", "server_error"):
        return False
    return error.code is not None or error.status in (400, 401)


def _is_url(client_id: str) -> bool:
    return client_id.startswith("https://")
