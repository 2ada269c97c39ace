"""The vendors, as data."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from ..wires.wire import Quirks

BROKER = "broker"
#: The options that only some vendors take, and which.
SOME_VENDORS = {
    "region": "bedrock and vertex, and azure's prices",
    "project": "vertex",
    "reconnect": "a broker",
}


@attrs.frozen(eq=False, repr=False)
class Preset:
    #: A name for `wire_named`, or BROKER.
    wire: str
    #: A bare path means that each user has a host of their own; none, that each region has.
    url: str
    key_variables: tuple[str, ...]
    quirks: Quirks = attrs.Factory(Quirks)
    #: Local servers need none.
    needs_key: bool = True
    #: Where to look for the base URL after ``<VENDOR>_BASE_URL``.
    url_variables: tuple[str, ...] = ()
    #: The quirks at any other host, for a name that also stands for its wire.
    elsewhere: Quirks | None = None
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    #: Those of SOME_VENDORS that it takes.
    options: tuple[str, ...] = ()


_NEW_LIMIT = "max_completion_tokens"
_LOCAL_SAMPLING = ("top_k", "min_p", "typical_p", "repetition_penalty", "repeat_penalty")
_OPENAIS_OWN: tuple[str, ...] = ("verbosity", "metadata", "prompt_cache_key", "safety_identifier")
_OPENAIS_OWN += ("prompt_cache_retention", "prompt_cache_options")
_PENALTIES = ("frequency_penalty", "presence_penalty")
_ALL_BUT_BASICS = (*_LOCAL_SAMPLING, *_OPENAIS_OWN, "random_seed", "logit_bias")
_OPENAI = Quirks(
    max_tokens_field=_NEW_LIMIT,
    schema_with_tools=True,
    has_responses=True,
    audio="wav_or_mp3",
    lacks=(*_LOCAL_SAMPLING, "random_seed"),
)
_LOCAL = Quirks(files=None, one_system=True)

PRESETS = {
    "openai": Preset(
        "chat",
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        _OPENAI,
        elsewhere=Quirks(audio="data"),
    ),
    "openai-responses": Preset(
        "responses",
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        Quirks(schema_with_tools=True),
        url_variables=("OPENAI_BASE_URL",),
        elsewhere=Quirks(),
    ),
    "anthropic": Preset("messages", "https://api.anthropic.com/v1", ("ANTHROPIC_API_KEY",)),
    "gemini": Preset(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    ),
    "deepseek": Preset(
        "chat",
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        Quirks(
            json_schema=False,
            effort="thinking",
            reasoning_field="reasoning_content",
            reasoning_required=True,
            files=None,
            prefill="prefix",
            prefill_version="beta",
            prefill_with_tools=False,
            prefill_with_reasoning=True,
        ),
    ),
    "azure": Preset(
        "chat",
        "/openai/v1",
        ("AZURE_OPENAI_API_KEY",),
        _OPENAI._replace(key_header="api-key", stores_background=True),
        url_variables=("AZURE_OPENAI_ENDPOINT",),
        options=("region",),
    ),
    "openrouter": Preset(
        "chat",
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        Quirks(
            effort="reasoning",
            reasoning_field="reasoning",
            files="data_or_url",
            mark_cache_for="anthropic/",
            audio="data",
            video=True,
            own_images=True,
            search_tool="openrouter:web_search",
            prefill="by_model",
        ),
    ),
    "groq": Preset(
        "chat",
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        Quirks(
            max_tokens_field=_NEW_LIMIT,
            reasoning_field="reasoning",
            files=None,
            logprobs=False,
            lacks=_ALL_BUT_BASICS,
            prefill="trailing",
        ),
    ),
    "mistral": Preset(
        "chat",
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        Quirks(
            options=False,
            short_ids=True,
            assistant_after_tool=True,
            files="document_url",
            audio="bare",
            lacks=(
                "seed",
                "min_p",
                "typical_p",
                "repeat_penalty",
                "logit_bias",
                "verbosity",
                "safety_identifier",
                "prompt_cache_retention",
                "prompt_cache_options",
            ),
            prefill="prefix",
            prefill_echoes=True,
        ),
    ),
    "xai": Preset(
        "chat",
        "https://api.x.ai/v1",
        ("XAI_API_KEY",),
        Quirks(
            max_tokens_field=_NEW_LIMIT,
            schema_with_tools=True,
            files=None,
            lacks=(*_ALL_BUT_BASICS, *_PENALTIES),
        ),
    ),
    "together": Preset(
        "chat",
        "https://api.together.ai/v1",
        ("TOGETHER_API_KEY",),
        Quirks(reasoning_field="reasoning", files=None),
    ),
    "fireworks": Preset(
        "chat",
        "https://api.fireworks.ai/inference/v1",
        ("FIREWORKS_API_KEY",),
        Quirks(reasoning_field="reasoning_content", files=None),
    ),
    "cerebras": Preset(
        "chat",
        "https://api.cerebras.ai/v1",
        ("CEREBRAS_API_KEY",),
        Quirks(
            max_tokens_field=_NEW_LIMIT,
            reasoning_field="reasoning",
            files=None,
            lacks=_ALL_BUT_BASICS,
        ),
    ),
    "moonshot": Preset(
        "chat",
        "https://api.moonshot.ai/v1",
        ("MOONSHOT_API_KEY",),
        Quirks(
            max_tokens_field=_NEW_LIMIT,
            effort="thinking",
            reasoning_field="reasoning_content",
            reasoning_required=True,
            files=None,
            video=True,
            prefill="partial",
        ),
    ),
    "zai": Preset(
        "chat",
        "https://api.z.ai/api/paas/v4",
        ("ZAI_API_KEY",),
        Quirks(
            json_schema=False,
            effort="thinking",
            reasoning_field="reasoning_content",
            files=None,
            video=True,
            logprobs=False,
        ),
    ),
    "alibaba": Preset(
        "chat",
        "https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        ("DASHSCOPE_API_KEY",),
        Quirks(
            json_schema=False,
            effort="budget",
            files=None,
            audio="url",
            video=True,
            prefill="partial",
            prefill_with_thinking=False,
        ),
    ),
    "bedrock": Preset("bedrock", "", ("AWS_BEARER_TOKEN_BEDROCK",), options=("region",)),
    "vertex": Preset("vertex-gemini", "", ("VERTEX_API_KEY",), options=("region", "project")),
    "voyage": Preset("embeddings-only", "https://api.voyageai.com/v1", ("VOYAGE_API_KEY",)),
    "ollama": Preset(
        "chat",
        "http://localhost:11434/v1",
        ("OLLAMA_API_KEY",),
        _LOCAL._replace(reasoning_field="reasoning"),
        needs_key=False,
    ),
    "llamacpp": Preset(
        "chat",
        "http://127.0.0.1:8080/v1",
        ("LLAMACPP_API_KEY",),
        _LOCAL._replace(
            effort="template",
            reasoning_field="reasoning_content",
            audio="wav_or_mp3",
            prefill="trailing",
            prefill_with_reasoning=True,
        ),
        needs_key=False,
    ),
    "vllm": Preset(
        "chat",
        "http://localhost:8000/v1",
        ("VLLM_API_KEY",),
        _LOCAL._replace(
            effort="template",
            reasoning_field="reasoning",
            audio="data",
            video=True,
            prefill="continue",
            prefill_with_thinking=False,
        ),
        needs_key=False,
    ),
    "lmstudio": Preset(
        "chat",
        "http://localhost:1234/v1",
        ("LMSTUDIO_API_KEY",),
        _LOCAL._replace(prefill="trailing", prefill_echoes=True),
        needs_key=False,
    ),
    BROKER: Preset(
        BROKER,
        "http://127.0.0.1:8765/v1",
        ("REASONIX_BROKER_TOKEN",),
        url_variables=("REASONIX_BROKER_URL",),
        options=("reconnect",),
    ),
}
