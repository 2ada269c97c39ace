"""The fields of a vendor's own that a client may set."""

from __future__ import annotations

from collections.abc import Collection

from ...errors import ConfigError
from ...request import Request
from ...wires.hints import HINTS, hints_of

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
    "token-efficient-tools-", "output-128k-", "model-context-window-exceeded-",
)  # fmt: skip
#: The betas that go with a name of --allow-extra.
_BETAS_OF = {
    "mcp_servers": ("mcp-client-",),
    "file_id": ("files-api-",),
    "tools": ("code-execution-", "web-fetch-", "advanced-tool-use-"),
    "context_management": ("compact-",),
    "anthropic-beta": ("",),
}


def not_allowed(what: str, name: str) -> ConfigError:
    return ConfigError(
        f"the broker does not pass on {what}. Its operator can allow that with --allow-extra "
        f"{name:.60}."
    )


def allows_beta(beta: object, allowed: Collection[str]) -> bool:
    granted = [start for name in allowed for start in _BETAS_OF.get(name, ())]
    return isinstance(beta, str) and beta.startswith((*_HARMLESS_BETAS, *granted))


def check_request(request: Request, allowed: Collection[str]) -> None:
    """Refuse what needs the operator's leave, in a request that no door has sifted."""
    needed = [name for name in request.extra or () if name != HINTS]
    if request.search:
        needed.append("search")
    # A wire places only the hints in its table. These two have values that are powers.
    hints = hints_of(request)
    betas = hints.get("betas", [])
    if not (isinstance(betas, list) and all(allows_beta(beta, allowed) for beta in betas)):
        needed.append("anthropic-beta")
    if "context_management" in hints and not _only_clears(hints["context_management"]):
        needed.append("context_management")
    for name in needed:
        if name not in allowed:
            raise not_allowed(f"the field {name!r:.60}", name)


def _only_clears(management: object) -> bool:
    edits = management.get("edits") if isinstance(management, dict) else None
    return isinstance(edits, list) and all(
        isinstance(edit, dict) and str(edit.get("type")).startswith("clear_") for edit in edits
    )
