"""What the scripted batch service holds, and the form of its routes."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import attrs

from ...results import Usage
from ..steps import Step


class Row(NamedTuple):
    id: str
    path: str
    body: Any


class Said(NamedTuple):
    """A whole reply. With a `status`, it is an error, and `text` is its message."""

    text: str
    reasoning: str = ""
    reason: str = "stop"
    usage: Usage = Usage()
    status: int | None = None

    @classmethod
    def of(cls, steps: Iterable[Step]) -> Said:
        *before, (kind, args) = steps
        if kind in ("refuse", "fail"):
            return cls(args[1], status=args[0])
        if kind != "finish":
            return cls("the generation broke off", status=500)
        text = "".join(step.args[0] for step in before if step.kind in ("say", "cite", "token"))
        reasoning = "".join(step.args[0] for step in before if step.kind == "think")
        return cls(text, reasoning, *args)


@attrs.define
class Job:
    """``state`` is ``"running"``, or how it ended."""

    id: str
    vendor: str
    rows: list[Row] = attrs.field(repr=False)
    #: What the client sent besides the rows.
    fields: dict[str, Any]
    headers: Mapping[str, str] = attrs.field(repr=False)
    state: str = "running"
    created: float = attrs.Factory(time.time)
    #: The replies to the first rows.
    said: list[Said] = attrs.field(factory=list, repr=False)

    @property
    def failures(self) -> int:
        return sum(said.status is not None for said in self.said)

    @property
    def timestamp(self) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.created))

    def results(self) -> list[tuple[Row, Said | None]]:
        """The last row comes first, since no vendor keeps their order."""
        return list(itertools.zip_longest(self.rows, self.said))[::-1]


class Upload(NamedTuple):
    name: str
    data: bytes


class Asked(NamedTuple):
    """`name` is the id in the path, and `url` the service's own address, with no path."""

    name: str
    query: dict[str, str]
    headers: Mapping[str, str]
    body: bytes
    url: str


class Answer(NamedTuple):
    body: bytes
    headers: Mapping[str, str] = {}


class State:
    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.files: dict[str, Upload] = {}
        self._numbers = itertools.count(1)

    def new_id(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def add(self, vendor: str, prefix: str, rows: list[Row], fields: Any, asked: Asked) -> Job:
        if not rows or len({row.id for row in rows}) < len(rows):
            raise ValueError("a job needs rows, each with an id of its own")
        if any(row.body.get("stream") or "stream_options" in row.body for row in rows):
            raise ValueError("a row cannot stream")
        self.jobs.append(Job(self.new_id(prefix), vendor, rows, fields, asked.headers))
        return self.jobs[-1]

    def job(self, id: str) -> Job:
        for job in self.jobs:
            if job.id == id:
                return job
        raise FileNotFoundError(id)

    def file(self, id: str) -> Upload:
        if id not in self.files:
            raise FileNotFoundError(id)
        return self.files[id]

    def page(self, vendor: str, after: str | None, size: str | None) -> tuple[list[Job], bool]:
        """Return jobs, the newest first, and whether more follow."""
        jobs = [job for job in reversed(self.jobs) if job.vendor == vendor]
        start = jobs.index(self.job(after)) + 1 if after else 0
        end = start + int(size or 20)
        return jobs[start:end], end < len(jobs)


class Route(NamedTuple):
    """`pattern` is for the path below the API's version; a group is the name in it."""

    step: str
    method: str
    pattern: str
    answer: Callable[[State, Asked], Answer]


def document(value: Any, **headers: str) -> Answer:
    named = {name.replace("_", "-"): text for name, text in headers.items()}
    return Answer(json.dumps(value).encode(), {"Content-Type": "application/json", **named})


def lines(values: Iterable[Any]) -> Answer:
    body = b"".join(json.dumps(value).encode() + b"\n" for value in values)
    return Answer(body, {"Content-Type": "application/jsonl"})
