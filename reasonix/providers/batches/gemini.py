"""Jobs at Gemini."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Generator
from urllib.parse import quote

from ...errors import APIError, ProtocolError
from ...wires.batches import Answer, Status, gemini
from ...wires.batches.values import required
from ...wires.body import Prepared, encode
from ...wires.decoder import WRONG_SHAPE
from ...wires.wire import Json
from .rows import Rows
from .service import Intent, Search, Service

_TYPE = "application/jsonl"


class GeminiService(Service):
    max_rows, max_bytes = gemini.MAX_ROWS, gemini.MAX_BYTES

    def row(self, id: str, prepared: Prepared) -> Json:
        return gemini.row(id, prepared.body)

    def upload(self, rows: Rows) -> str | None:
        if rows.count <= gemini.INLINE_ROWS and rows.size <= gemini.INLINE_BYTES:
            return None
        path = f"{self._under('upload')}/files"
        # We choose its name, so that it can be deleted whether or not we hear back.
        file = {"name": f"files/{rows.label}", "displayName": rows.label, "mimeType": _TYPE}
        opening = {
            "X-Goog-Upload-Protocol": "resumable",
            "X-Goog-Upload-Command": "start",
            "X-Goog-Upload-Header-Content-Length": str(rows.size),
            "X-Goog-Upload-Header-Content-Type": _TYPE,
        }
        head = self._fetch(path, encode({"file": file}), headers=opening).head
        url = head.headers.get("x-goog-upload-url")
        if not url:
            raise ProtocolError(f"{self.provider.name} named no address for the upload")
        whole = {"X-Goog-Upload-Command": "upload, finalize", "X-Goog-Upload-Offset": "0"}
        uploaded = self._fetch(
            self._at_home(url) or f"{path}?{url.partition('?')[2]}",
            rows.upload(),
            headers={**whole, "Content-Type": _TYPE},
            repeatable=False,
        )
        return self._read(lambda it: required(it["file"]["name"]), uploaded.value)

    def create(self, rows: Rows, file: str | None, commit: Callable[[], None]) -> str:
        inline = [] if file else list(map(json.loads, b"".join(rows.blocks()).splitlines()))
        model = quote(self.provider.target.model.removeprefix("models/"), safe="")
        path = f"{self._base}/models/{model}:batchGenerateContent"
        job = self._post_once(path, gemini.creation(rows.label, file, inline), commit)
        return self._read(lambda it: required(it["name"]), job)

    def find(self, intent: Intent) -> Search:
        pages = self._pages(f"{self._base}/batches", {"pageSize": "50"}, gemini.page)
        return self._by_mark(self._recent(pages, gemini.listed, intent.since), intent)

    def status(self, id: str) -> Status:
        return self._read(gemini.status, self._fetch(self._base + _named("batches", id)).value)

    def answers(self, id: str, status: Status) -> Generator[Answer, None, None]:
        for results in status.results:
            if isinstance(results, str):
                yield from self._download(results)
                continue
            for line in results:
                with contextlib.suppress(*WRONG_SHAPE):
                    yield gemini.answer(line)

    def delete(self, label: str, file: str | None) -> None:
        self._remove(self._base + _named("files", file or label), absent=(403, 404))

    def _download(self, file: str) -> Generator[Answer, None, None]:
        route = f"{_named('files', file)}:download?alt=media"
        try:
            yield from self._lines(self._base + route, gemini.answer)
        except APIError as error:
            if error.status not in (301, 302, 303, 307, 308):  # We follow no redirect.
                raise
            yield from self._lines(self._under("download") + route, gemini.answer)

    def _under(self, service: str) -> str:
        """Return the base path with `service` before its version, as in /upload/v1beta."""
        prefix, _, version = self._base.rpartition("/")
        return f"{prefix}/{service}/{version}"


def _named(kind: str, name: str) -> str:
    return f"/{kind}/{quote(name.removeprefix(kind + '/'), safe='')}"
