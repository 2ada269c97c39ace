"""A batch's output file: the input's columns, then the answer's."""

from __future__ import annotations

import csv
import json
import os
import re
from collections.abc import Callable
from typing import IO, Any

from ...results import Outcome
from .table import JSON_LINES, Row, Table
from .template import EmptyRow, as_text, fold

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@＝＋－＠]").match
_NUMBER = re.compile(r"[-+]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?%?").fullmatch
_STATUS = {"length": "truncated", "content_filter": "filtered", "other": "truncated"}


def status_of(outcome: Outcome[Any]) -> str:
    if isinstance(outcome.error, EmptyRow):
        return "empty"
    return _STATUS.get(outcome.result.finish_reason or "", "ok") if outcome.result else "failed"


class Report:
    """Writes to `file` in the format that `path` suggests, else in that of the input."""

    def __init__(
        self, file: IO[str], path: str, table: Table, schema: dict[str, Any] | None
    ) -> None:
        suffix = os.path.splitext(path)[1].lower()
        delimiter = {".tsv": "\t", ".tab": "\t"}.get(suffix, ";" if table.delimiter == ";" else ",")
        as_json = suffix in JSON_LINES or (table.is_json and suffix not in (".csv", ".tsv", ".tab"))
        self._file = file
        self._csv = None if as_json else csv.writer(file, delimiter=delimiter)
        self._kept = table.kept
        self._fields = list((schema or {}).get("properties", ()))
        self._has_schema = schema is not None
        self._names: list[str] = []
        for name in (table.columns[index] for index in table.kept):
            self._names.append(_unused(name, self._names.__contains__, "_") if as_json else name)
        for name in (*(self._fields or ["answer"]), "status", "error"):
            self._names.append(
                _unused(name, lambda n: fold(n) in map(fold, self._names), "result_")
            )
        if self._csv:
            # Excel reads UTF-8 only after a BOM, so a file that came from there gets one.
            file.write("" if table.encoding == "utf-8" else "\ufeff")
            self._csv.writerow(map(_cell, self._names))

    def write(self, row: Row, outcome: Outcome[Any]) -> None:
        result = outcome.result
        answer = result and (result.output if self._has_schema else result.text)
        fields = answer if isinstance(answer, dict) else {}
        answers = [fields.get(name) for name in self._fields] or [answer]
        added = [*answers, status_of(outcome), outcome.error and str(outcome.error)]
        if self._csv:
            self._csv.writerow(map(_cell, [*map(row.get, self._kept), *added]))
        else:
            record = {
                name: row[index] for name, index in zip(self._names, self._kept) if index in row
            }
            record.update(zip(self._names[len(self._kept) :], added))
            self._file.write(json.dumps(record) + "\n")


def _unused(name: str, taken: Callable[[str], bool], prefix: str) -> str:
    while taken(name):
        name = prefix + name
    return name


def _cell(value: Any) -> str:
    text = as_text(value).replace("\0", "")
    return f"'{text}" if _FORMULA(text) and not _NUMBER(text) else text
