"""The clouds' own credentials, from botocore, google-auth and azure-identity.

Each library is imported, and first looks for credentials, on the thread of a token's fetch.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import importlib.util
import re
import time
from typing import Any

from ..errors import AuthError, ConfigError, ConnectError, ReasonixError
from ..imports import importing
from .auth import Attempt, Signature, key_signature
from .auth_tokens import Renewed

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


def require(extra: str, vendor: str, otherwise: str) -> None:
    """Raise unless the library of `extra` is installed."""
    with contextlib.suppress(ImportError, ValueError):
        if importlib.util.find_spec(_MODULES[extra]):
            return
    raise ConfigError(
        f"no key: {otherwise}. Or, for {vendor} to use the cloud's own credentials, "
        f"pip install 'reasonix[{extra}]'."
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
    """A long run of characters is taken for a secret, unless it is a name or a URL's start."""
    word = re.fullmatch(r"[A-Z_.]+|[A-Za-z][a-z_./-]+|(?:[A-Z][a-z]+)+\.?", match[0])
    return match[0] if word or match[1] else "[redacted]"


class _AwsSource(_Source):
    extra = "aws"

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

    def __init__(self, region: str, patience: float) -> None:
        self._region = region
        self._credentials = Renewed(_AwsSource, patience)

    def sign(self, attempt: Attempt) -> Signature:
        credentials = self._credentials.get(attempt)
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        covered = {
            name: value
            for name, value in attempt.headers.items()
            if name.lower().startswith(("x-amz", "content-type"))
        }
        request = AWSRequest(attempt.method, attempt.url, covered, attempt.body)
        SigV4Auth(credentials, "bedrock", self._region).add_auth(request)
        headers = dict(request.headers.items())
        proof = headers["Authorization"].rpartition("=")[2]
        secrets = (proof, credentials.access_key, credentials.secret_key, credentials.token or "")
        return Signature(headers, secrets, "It was signed with botocore's credentials.")


class GoogleAuth:
    def __init__(self, patience: float) -> None:
        self._token = Renewed(_GoogleSource, patience)

    def sign(self, attempt: Attempt) -> Signature:
        token, quota_project = self._token.get(attempt)
        signed = key_signature(token, "Authorization", "It is google-auth's default credential.")
        quota = {"x-goog-user-project": quota_project} if quota_project else {}
        return Signature({**signed.headers, **quota}, signed.secrets, signed.note)


class EntraAuth:
    def __init__(self, scope: str, patience: float) -> None:
        self._token = Renewed(functools.partial(_EntraSource, scope), patience)

    def sign(self, attempt: Attempt) -> Signature:
        note = "It is azure-identity's default credential."
        return key_signature(self._token.get(attempt), "Authorization", note)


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
