"""OpenAI's batch API, and its copies."""

from __future__ import annotations

from typing import Any

import attrs

from ..wire import Json
from .values import Answer, Listed, Status, count, moment, required, texts, unstreamed

_ENDED = ("completed", "failed", "expired", "cancelled")
_ENDPOINTS = {"chat": "/v1/chat/completions", "responses": "/v1/responses"}


@attrs.frozen
class Dialect:
    max_rows: int = 50_000
    max_bytes: int = 200_000_000
    upload_path: str = "/files"
    purpose: str = "batch"
    #: Together's rows have no method and URL, its jobs no metadata, and its uploads a `file_name`.
    bare: bool = False


#: By preset.
DIALECTS = {
    **dict.fromkeys(("openai", "openai-responses", "azure", "alibaba"), Dialect()),
    "groq": Dialect(max_bytes=100_000_000),
    "together": Dialect(50_000, 100_000_000, "/files/upload", "batch-api", bare=True),
}


def row(dialect: Dialect, wire: str, id: str, body: Json) -> Json:
    route = {} if dialect.bare else {"method": "POST", "url": _ENDPOINTS[wire]}
    return {"custom_id": id, **route, "body": unstreamed(body)}


def form(dialect: Dialect, label: str, boundary: str) -> tuple[bytes, bytes]:
    """Return what comes before and after the rows in their upload."""
    name = file_name(label)
    fields = {"purpose": dialect.purpose, **({"file_name": name} if dialect.bare else {})}
    opening = f"--{boundary}\r\nContent-Disposition: form-data; name="
    before = "".join(f'{opening}"{field}"\r\n\r\n{text}\r\n' for field, text in fields.items())
    before += f'{opening}"file"; filename="{name}"\r\nContent-Type: application/jsonl\r\n\r\n'
    return before.encode(), f"\r\n--{boundary}--\r\n".encode()


def file_name(label: str) -> str:
    return f"{label}.jsonl"


def creation(dialect: Dialect, wire: str, label: str, file: str | None) -> Json:
    metadata = {} if dialect.bare else {"metadata": {"reasonix": label}}
    return {
        "input_file_id": file,
        "endpoint": _ENDPOINTS[wire],
        "completion_window": "24h",
        **metadata,
    }


def created(document: Any) -> str:
    return required((document.get("job") or document)["id"])  # Together wraps it.


def status(job: Any) -> Status:
    state, counts = required(job["status"]).lower(), job.get("request_counts") or {}
    errors = (job.get("errors") or {}).get("data") or [job.get("error")]
    return Status(
        state,
        state in _ENDED,
        total=count(counts.get("total")),
        succeeded=count(counts.get("completed")),
        failed=count(counts.get("failed")),
        results=texts(job.get("output_file_id"), job.get("error_file_id")),
        error=errors[0],
    )


def page(document: Any) -> tuple[list[Any], dict[str, str]]:
    """Return the jobs or files on a page of their list, and the query for the next."""
    if isinstance(document, list):
        return document, {}
    items = list(document["data"] or ())
    more = document.get("has_more") and items
    return items, {"after": required(items[-1]["id"])} if more else {}


def listed(job: Any) -> Listed:
    marks = texts((job.get("metadata") or {}).get("reasonix"), job.get("input_file_id"))
    return Listed(required(job["id"]), moment(job.get("created_at")), marks, status(job))


def answer(line: Any) -> Answer:
    id, response = required(line["custom_id"]), line.get("response") or {}
    code, body = count(response.get("status_code")), response.get("body")
    request_id = next(iter(texts(response.get("request_id"))), None)
    if line.get("error") or code >= 300 or not body:
        error = line.get("error") or body or "no response"
        return Answer(id, None, error, code if code >= 300 else None, request_id)
    return Answer(id, body, request_id=request_id)
