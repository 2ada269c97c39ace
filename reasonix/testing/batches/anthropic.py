"""Anthropic's Message Batches, scripted."""

from __future__ import annotations

import json
import re
from typing import Any

from ..speakers import MODEL, Messages
from .state import Answer, Asked, Job, Route, Row, Said, State, document, lines

_UNANSWERED = {"expired": "expired", "cancelled": "canceled", "failed": "errored"}
_ERRORS = {400: "invalid_request_error", 429: "rate_limit_error", 529: "overloaded_error"}


def _create(state: State, asked: Asked) -> Answer:
    requests = json.loads(asked.body)["requests"]
    rows = [Row(row["custom_id"], "/v1/messages", row["params"]) for row in requests]
    if not all(re.fullmatch(r"[\w-]{1,64}", row.id, re.ASCII) for row in rows):
        raise ValueError("a custom_id is 1 to 64 letters, digits, hyphens and underscores")
    return document(_job(state.add("anthropic", "msgbatch_", rows, {}, asked), asked))


def _job(job: Job, asked: Asked) -> dict[str, Any]:
    counts = dict.fromkeys(("processing", "canceled", "expired"), 0)
    counts |= {"succeeded": len(job.said) - job.failures, "errored": job.failures}
    counts[_UNANSWERED.get(job.state, "processing")] += len(job.rows) - len(job.said)
    ended = job.state != "running"
    return {
        "id": job.id,
        "type": "message_batch",
        "created_at": job.timestamp,
        "expires_at": job.timestamp,
        "processing_status": "ended" if ended else "in_progress",
        "request_counts": counts,
        "results_url": f"{asked.url}/v1/messages/batches/{job.id}/results" if ended else None,
    }


def _poll(state: State, asked: Asked) -> Answer:
    return document(_job(state.job(asked.name), asked))


def _list(state: State, asked: Asked) -> Answer:
    jobs, more = state.page("anthropic", asked.query.get("after_id"), asked.query.get("limit"))
    ends = {"first_id": jobs[0].id, "last_id": jobs[-1].id} if jobs else {}
    return document({"data": [_job(job, asked) for job in jobs], "has_more": more, **ends})


def _results(state: State, asked: Asked) -> Answer:
    job = state.job(asked.name)
    return lines({"custom_id": row.id, "result": _result(job, said)} for row, said in job.results())


def _result(job: Job, said: Said | None) -> dict[str, Any]:
    if said is None and job.state != "failed":
        return {"type": _UNANSWERED[job.state]}
    said = said or Said("the job failed", status=500)
    if said.status is not None:
        error = {"type": _ERRORS.get(said.status, "api_error"), "message": said.text}
        return {"type": "errored", "error": {"type": "error", "error": error}}
    end = Messages().finish(said.reason, said.usage)[-2]
    thought = {"type": "thinking", "thinking": said.reasoning, "signature": "signed"}
    text = {"type": "text", "text": said.text}
    message = {"id": "scripted", "type": "message", "role": "assistant", "model": MODEL}
    rest = {"content": [thought, text] if said.reasoning else [text], "usage": end["usage"]}
    return {"type": "succeeded", "message": {**message, **rest, **end["delta"]}}


ROUTES = [
    Route("create", "POST", "/messages/batches", _create),
    Route("list", "GET", "/messages/batches", _list),
    Route("poll", "GET", "/messages/batches/([^/]+)", _poll),
    Route("results", "GET", "/messages/batches/([^/]+)/results", _results),
]
