"""reasonix batch"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import os
import shutil
import sys
import tempfile

import tqdm

from ...batch import run_many
from ...errors import ConfigError, ReasonixError
from ...formats import textfile
from .. import options
from ..terminal import note
from .report import Report, status_of
from .table import Table
from .template import Template


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help="a CSV, TSV, JSON Lines or plain text file")
    parser.add_argument("--prompt", required=True, help="with placeholders, such as {text}")
    parser.add_argument("-o", "--output", required=True, help="a .csv, .tsv or .jsonl file")
    options.add_model_flags(parser)
    options.add_schema_flag(parser)
    parser.add_argument("--workers", metavar="N", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--per-minute", metavar="N", type=float, help="the most requests a minute")


def run(args: argparse.Namespace) -> int:
    template = Template(args.prompt)
    table, schema = Table(args.input, template.names), options.schema_from(args)
    journal = f"{args.output}.journal"
    _check_output(args.output, journal, args.input)
    rows, asked = itertools.tee(table)
    outcomes = run_many(
        options.agent_from(args, announce=False),
        asked,
        prepare=lambda row: template.fill(table.values(row)),
        output=schema,
        workers=args.workers,
        per_minute=args.per_minute,
        journal=journal,
    )
    if table.skipped:
        note(f"the header is row {table.skipped + 1}; the rows above it are left out")
    counts: collections.Counter[str] = collections.Counter()
    first_error = None
    # The draft has no name, so that not even kill -9 leaves one behind.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="") as draft:
        report = Report(draft, args.output, table, schema)
        bar = tqdm.tqdm(total=table.size, unit="row", disable=not sys.stderr.isatty())
        try:
            with bar, contextlib.closing(outcomes):
                for outcome, row in zip(outcomes, rows):
                    report.write(row, outcome)
                    status = status_of(outcome)
                    counts[status] += 1
                    if status == "failed":
                        first_error = first_error or outcome.error
                    counts["resumed"] += outcome.resumed
                    usage = getattr(outcome.result or outcome.error, "usage", None)
                    if usage and not outcome.resumed:
                        counts["tokens"] += usage.input_tokens + usage.output_tokens
                    bar.set_postfix(failed=counts["failed"], tokens=counts["tokens"], refresh=False)
                    bar.update()
        except KeyboardInterrupt:
            note("stopped. Finished rows are kept: the same command goes on from here.")
            raise
        draft.seek(0)
        with textfile.replacing(args.output) as file:
            shutil.copyfileobj(draft, file)
    kinds = ("ok", "truncated", "filtered", "empty", "failed")
    tally = ", ".join(
        f"{counts[kind]} {kind}" for kind in kinds if counts[kind] or kind in ("ok", "failed")
    )
    note(
        f"{table.size} rows: {tally}; {counts['resumed']} resumed; "
        f"{counts['tokens']} tokens; wrote {args.output}"
    )
    if first_error:
        raise ReasonixError(
            f"the same command tries the failed rows again. The first: {first_error}"
        )
    return 0


def _check_output(output: str, journal: str, source: str) -> None:
    for path in filter(os.path.exists, (output, journal)):
        if os.path.samefile(path, source):
            raise ConfigError(f"{path} is the input. Choose another name for the output.")
        if not os.path.isfile(path):
            raise ConfigError(f"{path} is not a regular file")
    if output == "-" or output.lower().endswith((".xlsx", ".xls", ".ods")):
        raise ConfigError("the output must be a .csv, .tsv or .jsonl file")
