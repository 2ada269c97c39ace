"""Jobs at Anthropic. They have no label, so ours is in the id of each row."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from urllib.parse import quote

from ...errors import APIError, ProtocolError
from ...wires.batches import Answer, Listed, Status, anthropic
from ...wires.batches.values import required
from ...wires.body import Prepared
from ...wires.wire import Json
from .rows import Rows, committing
from .service import Intent, Search, Service, is_before

_OPENING = b'{"requests":['


class AnthropicService(Service):
    max_rows, max_bytes = anthropic.MAX_ROWS, anthropic.MAX_BYTES

    def row(self, id: str, prepared: Prepared) -> Json:
        return anthropic.row(id, prepared.body)

    def create(self, rows: Rows, file: str | None, commit: Callable[[], None]) -> str:
        def start() -> Iterator[bytes]:
            yield _OPENING
            yield from (block.replace(b"\n", b",") for block in rows.blocks(rows.size - 1))
            yield b"]"

        body = committing(len(_OPENING) + rows.size + 1, start, commit)
        job = self._fetch(self._path(), body, headers=rows.headers, repeatable=False).value
        return self._read(lambda it: required(it["id"]), job)

    def find(self, intent: Intent) -> Search:
        suspects = []
        pages = self._pages(self._path(), {"limit": "100"}, anthropic.page)
        for job in self._recent(pages, anthropic.listed, intent.since):
            if job.status.total not in (0, intent.size):
                continue
            if not job.status.ended:  # The list may lag behind the job itself.
                job = job._replace(status=self.status(job.id))
            if not job.status.ended:
                suspects.append(job)
            elif self._is_ours(job, intent):
                return Search(job.id)
        return Search(suspects=tuple(suspects))

    def status(self, id: str) -> Status:
        return self._read(anthropic.status, self._fetch(self._path(id)).value)

    def answers(self, id: str, status: Status) -> Generator[Answer, None, None]:
        named = self._at_home(str(status.results[0])) if status.results else None
        return self._lines(named or f"{self._path(id)}/results", anthropic.answer)

    def _is_ours(self, job: Listed, intent: Intent) -> bool:
        try:
            with contextlib.closing(self.answers(job.id, job.status)) as answers:
                first = next(answers, None)
            if first is None:
                raise ProtocolError(f"the job {job.id} has no results to know it by")
        except (APIError, ProtocolError):
            if is_before(job, intent.since):  # Old results are not kept.
                return False
            raise
        return first.id.startswith(intent.label)

    def _path(self, id: str | None = None) -> str:
        jobs = f"{self._base}/messages/batches"
        return jobs if id is None else f"{jobs}/{quote(id, safe='')}"
