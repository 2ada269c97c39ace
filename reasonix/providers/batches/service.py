"""What every vendor's batch API does for us, and the part of it that they share."""

from __future__ import annotations

import abc
import contextlib
import json
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode, urlsplit

import attrs

from ...chunks import Done
from ...errors import APIError, ProtocolError, ReasonixError, StreamInterruptedError
from ...prices import priced
from ...results import Reply, Usage
from ...transport.call import Upload
from ...transport.framing import BARE
from ...wires import wire_named
from ...wires.batches import Answer, Listed, Status
from ...wires.body import Prepared, encode
from ...wires.decoder import WRONG_SHAPE, TurnDecoder
from ...wires.error_reader import ErrorReader
from ...wires.turn import MAX_REPLY, Turn
from ...wires.wire import Json
from .. import documents, estimate
from ..http import HTTPProvider
from .rows import Rows, committing

T = TypeVar("T")

#: How far our clock and the vendor's may differ, in seconds.
CLOCK_SLACK = 24 * 3600
#: A search reads so many pages whatever their dates say, since a miss would pay twice.
MIN_PAGES = 5
MAX_PAGES = 200
MAX_DOCUMENT = 4 * MAX_REPLY

Page = Callable[[Any], tuple[list[Any], dict[str, str]]]


class Intent(NamedTuple):
    """What we know of a job that we asked for, at the time `since`, without hearing its id."""

    label: str
    file: str | None
    size: int
    since: float


class Search(NamedTuple):
    """Its id, if it was found. Else `suspects` are running jobs that may turn out to be it."""

    id: str | None = None
    suspects: tuple[Listed, ...] = ()


