"""Jobs at OpenAI, and at those who copy its batch API."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator
from typing import Any
from urllib.parse import quote

from ...transport.retry import cancelled
from ...wires.batches import Answer, Status, openai
from ...wires.batches.values import required
from ...wires.body import Prepared
from ...wires.wire import Json
from ..http import HTTPProvider
from .rows import Rows
from .service import Intent, Search, Service

#: Azure checks a new file, and takes no job for it until then. We look so often, so many times.
FILE_POLL, FILE_POLLS = 2.0, 300


class OpenAIService(Service):
    def __init__(self, provider: HTTPProvider, cancel: threading.Event) -> None:
        super().__init__(provider, cancel)
        self._dialect = openai.DIALECTS[provider.service]
        self.max_rows, self.max_bytes = self._dialect.max_rows, self._dialect.max_bytes

    def row(self, id: str, prepared: Prepared) -> Json:
        return openai.row(self._dialect, prepared.wire.name, id, prepared.body)

    def upload(self, rows: Rows) -> str:
        boundary = os.urandom(16).hex()
        uploaded = self._fetch(
            self._base + self._dialect.upload_path,
            rows.upload(*openai.form(self._dialect, rows.label, boundary)),
            headers={"Content-Type": f"multipart/form-data; boundary={boundary}"},
            repeatable=False,  # A second copy would never be deleted.
        ).value
        file = self._read(_id, uploaded)
        for _ in range(FILE_POLLS):
            if self._read(lambda it: it.get("status"), uploaded) not in ("pending", "running"):
                break
            if self._cancel.wait(FILE_POLL):
                raise cancelled(self.provider.name)
            uploaded = self._fetch(self._file(file)).value
        return file

    def create(self, rows: Rows, file: str | None, commit: Callable[[], None]) -> str:
        body = openai.creation(self._dialect, rows.wire, rows.label, file)
        return self._read(openai.created, self._post_once(f"{self._base}/batches", body, commit))

    def find(self, intent: Intent) -> Search:
        pages = self._pages(f"{self._base}/batches", {"limit": "100"}, openai.page)
        return self._by_mark(self._recent(pages, openai.listed, intent.since), intent)

    def status(self, id: str) -> Status:
        path = f"{self._base}/batches/{quote(id, safe='')}"
        return self._read(openai.status, self._fetch(path).value)

    def answers(self, id: str, status: Status) -> Generator[Answer, None, None]:
        for file in status.results:
            yield from self._lines(f"{self._file(str(file))}/content", openai.answer)

    def delete(self, label: str, file: str | None) -> None:
        for id in [file] if file else self._files_named(openai.file_name(label)):
            self._remove(self._file(id))

    def _files_named(self, name: str) -> list[str]:
        def matches(page: list[Any]) -> list[str]:
            return [_id(file) for file in page if file.get("filename") == name]

        pages = self._pages(f"{self._base}/files", {"purpose": self._dialect.purpose}, openai.page)
        return [id for page in pages for id in self._read(matches, page)]

    def _file(self, id: str) -> str:
        return f"{self._base}/files/{quote(id, safe='')}"


def _id(document: Any) -> str:
    return required(document["id"])
