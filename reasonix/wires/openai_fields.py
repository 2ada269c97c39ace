"""What chat completions and Responses spell alike: usage, cost, log probabilities, annotations."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

from ..attachments import Attachment, as_base64
from ..results import EXACT, Citation
from .turn import Turn
from .values import amount, number, offset, optional
from .wire import Json, Target

_AUDIO_FORMATS = {"mpeg": "mp3", "wave": "wav", "mp4": "m4a"}


def read_usage(turn: Turn, usage: Json, prompt: str, output: str) -> None:
    """`prompt` and `output` are the wire's names for the two main counts."""
    read, wrote = (usage.get(f"{name}_details") or {} for name in (prompt, output))
    turn.count(
        usage.get(prompt),
        usage.get(output),
        total=usage.get("total_tokens"),
        cached=read.get("cached_tokens")
        or usage.get("prompt_cache_hit_tokens")
        or usage.get("cached_tokens")
        or usage.get("cache_read_input_tokens"),
        written=read.get("cache_write_tokens") or usage.get("cache_creation_input_tokens"),
        reasoning=wrote.get("reasoning_tokens") or usage.get("reasoning_tokens"),
        cost=reported_cost(usage),
    )
    turn.bill(
        input_audio_tokens=number(read.get("audio_tokens")),
        output_audio_tokens=number(wrote.get("audio_tokens")),
        output_image_tokens=number(wrote.get("image_tokens")),
    )


def reported_cost(usage: Json) -> Decimal | None:
    if (ticks := amount(usage.get("cost_in_usd_ticks"))) is not None:  # xAI's.
        return EXACT.divide(ticks, 10**10)
    cost = usage.get("cost")
    if isinstance(cost, dict):  # Perplexity's, which is 0 until the last event.
        return amount(cost.get("total_cost")) or None
    fee = amount(cost)
    if fee is not None and usage.get("is_byok"):  # OpenRouter's, on the user's key for the vendor.
        upstream = amount((usage.get("cost_details") or {}).get("upstream_inference_cost"))
        return EXACT.add(fee, upstream or 0)
    return fee


def read_logprobs(turn: Turn, entries: Any) -> None:
    for entry in entries or ():
        top = [(other["token"], other["logprob"]) for other in entry.get("top_logprobs") or ()]
        turn.logprob(entry["token"], entry["logprob"], top)


def citation_of(annotation: Json, shift: int = 0) -> Citation | None:
    """Return an annotation's source, if it has one. Its text starts at `shift` in the reply."""
    fields = annotation.get("url_citation") or annotation
    url, title = optional(fields.get("url")), fields.get("title") or fields.get("filename")
    if not (url or title):
        return None
    start, end = offset(fields.get("start_index")), offset(fields.get("end_index"))
    span = () if start is None or not end else (shift + start, shift + end)  # OpenRouter: 0 to 0.
    return Citation(url, optional(title), optional(fields.get("content")), *span)


def input_audio(part: Attachment, target: Target) -> Json:
    if part.url:
        raise target.cannot("audio by URL. Download it, and pass the bytes to File.")
    name = (part.media_type or "").partition("/")[2].partition(";")[0].removeprefix("x-")
    name = _AUDIO_FORMATS.get(name, name)
    if target.quirks.audio == "wav_or_mp3" and name not in ("wav", "mp3"):
        raise target.cannot(f"audio of the type {part.media_type}. Convert it to WAV or MP3.")
    return {"type": "input_audio", "input_audio": {"data": as_base64(part), "format": name}}
