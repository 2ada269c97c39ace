"""The rows of one job, gathered on the disk."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator

from ...transport.call import Upload

_BLOCK = 2**16


class Rows:
    """Lines of JSON that go to one `wire` with the same `headers`, in a file without a name."""

    def __init__(self, label: str, wire: str, headers: dict[str, str]) -> None:
        self.label, self.wire, self.headers = label, wire, headers
        self.count = self.size = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        # Guards the file's position: the reader thread of a try that was cut may still be here.
        self._lock = threading.Lock()

    def add(self, line: bytes) -> None:
        self._file.write(line + b"\n")
        self.count += 1
        self.size += len(line) + 1

    def blocks(self, end: int | None = None) -> Iterator[bytes]:
        end = self.size if end is None else end
        for offset in range(0, end, _BLOCK):
            with self._lock:
                self._file.seek(offset)
                block = self._file.read(min(_BLOCK, end - offset))
            yield block

    def upload(self, before: bytes = b"", after: bytes = b"") -> Upload:
        def pieces() -> Iterator[bytes]:
            if before:
                yield before
            yield from self.blocks()
            if after:
                yield after

        return Upload(len(before) + self.size + len(after), pieces)

    def close(self) -> None:
        self._file.close()


def committing(
    size: int, start: Callable[[], Iterable[bytes]], commit: Callable[[], None]
) -> Upload:
    """Return a JSON object of `size` bytes, whose closing brace is sent only after `commit`.

    Until then, the vendor cannot have acted on it. `start` yields all that comes before the brace.
    """

    def pieces() -> Iterator[bytes]:
        yield from start()
        commit()
        yield b"}"

    return Upload(size, pieces)
