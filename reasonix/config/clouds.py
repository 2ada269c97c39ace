"""Bedrock, Vertex and Azure: their addresses, and when their own credentials may be used."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from ..catalog import AZURE_GLOBAL, AZURE_NATIONAL, VERTEX_REGIONAL
from ..errors import ConfigError
from ..imports import importing
from ..providers.endpoint import Auth
from ..wires.wire import Wire, wire_named
from . import urls
from .options import Options, check_place

# Anyone can own a name under amazonaws.com or googleapis.com, so these are exact.
_AWS_HOST = (
    r"(?:vpce-[a-z0-9-]+\.)?bedrock-runtime(?:-fips)?\.([a-z]+(?:-[a-z]+)+-\d+)"
    r"\.(?:(?:vpce\.)?amazonaws\.com(?:\.cn)?|api\.aws)"
    r"|bedrock-runtime(?:-fips)?\.(eusc-[a-z]+-[a-z]+-\d+)"
    r"\.(?:amazonaws|api\.amazonwebservices)\.eu"
)
#: By the first word of a region's name, where that is not under amazonaws.com.
_AWS_DOMAINS = {"cn": "amazonaws.com.cn", "eusc": "amazonaws.eu"}
_GOOGLE_HOST = r"(?:(?:[a-z]+-[a-z]+\d+-)?aiplatform|aiplatform\.[a-z]+\.rep)\.googleapis\.com"
_AZURE_HOST = (
    r"[a-z0-9-]+\.(openai|services\.ai|cognitiveservices|api\.cognitive)"
    r"\.(?:azure|microsoft)\.(com|us|cn)"
)
_HOSTS = {"bedrock": _AWS_HOST, "vertex": _GOOGLE_HOST, "azure": _AZURE_HOST}
_VARIABLES = {
    ("bedrock", "region"): ("AWS_REGION", "AWS_DEFAULT_REGION"),
    ("vertex", "region"): ("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION"),
    ("vertex", "project"): ("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID"),
}


class Address(NamedTuple):
    wire: Wire
    base_url: str
    query: str


def is_own(vendor: str, base_url: str) -> bool:
    """Tell whether `base_url` is the own address of the cloud `vendor`."""
    if vendor not in _HOSTS or not base_url.startswith("https://"):
        return False
    return re.fullmatch(_HOSTS[vendor], urls.host_of(base_url)) is not None


def price_list(vendor: str, base_url: str, region: str | None = None) -> str:
    """Return the catalog's name for the prices at `base_url`, which is the vendor's own address."""
    if vendor == "azure":
        if not urls.host_of(base_url).endswith(".com"):
            return AZURE_NATIONAL
        return AZURE_GLOBAL if (region or "").lower() == "global" else vendor
    in_a_region = vendor == "vertex" and re.search(r"/locations/(?!global/)", base_url)
    return VERTEX_REGIONAL if in_a_region else vendor


def bedrock(typed: str | None, options: Options, environ: Mapping[str, str]) -> Address:
    with importing:
        from ..transport.aws_framer import AwsFramer

    scheme, host, path, query = urls.split(
        _bedrock_host(options, environ) if typed is None else typed
    )
    return Address(wire_named("bedrock", AwsFramer), f"{scheme}://{host}{path.rstrip('/')}", query)


def vertex(
    model: str, typed: str | None, options: Options, environ: Mapping[str, str], keyed: bool
) -> Address:
    wire, publisher = wire_named("vertex-gemini"), "google"
    if model.lower().startswith("claude-"):
        wire, publisher = wire_named("vertex-claude"), "anthropic"
    # An express key belongs to no project or region, and reaches Gemini alone.
    if keyed and publisher == "google" and not (options.project or options.region):
        region, parent = "global", ""
    else:
        project = _place("vertex", "project", options, environ) or _missing("vertex", "project")
        region = _place("vertex", "region", options, environ) or _missing("vertex", "region")
        region = region.lower()
        parent = f"/projects/{project}/locations/{region}"
    scheme, host, path, query = urls.split(_vertex_host(region) if typed is None else typed)
    path = path.rstrip("/")
    if not re.search(r"/v\d\w*$", path):
        path += "/v1"
    return Address(wire, f"{scheme}://{host}{path}{parent}/publishers/{publisher}", query)


def own_auth(vendor: str, base_url: str, token_timeout: float, otherwise: str) -> Auth:
    """Return the cloud's credentials for its own `base_url`. They are sought at the first call."""
    with importing:
        from ..providers import cloud_auth

    host = urls.host_of(base_url)
    if vendor == "bedrock" and (found := re.fullmatch(_AWS_HOST, host)):
        cloud_auth.require("aws", vendor, otherwise)
        return cloud_auth.AwsAuth(found[1] or found[2], token_timeout)
    if vendor == "azure" and (found := re.fullmatch(_AZURE_HOST, host)):
        cloud_auth.require("azure", vendor, otherwise)
        service = "ai" if found[1] == "services.ai" else "cognitiveservices"
        return cloud_auth.EntraAuth(f"https://{service}.azure.{found[2]}/.default", token_timeout)
    cloud_auth.require("gcp", vendor, otherwise)
    return cloud_auth.GoogleAuth(token_timeout)


def _bedrock_host(options: Options, environ: Mapping[str, str]) -> str:
    region = _place("bedrock", "region", options, environ)
    if region is None:
        with importing:
            from ..providers.cloud_auth import profile_region

        region = check_place("region", profile_region() or _missing("bedrock", "region"))
    region = region.lower()
    domain = _AWS_DOMAINS.get(region.partition("-")[0], "amazonaws.com")
    return f"bedrock-runtime.{region}.{domain}"


def _vertex_host(region: str) -> str:
    if region in ("us", "eu"):
        return f"aiplatform.{region}.rep.googleapis.com"
    prefix = "" if region == "global" else f"{region}-"
    return f"{prefix}aiplatform.googleapis.com"


def _place(vendor: str, option: str, options: Options, environ: Mapping[str, str]) -> str | None:
    candidates = [getattr(options, option), *map(environ.get, _VARIABLES[vendor, option])]
    value = next((value.strip() for value in candidates if value and value.strip()), None)
    return value and check_place(option, value)


def _missing(vendor: str, option: str) -> NoReturn:
    raise ConfigError(
        f"{vendor} needs a {option}: pass {option} (--{option} on the command line), "
        f"or set {_VARIABLES[vendor, option][0]}"
    )
