"""The fields of a vendor's own that a client may set."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ..http.error import invalid

#: Vendors keep adding fields that pick a model, a route or a server-side tool, so we list what is
#: harmless and not what is known to be harmful.
SAFE_EXTRA = frozenset({
    "top_p", "top_k", "min_p", "typical_p", "seed", "random_seed", "frequency_penalty",
    "presence_penalty", "repetition_penalty", "repeat_penalty", "logit_bias", "logprobs",
    "top_logprobs", "parallel_tool_calls", "response_format", "verbosity", "user", "metadata",
    "safety_identifier", "prompt_cache_key", "reasoning", "reasoning_effort", "thinking",
    "enable_thinking", "thinking_budget", "thinking_budget_tokens", "output_config",
    "generationConfig", "safetySettings", "grammar", "ignore_eos",
})  # fmt: skip


def check_allowed(names: Iterable[str], allowed: Collection[str]) -> None:
    for name in names:
        if name not in allowed:
            raise invalid(
                f"the broker does not pass on the field {name!r:.60}. "
                "Its operator can allow that with --allow-extra."
            )
