"""Gemini's files and batches, scripted."""

from __future__ import annotations

import json
from typing import Any

from ..speakers import Gemini
from ..steps import error_body
from .state import Answer, Asked, Job, Route, Row, Said, State, Upload, document, lines


def _reserve(state: State, asked: Asked) -> Answer:
    chosen = json.loads(asked.body)["file"].get("name")
    name = chosen.removeprefix("files/") if chosen else state.new_id("upload")
    state.files[name] = Upload(name, b"")
    return document({}, x_goog_upload_url=f"{asked.url}/upload/v1beta/files/{name}")


def _upload(state: State, asked: Asked) -> Answer:
    state.files[asked.name] = Upload(asked.name, state.file(asked.name).data + asked.body)
    status = "final" if "finalize" in asked.headers["x-goog-upload-command"] else "active"
    file = {"name": f"files/{asked.name}", "state": "ACTIVE"}
    return document({"file": file}, x_goog_upload_status=status)


def _delete(state: State, asked: Asked) -> Answer:
    state.file(asked.name)
    del state.files[asked.name]
    return document({})


def _create(state: State, asked: Asked) -> Answer:
    batch, path = json.loads(asked.body)["batch"], f"/v1/models/{asked.name}:generateContent"
    file = batch["inputConfig"].get("fileName")
    if file:
        given = map(json.loads, state.file(file.removeprefix("files/")).data.splitlines())
        rows = [Row(line["key"], path, line["request"]) for line in given]
    else:
        inline = enumerate(batch["inputConfig"]["requests"]["requests"])
        rows = [
            Row(r.get("metadata", {}).get("key", str(n)), path, r["request"]) for n, r in inline
        ]
    fields = {
        "displayName": batch.get("displayName"),
        "model": f"models/{asked.name}",
        "file": file,
    }
    return document(_job(state.add("gemini", "job", rows, fields, asked)))


def _job(job: Job) -> dict[str, Any]:
    counts = {
        "requestCount": str(len(job.rows)),
        "successfulRequestCount": str(len(job.said) - job.failures),
        "failedRequestCount": str(job.failures),
    }
    batch = {
        "displayName": job.fields["displayName"],
        "model": job.fields["model"],
        "createTime": job.timestamp,
        "state": f"BATCH_STATE_{job.state.replace('completed', 'succeeded').upper()}",
        "batchStats": counts,
    }
    if job.state == "completed" and job.fields["file"]:
        batch["output"] = {"responsesFile": f"files/{job.id}"}
    elif job.state == "completed":
        inline = [{"metadata": {"key": key}, **result} for key, result in _keyed(job)]
        batch["output"] = {"inlinedResponses": {"inlinedResponses": inline[::-1]}}
    failure = error_body(13, "the job failed") if job.state == "failed" else {}
    return {
        "name": f"batches/{job.id}",
        "metadata": batch,
        "done": job.state != "running",
        **failure,
    }


def _poll(state: State, asked: Asked) -> Answer:
    return document(_job(state.job(asked.name)))


def _list(state: State, asked: Asked) -> Answer:
    jobs, more = state.page("gemini", asked.query.get("pageToken"), asked.query.get("pageSize"))
    token = {"nextPageToken": jobs[-1].id} if more else {}
    return document({"operations": list(map(_job, jobs)), **token})


def _results(state: State, asked: Asked) -> Answer:
    return lines({"key": key, **result} for key, result in _keyed(state.job(asked.name)))


def _keyed(job: Job) -> list[tuple[str, dict[str, Any]]]:
    return [(row.id, _result(said)) for row, said in job.results() if said is not None]


def _result(said: Said) -> dict[str, Any]:
    if said.status is not None:
        return error_body(said.status, said.text)
    response = Gemini().finish(said.reason, said.usage)[-1]
    thought, text = {"text": said.reasoning, "thought": True}, {"text": said.text}
    response["candidates"][0]["content"]["parts"] = [thought, text] if said.reasoning else [text]
    return {"response": response}


ROUTES = [
    Route("reserve", "POST", "/files", _reserve),
    Route("upload", "POST", "/files/([^/]+)", _upload),
    Route("delete", "DELETE", "/files/([^/]+)", _delete),
    Route("results", "GET", "/files/([^/]+):download", _results),
    Route("create", "POST", "/models/([^/]+):batchGenerateContent", _create),
    Route("list", "GET", "/batches", _list),
    Route("poll", "GET", "/batches/([^/]+)", _poll),
]
