"""Deciding which of a client's fields reach the model behind a door.

A door reads the messages and settings itself. Each other field becomes one of four things:

- A *hint* goes to the wire, which translates it if its vendor has such a field.
- An *extra* goes into the body as it is, if the operator allows its name. A *power* is an extra
  that costs more than the turn or reaches into the vendor account; it is never just left out.
- What is *ignored*, a hint that the wire lacks included, is named in ``Reasonix-Ignored``.
- The rest is refused.
"""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

import attrs

from ..attachments import Image
from ..catalog import lookup
from ..errors import ConfigError
from ..messages import Message, parts_of
from ..providers.http import HTTPProvider
from ..providers.provider import Provider
from ..providers.remote import RemoteProvider
from ..request import Request
from ..wires.state import BREAKPOINT, CONTROL, cache_marks_of
from ..wires.wire import HINTS, Json, hints_of
from .signatures import SignatureReader, names_stored_data

# What the operator allows


#: The hints that have a name in chat completions. A provider of unknown wire gets them in `extra`.
SAMPLING = frozenset({
    "top_p", "top_k", "min_p", "typical_p", "seed", "random_seed", "frequency_penalty",
    "presence_penalty", "repetition_penalty", "repeat_penalty", "logit_bias",
    "parallel_tool_calls", "verbosity", "metadata", "safety_identifier", "prompt_cache_key",
})  # fmt: skip
#: Vendors keep adding fields that pick a model, a route or a server-side tool, so we list what is
#: harmless and not what is known to be harmful.
SAFE_EXTRA = SAMPLING | {
    "logprobs", "top_logprobs", "response_format", "user", "reasoning", "reasoning_effort",
    "thinking", "enable_thinking", "thinking_budget", "thinking_budget_tokens", "output_config",
    "generationConfig", "safetySettings", "grammar", "ignore_eos",
}  # fmt: skip
#: Betas that neither give a power nor change the price.
_HARMLESS_BETAS = (
    "interleaved-thinking-", "thinking-", "effort-", "context-management-", "prompt-caching-",
    "extended-cache-ttl-", "structured-outputs-", "fine-grained-tool-streaming-", "computer-use-",
    "token-efficient-tools-", "output-128k-", "output-300k-", "model-context-window-exceeded-",
)  # fmt: skip
#: The betas that go with a name of --allow-extra.
_BETAS_OF = {
    "mcp_servers": ("mcp-client-",),
    "file_id": ("files-api-",),
    "tools": ("code-execution-", "web-fetch-", "advanced-tool-use-", "advisor-tool-"),
    "context_management": ("compact-",),
    "compaction": ("compact-",),
    "fallbacks": ("server-side-fallback-",),
    "fallback_credit_token": ("fallback-credit-",),
    "resumption": ("resumption-",),
    "speed": ("fast-mode-",),
    "thread": ("message-threads-",),
    "anthropic-beta": ("",),
}


class NotAllowedError(Exception):
    """A request has `what`, which needs `name` to be allowed. The door's caller words the 400."""

    def __init__(self, what: str, name: str) -> None:
        super().__init__(what, name)
        self.what = what
        self.name = name


def allows_beta(beta: object, allowed: Collection[str]) -> bool:
    granted = [start for name in allowed for start in _BETAS_OF.get(name, ())]
    return isinstance(beta, str) and beta.startswith((*_HARMLESS_BETAS, *granted))


def check_request(request: Request, provider: Provider, allowed: Collection[str]) -> None:
    """Refuse what the operator has not `allowed`, in a request that came by no door."""
    _check_urls(request, provider, allowed)
    needed = [name for name in request.extra or () if name != HINTS]
    if request.search:
        needed.append("search")
    # With `tools`, the vendor's own results name the files that they made.
    if "tools" not in allowed and any(map(names_stored_data, request.messages)):
        needed.append("file_id")
    # A wire places only the hints in its table. These two have values that are powers.
    hints = hints_of(request)
    betas = hints.get("betas", [])
    if not (isinstance(betas, list) and all(allows_beta(beta, allowed) for beta in betas)):
        needed.append("anthropic-beta")
    if "context_management" in hints and not _only_clears(hints["context_management"]):
        needed.append("context_management")
    for name in needed:
        if name not in allowed:
            raise NotAllowedError(f"the field {name!r:.60}", name)


def _check_urls(request: Request, provider: Provider, allowed: Collection[str]) -> None:
    """Gemini names the account's files and buckets by URL, and opens them with our credentials."""
    members = provider._serving_providers()
    wires = [member.wire.name for member in members if isinstance(member, HTTPProvider)]
    if "gemini" not in wires or "file_id" in allowed:
        return
    for message in request.messages:
        for part in parts_of(message):
            # Anywhere in the URL, since the vendor may parse it otherwise than we would.
            url = "" if isinstance(part, str) else unquote(part.url or "").lower()
            if "googleapis.com" in url or "cloud.google.com" in url:
                raise NotAllowedError("the URL of a file that is stored at Google", "file_id")


