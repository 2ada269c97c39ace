"""Anthropic's Message Batches."""

from __future__ import annotations

from typing import Any

from ..wire import Json
from .values import Answer, Listed, Status, count, moment, required, texts, unstreamed

MAX_ROWS, MAX_BYTES = 100_000, 255_000_000


def row(id: str, body: Json) -> Json:
    return {"custom_id": id, "params": unstreamed(body)}


def status(job: Any) -> Status:
    state = required(job["processing_status"])
    counts = {name: count(number) for name, number in (job.get("request_counts") or {}).items()}
    total, succeeded = sum(counts.values()), counts.get("succeeded", 0)
    failed = total - succeeded - counts.get("processing", 0)
    return Status(state, state == "ended", total, succeeded, failed, texts(job.get("results_url")))


def page(document: Any) -> tuple[list[Any], dict[str, str]]:
    jobs = list(document["data"] or ())
    more = document.get("has_more") and jobs
    return jobs, {"after_id": required(jobs[-1]["id"])} if more else {}


def listed(job: Any) -> Listed:
    return Listed(required(job["id"]), moment(job.get("created_at")), (), status(job))


def answer(line: Any) -> Answer:
    id, result = required(line["custom_id"]), line["result"]
    kind = required(result["type"])
    if kind == "succeeded":
        return Answer(id, {"type": "message", **result["message"]})
    unanswered = {"message": f"the row was not answered: {kind}", "code": kind}
    return Answer(id, error=result.get("error") or unanswered)
