"""Gemini's batchGenerateContent."""

from __future__ import annotations

from typing import Any

from ..wire import Json, present
from .values import Answer, Listed, Status, count, moment, required, texts

#: Gemini limits only the bytes. But a job that expires loses all of its rows.
MAX_ROWS, MAX_BYTES = 100_000, 2_000_000_000
#: A job this small needs no upload. Its results come in one document, which has to fit in memory.
INLINE_ROWS, INLINE_BYTES = 200, 4_000_000

_ENDED = ("succeeded", "failed", "cancelled", "expired")


def row(id: str, body: Json) -> Json:
    return {"key": id, "request": body}


def creation(label: str, file: str | None, rows: list[Json]) -> Json:
    inline = [{"request": row["request"], "metadata": {"key": row["key"]}} for row in rows]
    source = {"fileName": file} if file else {"requests": {"requests": inline}}
    return {"batch": {"displayName": label, "inputConfig": source}}


def status(operation: Any) -> Status:
    job = operation.get("metadata") or {}
    word = job.get("state") or ("succeeded" if operation["done"] else "pending")
    state = required(word).rpartition("_STATE_")[2].lower()
    counts = job.get("batchStats") or {}
    output = job.get("output") or operation.get("response") or {}
    inline = output.get("inlinedResponses") or []
    if isinstance(inline, dict):
        inline = inline.get("inlinedResponses") or []
    return Status(
        state,
        state in _ENDED,
        total=count(counts.get("requestCount")),
        succeeded=count(counts.get("successfulRequestCount")),
        failed=count(counts.get("failedRequestCount")),
        results=(list(inline),) if inline else texts(output.get("responsesFile")),
        error=operation.get("error"),
    )


def page(document: Any) -> tuple[list[Any], dict[str, str]]:
    return list(document.get("operations") or ()), present(pageToken=document.get("nextPageToken"))


def listed(operation: Any) -> Listed:
    job = operation.get("metadata") or {}
    marks = texts(job.get("displayName"))
    return Listed(
        required(operation["name"]), moment(job.get("createTime")), marks, status(operation)
    )


def answer(line: Any) -> Answer:
    id = required(line.get("key") or line["metadata"]["key"])
    if line.get("response"):
        return Answer(id, line["response"])
    return Answer(id, error=line.get("error") or line.get("status") or "no response")
