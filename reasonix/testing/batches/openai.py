"""OpenAI's files and batches, scripted."""

from __future__ import annotations

import json
import re
from typing import Any

from ..speakers import MODEL, Chat, Responses
from ..steps import error_body
from .state import Answer, Asked, Job, Route, Row, Said, State, Upload, document, lines


def _upload(state: State, asked: Asked) -> Answer:
    boundary = asked.headers["content-type"].partition("boundary=")[2].encode()
    for part in asked.body.split(b"\r\n--" + boundary):
        head, _, data = part.partition(b"\r\n\r\n")
        if named := re.search(b'name="file"; filename="([^"]*)"', head):
            id = state.new_id("file-")
            state.files[id] = Upload(named[1].decode(), data)
            return document(_file(id, state.files[id]))
    raise ValueError("the form has no file")


def _file(id: str, upload: Upload) -> dict[str, Any]:
    facts = {"filename": upload.name, "bytes": len(upload.data), "created_at": 0}
    return {"id": id, "object": "file", "purpose": "batch", "status": "processed", **facts}


def _files(state: State, asked: Asked) -> Answer:
    files = [_file(*each) for each in state.files.items()]
    return document({"object": "list", "data": files, "has_more": False})


def _look_at_file(state: State, asked: Asked) -> Answer:
    return document(_file(asked.name, state.file(asked.name)))


def _delete(state: State, asked: Asked) -> Answer:
    state.file(asked.name)
    del state.files[asked.name]
    return document({"id": asked.name, "object": "file", "deleted": True})


def _create(state: State, asked: Asked) -> Answer:
    fields, rows = json.loads(asked.body), []
    for line in map(json.loads, state.file(fields["input_file_id"]).data.splitlines()):
        if line.get("url", fields["endpoint"]) != fields["endpoint"]:
            raise ValueError("a row's url is not the job's endpoint")
        rows.append(Row(line["custom_id"], fields["endpoint"], line["body"]))
    return document(_job(state.add("openai", "batch_", rows, fields, asked)))


def _job(job: Job) -> dict[str, Any]:
    done = len(job.said) - job.failures
    failed = 0 if job.state in ("running", "failed") else len(job.rows) - done
    errors = {"object": "list", "data": [{"code": "failed", "message": "the job failed"}]}
    return {
        **job.fields,
        "id": job.id,
        "object": "batch",
        "created_at": int(job.created),
        "status": job.state.replace("running", "in_progress"),
        "request_counts": {"total": len(job.rows), "completed": done, "failed": failed},
        "output_file_id": f"output-{job.id}" if done else None,
        "error_file_id": f"errors-{job.id}" if failed else None,
        "errors": errors if job.state == "failed" else None,
    }


def _poll(state: State, asked: Asked) -> Answer:
    return document(_job(state.job(asked.name)))


def _list(state: State, asked: Asked) -> Answer:
    jobs, more = state.page("openai", asked.query.get("after"), asked.query.get("limit"))
    return document({"object": "list", "data": list(map(_job, jobs)), "has_more": more})


def _results(state: State, asked: Asked) -> Answer:
    kind, _, id = asked.name.partition("-")
    return lines(
        _line(row, said)
        for row, said in state.job(id).results()
        if (kind == "output") == (said is not None and said.status is None)
    )


def _line(row: Row, said: Said | None) -> dict[str, Any]:
    if said is None:
        error = {"code": "batch_expired", "message": "the job ended before this row's turn"}
        return {"custom_id": row.id, "response": None, "error": error}
    if said.status is not None:
        body = error_body(said.status, said.text)
    else:
        body = _response(said) if row.path.endswith("/responses") else _completion(said)
    response = {"status_code": said.status or 200, "request_id": "scripted", "body": body}
    return {"custom_id": row.id, "response": response, "error": None}


def _completion(said: Said) -> dict[str, Any]:
    thought = {"reasoning_content": said.reasoning} if said.reasoning else {}
    message = {"role": "assistant", "content": said.text, **thought}
    usage = Chat().finish(said.reason, said.usage)[1]["usage"]
    return {
        "id": "scripted",
        "object": "chat.completion",
        "created": 0,
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": said.reason}],
        "usage": {**usage, "total_tokens": said.usage.input_tokens + said.usage.output_tokens},
    }


def _response(said: Said) -> dict[str, Any]:
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": said.reasoning}]}
    text = {"type": "output_text", "text": said.text, "annotations": []}
    message = {"type": "message", "role": "assistant", "content": [text]}
    end = Responses().finish(said.reason, said.usage)[-1]["response"]
    output = [thought, message] if said.reasoning else [message]
    return {**end, "id": "scripted", "object": "response", "output": output}


ROUTES = [
    Route("upload", "POST", "/files(?:/upload)?", _upload),
    Route("list", "GET", "/files", _files),
    Route("results", "GET", "/files/([^/]+)/content", _results),
    Route("list", "GET", "/files/([^/]+)", _look_at_file),
    Route("delete", "DELETE", "/files/([^/]+)", _delete),
    Route("create", "POST", "/batches", _create),
    Route("list", "GET", "/batches", _list),
    Route("poll", "GET", "/batches/([^/]+)", _poll),
]
