"""``reasonix mcp``: logging in to the config file's MCP servers, and connecting to them."""

from __future__ import annotations

import argparse
import sys
import webbrowser
from pathlib import Path
from urllib.parse import quote

from .. import mcp
from ..checks import suggest
from ..config import file
from ..config.connect import load_config
from ..context import CallContext
from ..errors import ConfigError
from ..mcp.http import endpoint_at
from ..mcp.oauth.discovery import is_private
from ..mcp.oauth.login import Login, log_out
from ..mcp.server import login_at
from ..providers.endpoint import EnvKey
from .terminal import note


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    for name, action, summary in (
        ("login", _log_in, "log in to a server, and keep the login for --mcp"),
        ("logout", _log_out, "delete a server's login, and have it revoked"),
    ):
        choice = actions.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:] + "."
        )
        choice.add_argument("name", metavar="NAME", help="a server from the config file")
        choice.set_defaults(action=action)


def run(args: argparse.Namespace) -> int:
    args.action(args.name.lower())
    return 0


def entry_named(name: str) -> file.McpConfig:
    known = load_config().mcp
    if name.lower() not in known:
        advice = suggest(name, known) if known else f"Add [mcp.{name}] to {file.location()}."
        raise ConfigError(f"the config file has no MCP server {name.lower()!r}. {advice}")
    return known[name.lower()]


def connect_to(name: str, entry: file.McpConfig) -> mcp.Server:
    """Connect with the server's key or login. A missing login opens a page only at a terminal."""
    wants_login = entry.client_id or entry.issuer or entry.scope or entry.redirect_uri
    if not entry.url or entry.has_key or not (wants_login or is_private(entry.url)):
        return _connect(entry, None)
    return _connect(entry, _auth(name, entry, asks=sys.stdin is not None and sys.stdin.isatty())[0])


def _connect(entry: file.McpConfig, auth: mcp.OAuth | None) -> mcp.Server:
    bearer = {"Authorization": f"Bearer {EnvKey(entry.key_env)()}"} if entry.key_env else {}
    return mcp.connect(
        entry.url or entry.command,
        env=entry.env,
        headers={**entry.headers, **bearer},
        auth=auth,
        timeout=entry.timeout,
    )


def _log_in(name: str) -> None:
    entry = entry_named(name)
    if not entry.url or entry.has_key:
        has = "is given a key" if entry.url else "is a command"
        raise ConfigError(f"mcp.{name} {has} in the config file, so it has no login")
    auth, login = _auth(name, entry, asks=True)
    with login.replaced(CallContext()), _connect(entry, auth) as server:
        server.tools()
    note(f"logged in to {name}. The login is kept in {_store(name)}")


def _log_out(name: str) -> None:
    # A server that has left the config file may still have a login here.
    has_login = _store(name).exists()
    entry = load_config().mcp.get(name, file.McpConfig()) if has_login else entry_named(name)
    variable = entry.client_secret_env
    secret = EnvKey(variable, required=False)() if variable else None
    failures = log_out(str(_store(name)), secret, entry.issuer)
    for failure in failures or ():
        note(f"the login is deleted here, but could not be revoked: {failure}")
    note(f"there was no login to {name}" if failures is None else f"logged out of {name}")


def _auth(name: str, entry: file.McpConfig, *, asks: bool) -> tuple[mcp.OAuth, Login]:
    """Return how to log in to a server, and its login. `asks` allows a page in the browser."""
    secret = EnvKey(entry.client_secret_env)() if entry.client_secret_env else None
    is_program = secret and not entry.redirect_uri
    try:
        auth = mcp.OAuth(
            client_id=entry.client_id,
            client_secret=secret,
            issuer=entry.issuer,
            scope=entry.scope,
            store=_store(name),
            open_url=None if is_program else _open_page,
            redirect_uri=entry.redirect_uri,
        )
        login = login_at(endpoint_at(str(entry.url), entry.headers), auth)
    except ConfigError as error:
        raise ConfigError(f"mcp.{name}: {error}") from None
    login.can_ask, login.advice = asks, f"Run: reasonix mcp login {name}"
    return auth, login


def _store(name: str) -> Path:
    """Each name has its own file, so that two names for one URL can be two accounts."""
    return file.data_path("logins") / f"{quote(name, safe='')}.sqlite"


def _open_page(url: str) -> None:
    note(f"log in at this address, which your browser should open:\n{url}")
    webbrowser.open(url)
