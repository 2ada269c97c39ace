"""reasonix batch"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import sys

import tqdm

from ...batch import run_many
from ...errors import ReasonixError
from .. import options
from ..terminal import note
from .report import Report, check_output, status_of
from .table import Table, add_input_flags
from .template import Template


def configure(parser: argparse.ArgumentParser) -> None:
    add_input_flags(parser)
    parser.add_argument("--prompt", required=True, help="with placeholders, such as {text}")
    parser.add_argument("-o", "--output", required=True, help="a .csv, .tsv or .jsonl file")
    options.add_model_flags(parser)
    options.add_schema_flag(parser)
    parser.add_argument("--workers", metavar="N", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--per-minute", metavar="N", type=float, help="the most requests a minute")


def run(args: argparse.Namespace) -> int:
    template = Template(args.prompt)
    table = Table(args.input, template.names, encoding=args.encoding, sheet=args.sheet)
    schema = options.schema_from(args)
    journal = f"{args.output}.journal"
    check_output(args.output, journal, args.input)
    report = Report(args.output, table, schema)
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
    table.check_unchanged()
    report.save()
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