class Service(abc.ABC):
    max_rows: int
    max_bytes: int

    def __init__(self, provider: HTTPProvider, cancel: threading.Event) -> None:
        self.provider = provider
        self._cancel = cancel
        self._errors: ErrorReader  # That of the latest call, which knows its secrets.
        parts = urlsplit(provider.endpoint.base_url)
        self._origin, self._base = f"{parts.scheme}://{parts.netloc}", parts.path
        self._endpoint = attrs.evolve(provider.endpoint, base_url=self._origin)

    @abc.abstractmethod
    def row(self, id: str, prepared: Prepared) -> Json:
        """Return one request as a line of a job."""

    def upload(self, rows: Rows) -> str | None:
        """Return the name of the file that now has the rows, if the job needs one."""
        return None

    @abc.abstractmethod
    def create(self, rows: Rows, file: str | None, commit: Callable[[], None]) -> str:
        """Return the new job's id. Unless `commit` has returned, no job can have been made."""

    @abc.abstractmethod
    def find(self, intent: Intent) -> Search:
        """Look for a job in the vendor's list. If that cannot show whether it exists, raise."""

    @abc.abstractmethod
    def status(self, id: str) -> Status: ...

    @abc.abstractmethod
    def answers(self, id: str, status: Status) -> Generator[Answer, None, None]:
        """Yield the results of a job that has ended, as they arrive."""

    def delete(self, label: str, file: str | None) -> None:  # noqa: B027
        """Delete a job's upload, if there is one. We may never have heard its name."""

    def reply(self, wire: str, answer: Answer, guess: int) -> Reply:
        """Return a row's reply at the discount, or raise its error. `guess` is its input tokens."""
        provider = self.provider
        if answer.error is not None:
            raise self.error(answer.error, answer.status, answer.request_id)
        turn = Turn(provider.target.vendor)
        turn.request_id = answer.request_id and self._errors.redact(answer.request_id)[:200]
        own = provider.wire if wire == provider.wire.name else wire_named(wire)
        decoder = TurnDecoder(own.events(turn), self._errors)
        try:
            decoder.feed([(BARE, json.dumps(answer.body))])
            if not decoder.whole:
                raise ProtocolError(f"{provider.name} sent a result that is not a whole answer")
            decoder.close()
        except ReasonixError as error:
            error.usage = turn.usage and self._priced(turn.usage, turn)
            raise
        reply = next(chunk.reply for chunk in decoder.take() if isinstance(chunk, Done))
        written = estimate.text_tokens(reply.reasoning + reply.text)
        usage = reply.usage or Usage(guess, written, estimated=True)
        return attrs.evolve(reply, usage=self._priced(usage, turn), provider=provider.name)

    def error(self, said: Any, status: int | None = None, id: str | None = None) -> APIError:
        text = said if isinstance(said, str) else json.dumps(said)
        error = self._errors.error(text, status, id and self._errors.redact(id)[:200])
        return attrs.evolve(error, message=str(error).replace("(in the stream", "(in a job", 1))

    def _priced(self, usage: Usage, turn: Turn) -> Usage:
        return priced(usage, self.provider.price, turn.billed._replace(batch=True))

    # Paths start at the host, since Gemini's files are outside the base URL.

    def _fetch(
        self, path: str, body: bytes | Upload | None = None, **how: Any
    ) -> documents.Fetched:
        client, cancel = self.provider.client, self._cancel
        fetched = documents.fetch(
            client, self._endpoint, path, body, cancel=cancel, limit=MAX_DOCUMENT, **how
        )
        self._errors = fetched.errors
        return fetched

    def _read(self, read: Callable[[Any], T], document: Any) -> T:
        try:
            return read(document)
        except WRONG_SHAPE:
            sample = self._errors.redact(json.dumps(document)[:4096])[:200]
            raise ProtocolError(
                f"{self.provider.name} sent what no batch API does: {sample}"
            ) from None

    def _post_once(self, path: str, document: Json, commit: Callable[[], None]) -> Any:
        body = encode(document)
        upload = committing(len(body), lambda: [body[:-1]], commit)
        return self._fetch(path, upload, repeatable=False).value

    def _pages(self, path: str, query: dict[str, str], page: Page) -> Iterator[list[Any]]:
        after: dict[str, str] = {}
        for _ in range(MAX_PAGES):
            items, after = self._read(page, self._fetch(f"{path}?{urlencode(query | after)}").value)
            yield items
            if not after:
                return
        raise ProtocolError(f"{self.provider.name} lists over {MAX_PAGES} pages")

    def _recent(
        self, pages: Iterator[list[Any]], listed: Callable[[Any], Listed], since: float
    ) -> Iterator[Listed]:
        """Yield the listed jobs, the newest first, up to a page on which all are from before."""
        for number, page in enumerate(pages, 1):
            jobs = [self._read(listed, item) for item in page]
            yield from jobs
            if number >= MIN_PAGES and all(is_before(job, since) for job in jobs):
                return

    def _by_mark(self, jobs: Iterator[Listed], intent: Intent) -> Search:
        for job in jobs:
            if intent.label in job.marks or intent.file in job.marks:
                return Search(job.id)
        return Search()

    def _lines(self, path: str, read: Callable[[Any], Answer]) -> Generator[Answer, None, None]:
        """A line that makes no sense is passed over. As the last, it shows a cut."""
        client, cancel, cut = self.provider.client, self._cancel, False
        lines = documents.lines(client, self._endpoint, path, cancel=cancel, limit=MAX_REPLY)
        with contextlib.closing(lines):
            for line in lines:
                cut = True
                try:
                    value = json.loads(line)
                    cut = False
                    answer = read(value)
                except WRONG_SHAPE:
                    continue
                yield answer
        if cut:
            raise StreamInterruptedError(f"{self.provider.name} cut its results", reason="eof")

    def _at_home(self, url: str) -> str | None:
        """Return the path of a URL that the vendor gave, unless the key would leave its host."""
        return url.removeprefix(self._origin) if url.startswith(f"{self._origin}/") else None

    def _remove(self, path: str, absent: tuple[int, ...] = (404,)) -> None:
        try:
            self._fetch(path, method="DELETE")
        except APIError as error:
            if error.status not in absent:
                raise


def is_before(job: Listed, since: float) -> bool:
    return job.created is not None and job.created < since - CLOCK_SLACK