def _only_clears(management: object) -> bool:
    edits = management.get("edits") if isinstance(management, dict) else None
    return isinstance(edits, list) and all(
        isinstance(edit, dict) and str(edit.get("type")).startswith("clear_") for edit in edits
    )


# Sorting one request's fields


#: Clients send these by habit. They change nothing, and some vendors refuse them.
_NEUTRAL: Json = {
    "n": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {},
    "parallel_tool_calls": True, "store": False, "modalities": ["text"], "background": False,
    "truncation": "disabled", "service_tier": "auto", "metadata": {}, "mcp_servers": [],
}  # fmt: skip

IGNORED_HEADER = "Reasonix-Ignored"
# Proxies give a response's head as little as 4 KiB.
MAX_IGNORED = 32
MAX_IGNORED_NAME = 64


def header_of(ignored: Collection[str]) -> str:
    """Return the value of ``Reasonix-Ignored``. A name may be any text of the client's."""
    names = [name[:MAX_IGNORED_NAME] for name in sorted(ignored)[:MAX_IGNORED]]
    shown = [quote(name, "", errors="replace")[:MAX_IGNORED_NAME] for name in names]
    return ", ".join([*shown, "..."] if len(ignored) > MAX_IGNORED else shown)


def other_fields(asked: Json, read: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield the fields of a body that are not among those `read`, and that change something."""
    for name, value in asked.items():
        if name not in read and value not in (None, _NEUTRAL.get(name)):
            yield name, value


class Intake:
    """Collects the hints, extras and ignored fields of one request, as its door reads it.

    `wire` names the wire whose protocol the door speaks. `allowed` are the names of the extras
    that the operator allows.
    """

    def __init__(self, wire: str, provider: Provider, allowed: Collection[str]) -> None:
        self.allowed = allowed
        self.signatures = SignatureReader(references="file_id" in allowed)
        self.extra: Json = {}
        self._provider = provider
        members = provider._serving_providers()
        self._known = [member for member in members if isinstance(member, HTTPProvider)]
        self._alone = len(members) == 1
        #: The vendor behind the door if it speaks the door's own protocol, else None.
        self.vendor: str | None = None
        if sum(member.wire.name == wire for member in self._known) == len(members):
            self.vendor = self._known[0].target.vendor
        self._hints: Json = {}
        self._labels: dict[str, str] = {}
        self._ignored: set[str] = set()
        self._stored: dict[str, Json] = {}

    def hint(self, name: str, value: Any, *, label: str = "", translated: bool = False) -> None:
        """Add a hint. If the wire lacks it, it is reported as ignored, under `label` or `name`.

        It is not reported if the door has also `translated` it into a setting of the request.
        """
        self._hints[name] = value
        if not translated:
            self._labels[name] = label or name

    def ignore(self, *names: str) -> None:
        self._ignored.update(names)

    def ignore_rest(self, data: Mapping[str, Any], read: Collection[str], place: str) -> None:
        """Ignore those fields of the object at `place` that have a value and are not `read`."""
        self.ignore(*(f"{place}.{name}" for name in data if name not in read and data[name]))

    def sort(
        self, fields: Iterable[tuple[str, Any]], *, hints: Collection[str], powers: Collection[str]
    ) -> None:
        """Sort fields into hints, extras and ignored. Clients add unknown ones in each release."""
        for name, value in fields:
            if name == "user" or (name == "metadata" and self.vendor is None):
                self.ignore(name)  # Each protocol has rules of its own for metadata.
            elif name in hints:
                self.hint(name, value)
            elif name in powers:
                self.require(f"the field {name!r}", name)
                self.extra[name] = value
            elif name in self.allowed:
                self.extra[name] = value
            else:
                self.ignore(name)

    def require(self, what: str, name: str) -> None:
        """Refuse `what`, unless the operator allows `name` and the vendor has this protocol."""
        if name not in self.allowed:
            raise NotAllowedError(what, name)
        if self.vendor is None:
            raise ConfigError(f"this model cannot take {what}: it speaks another protocol")

    def add_tool(self, tool: Json) -> None:
        """Pass on a tool as it is."""
        self.extra.setdefault("tools", []).append(tool)

    def stored_file(self, part: Json) -> str:
        """Return a placeholder for a content part with a file id. `fit` puts the part back."""
        self.require("a file id", "file_id")
        if not self._alone:
            raise ConfigError("a file id belongs to one account, so a pool cannot take it")
        stand_in = f"file-{secrets.token_hex(12)}"
        self._stored[stand_in] = part
        return stand_in

    def most_output(self) -> int | None:
        """Return the most tokens that the model can write in a turn, if that is known."""
        entries = [lookup(m.catalog, m.target.model) for m in self._known if m.catalog]
        return min((e.max_output for e in entries if e and e.max_output), default=None)

    def drop_search_options(self, tool: Json, read: Collection[str], place: str) -> None:
        """Ignore a search tool's options for another protocol. Refuse a limit on its domains."""
        filters = tool.get("filters")
        for limits in (tool, filters) if isinstance(filters, dict) else (tool,):
            if limits.get("allowed_domains") or limits.get("blocked_domains"):
                raise ConfigError(
                    "this model speaks another protocol, so its search cannot be limited to domains"
                )
        self.ignore_rest(tool, read, place)

    def can_search(self) -> bool:
        taken = taken_by(self._provider, Request(".", search=True))
        return taken is None or "search" in taken

    def fit(self, request: Request) -> Request:
        """Return `request` with the hints and extras, as the model behind can take it."""
        _check_urls(request, self._provider, self.allowed)
        if self.signatures.lost:
            self.ignore("signature")
        request = _with_extra(request, self.extra | ({HINTS: self._hints} if self._hints else {}))
        marked = {
            need: kind
            for need, kind in (("cache", CONTROL), ("breakpoint", BREAKPOINT))
            if any(cache_marks_of(message, kind) for message in request.messages)
        }
        has_chat_fields = any(map(has_name_or_detail, request.messages))
        if self._hints or marked or has_chat_fields:
            taken = taken_by(self._provider, request)
            if taken is None:
                flat = {name: value for name, value in self._hints.items() if name in SAMPLING}
                request = attrs.evolve(request, extra=(flat | self.extra) or None)
                taken = frozenset([*flat, "name", "detail", "cache"])
            self.ignore(*(self._labels[name] for name in self._labels.keys() - taken))
            self.ignore(*(kind for need, kind in marked.items() if need not in taken))
            if has_chat_fields:
                messages = [without_lacking(m, taken, self._ignored) for m in request.messages]
                request = attrs.evolve(request, messages=messages)
        return self._with_files(request) if self._stored else request

    def ignored(self) -> str:
        return header_of(self._ignored)

    def _with_files(self, request: Request) -> Request:
        """Put the stored files back. No `Message` can hold one, so `extra` replaces the history."""
        body = self._known[0].prepare(request).body
        name = "input" if "input" in body else "messages"
        history = _put_back(body[name], self._stored)
        if self._stored:
            raise ConfigError("this model cannot take a file id in that place")
        return _with_extra(request, {**(request.extra or {}), name: history})


def _with_extra(request: Request, extra: Json) -> Request:
    return attrs.evolve(request, extra=extra) if extra else request


def _put_back(value: Any, stored: dict[str, Json]) -> Any:
    """Return `value` with each stand-in replaced by its part, which leaves `stored`."""
    if isinstance(value, str) and value in stored:
        return [stored.pop(value)]
    if isinstance(value, list):
        return [_put_back(item, stored) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("text"), str) and value["text"] in stored:
        return stored.pop(value["text"])
    return {name: _put_back(item, stored) for name, item in value.items()}


# What the model takes


def taken_by(provider: Provider, request: Request) -> frozenset[str] | None:
    """Return the features and hints that all of a provider's members take; None if none can say."""
    members = provider._serving_providers()
    told = [m.takes(request) for m in members if isinstance(m, (HTTPProvider, RemoteProvider))]
    known = [taken for taken in told if taken is not None]
    return frozenset.intersection(*known) if known else None


def has_name_or_detail(message: Message) -> bool:
    return bool(message.name) or any(map(_is_low_detail, parts_of(message)))


def without_lacking(message: Message, taken: Collection[str], ignored: set[str]) -> Message:
    """Drop a message's name and its images' detail unless `taken`, and add them to `ignored`."""
    parts = list(parts_of(message))
    if "detail" not in taken and any(map(_is_low_detail, parts)):
        ignored.add("detail")
        parts = [_in_full(part) if isinstance(part, Image) else part for part in parts]
        message = attrs.evolve(message, content=parts)
    if not message.name or "name" in taken:
        return message
    if message.role == "assistant":  # The model would learn to begin its answers with a name.
        ignored.add("messages.name")
    elif parts and isinstance(parts[0], str):
        parts[0] = f"{message.name}: {parts[0]}"
    else:
        parts.insert(0, f"{message.name}:")
    return attrs.evolve(message, content=parts, name=None)


def _is_low_detail(part: object) -> bool:
    return isinstance(part, Image) and part.detail == "low"


def _in_full(image: Image) -> Image:
    return Image(image.url or image.data or b"", media_type=image.media_type)
