"""``reasonix batch``: a prompt for each row of a file, with the answers in another file."""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .. import textfile
from ..attachments import File, Image, attach, is_url, media_type_of
from ..batch.forecast import USUAL_OUTPUT, Survey, survey
from ..batch.migrations import FORMAT
from ..batch.plan import BatchPlan
from ..batch.runner import outcomes
from ..batch.vendors.jobs import JobsRunning
from ..batch.vendors.run import VendorRun
from ..checks import check_count, check_number
from ..config import file
from ..config.connect import load_config
from ..context import CallContext
from ..errors import ConfigError, CostLimitError, ReasonixError
from ..ledger import Ledger
from ..messages import Message, parts_of
from ..providers.provider import Provider
from ..request import Request, RequestLike
from ..results import Usage
from ..transport.policy import Timeouts
from . import options
from .compare import report
from .compare.expected import Expected
from .compare.scores import Comparison, Variant
from .progress import FailureStreak, Progress
from .tables.output import BatchOutput, check_output, open_journal
from .tables.table import Row, Table, Template, add_input_flags
from .terminal import dollars, harmless, note

MAX_ATTACHMENT = 50 * 2**20
#: Seconds that a row may go without output.
STALL = 15 * 60.0
#: The exit code for jobs that still run: sysexits.h's "try again later".
STILL_RUNNING = 75

_KEPT = "Finished rows are kept: the same command goes on from here."


class _FileName(str):
    """A value of --prompt-file. It shares a list with those of --prompt, to keep their order."""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    prompts: dict[str, Any] = {"action": "append", "dest": "prompts"}
    add("--prompt", metavar="PROMPT", **prompts, help="with placeholders, as in {text}; repeatable")
    add("--prompt-file", metavar="FILE", type=_FileName, **prompts, help="the same, from a file")
    add("-o", "--output", required=True, help="a .csv, .tsv, .xlsx or .jsonl file")
    add_input_flags(parser)
    add("--attach", metavar="PATH", action="append", help="an image or PDF, such as {photo}")
    options.add_model_flags(parser, several=True)
    options.add_schema_flag(parser)
    right = "score against this column of right answers; repeatable"
    add("--expect", metavar="[FIELD=]COLUMN", action="append", default=[], help=right)
    add("--report", metavar="FILE", help="write the comparison to an .html or .json file")
    add("--workers", metavar="N", type=int, default=8, help="default: %(default)s")
    add("--per-minute", metavar="N", type=float, help="the most requests a minute")
    add("--timeout", metavar="SECONDS", type=float, help="the longest that a row may take")
    add("--stall", metavar="SECONDS", type=float, help=f"or go without output; default: {STALL:g}")
    add("--keep-going", action="store_true", help="try every row, though all keep failing")
    add("--dry-run", action="store_true", help="send nothing; show the first prompt and the cost")
    add("--limit", metavar="N", type=int, help="do only the first rows")
    add("--max-cost", metavar="DOLLARS", help="stop at this cost")
    add("--vendor-batch", action="store_true", help="use the vendor's batch API, at its discount")
    add("--no-wait", action="store_true", help=f"exit with {STILL_RUNNING} while its jobs run")
    options.add_server_moved_flag(parser)


def run(args: argparse.Namespace) -> int:
    command = _Command(args)
    if args.dry_run:
        command.dry_run()
        return 0
    try:
        command.run()
    except JobsRunning as running:
        note(f"{running}. The same command collects them.")
        return STILL_RUNNING
    except KeyboardInterrupt:
        note(f"stopped. {'Jobs go on at the vendor. ' if args.vendor_batch else ''}{_KEPT}")
        raise
    except CostLimitError as error:
        if args.vendor_batch:
            raise
        command.compare()
        raise CostLimitError(f"{error} {_KEPT}") from None
    finally:
        command.note_cost()
    command.compare()
    command.summarise()
    return 0


class _Command:
    """One run of the command. Making it checks the flags and the input, and sends nothing."""

    def __init__(self, args: argparse.Namespace) -> None:
        _check_flags(args)
        self._output, self._journal = args.output, f"{args.output}.journal"
        prompts, schema = _prompts(args), options.schema_from(args)
        self._requests = [_Requests(text, args.attach or (), args.input) for text in prompts]
        used = {name: typed for each in self._requests for name, typed in each.names.items()}
        expected = Expected(args.expect, schema, used)
        self._table = table = Table(
            args.input, {**used, **expected.columns}, encoding=args.encoding, sheet=args.sheet
        )
        sources = [args.input, *(each for each in args.prompts if isinstance(each, _FileName))]
        for source in sources:
            check_output(args.output, self._journal, source)
        self._report = args.report
        if args.report is not None:
            report.check_path(args.report, [*sources, args.output, args.schema])
        self._total = min(table.size, args.limit or table.size)
        providers = _providers(args)
        variants = [(text, provider) for text in prompts for provider in providers]
        self._variants = [Variant(n, *each) for n, each in enumerate(variants, 1)]
        self._results = BatchOutput(
            args.output, table, schema, variants=len(variants), scored=bool(args.expect)
        )
        self._comparison = None
        if len(variants) > 1 or args.expect or args.report:
            expected.check(map(table.values, self._rows()))
            self._comparison = Comparison(self._variants, expected, used, args.input, table.size)
        self._ledger = Ledger()
        streaks = [FailureStreak(args.workers, self._total * len(prompts)) for _ in providers]
        self._progress = Progress(
            self._total * len(variants), self._ledger, [] if args.keep_going else streaks
        )
        agent, *other_agents = (options.agent_from(args, provider) for provider in providers)
        self._plan = BatchPlan(
            agent,
            other_agents=other_agents,
            prepare=lambda item: item[0].for_row(table.values(item[1])),
            output=schema,
            workers=args.workers,
            per_minute=args.per_minute,
            journal=self._journal,
            cancel=CallContext().child(ledger=self._ledger),
            timeout=args.timeout,
            max_cost=args.max_cost,
            vendor_batch=args.vendor_batch,
            wait=not args.no_wait,
            server_moved=args.server_moved,
            listener=self._progress,
        )
        self._counts: collections.Counter[str] = collections.Counter()
        self._first_error: Exception | None = None
        table.describe()

    def dry_run(self) -> None:
        """Print the rows to do, the first prompt, and the estimated cost."""
        if self._plan.vendor_batch:
            VendorRun(self._plan)  # For its checks.
        variants, discounted = self._variants, self._plan.vendor_batch
        surveys = survey(self._plan, self._journal, self._items(), len(variants))
        for variant, found in zip(variants, surveys):
            if len(variants) > 1:
                print(harmless(f"Variant {variant.number}, {variant.model}"))
            _show_forecast(found, self._total, discounted=discounted)
            if len(variants) > 1:
                print()
        if len(variants) > 1:
            usage = sum((found.forecast.usage for found in surveys), Usage())
            print(f"All {len(variants)} variants: {dollars(usage) or 'the cost is unknown'}")

    def run(self) -> None:
        """Do the rows, and write the output once all have ended."""
        results = outcomes(self._plan, self._items())
        by_row = zip(*[results] * len(self._variants))
        with self._progress, contextlib.closing(results):
            for answers, row in zip(by_row, self._rows()):
                correct: Sequence[bool | None] = [None]
                if self._comparison is not None:
                    answers = tuple(map(Variant.with_cost, self._variants, answers))
                    correct = self._comparison.add(self._table.values(row), answers)
                for outcome, status in zip(answers, self._results.add(row, answers, correct)):
                    self._counts.update({status: 1, "resumed": int(outcome.resumed)})
                    if status == "failed":
                        self._first_error = self._first_error or outcome.error
            self._progress.complete(self._counts["failed"])
        self._table.check_unchanged()
        with contextlib.closing(open_journal(self._journal, FORMAT)) as journal:
            self._results.save(journal)

    def compare(self) -> None:
        """Print the comparison and write its report, over the rows that every variant has done."""
        if self._comparison is None:
            return
        with contextlib.closing(self._comparison) as comparison:
            if comparison.rows:
                report.show(comparison)
            if comparison.rows and self._report is not None:
                report.save(comparison, self._report)
                note(f"the report is {self._report}")

    def note_cost(self) -> None:
        """Print the run's cost, on a line of its own, since scripts read the summary."""
        if cost := dollars(self._ledger.usage):
            note(f"this run cost {cost}")

    def summarise(self) -> None:
        """Print how many rows have each status, and raise if any failed."""
        counts, usage = self._counts, self._ledger.usage
        kinds = ("ok", "truncated", "filtered", "empty", "failed")
        tally = ", ".join(
            f"{counts[kind]} {kind}" for kind in kinds if counts[kind] or kind in ("ok", "failed")
        )
        if self._total < self._table.size:
            note(f"--limit left out {self._table.size - self._total} rows")
        times = f" x {len(self._variants)} variants" if len(self._variants) > 1 else ""
        note(
            f"{self._total} rows{times}: {tally}; {counts['resumed']} resumed; "
            f"{usage.input_tokens + usage.output_tokens} tokens; wrote {self._output}"
        )
        if self._first_error:
            raise ReasonixError(
                f"the same command tries the failed rows again. The first: {self._first_error}"
            )

    def _rows(self) -> Iterator[Row]:
        return itertools.islice(self._table, self._total)

    def _items(self) -> Iterator[tuple[_Requests, Row]]:
        """Yield each row once for each variant. The plan deals them to the models in turn."""
        for row in self._rows():
            for requests in self._requests:
                yield from [(requests, row)] * len(self._plan.tasks)


def _prompts(args: argparse.Namespace) -> list[str]:
    if not args.prompts:
        raise ConfigError("one of --prompt and --prompt-file is required")
    texts = [
        textfile.read(each, keep_fence=True).strip() if isinstance(each, _FileName) else each
        for each in args.prompts
    ]
    for number, text in enumerate(texts, 1):
        if (first := texts.index(text) + 1) < number:
            raise ConfigError(f"prompts {first} and {number} are the same. Leave one out.")
    return texts


def _providers(args: argparse.Namespace) -> list[Provider]:
    refs = args.models or [options.default_model()]
    flags = [f"--{name.replace('_', '-')}" for name in options.VENDOR_FLAGS if getattr(args, name)]
    if flags and len(refs) > 1:
        members = [member for ref in refs for member in load_config().members(ref.strip())]
        vendors = sorted({member.partition("/")[0].lower() for member in members})
        if len(vendors) > 1:
            raise ConfigError(
                f"{flags[0]} is for one vendor, and the models are of {' and '.join(vendors)}. "
                f"Give each its address and key in its variables, or in {file.location()}."
            )
    # An upload gives no output, however well it goes.
    timeouts = Timeouts(stall=args.stall or (None if args.vendor_batch else STALL))
    providers = [
        options.provider_from(args, ref, timeouts=timeouts, needs_key=not args.dry_run)
        for ref in refs
    ]
    names = [provider.name for provider in providers]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ConfigError(f"-m names {twice} twice. Leave one out.")
    return providers


class _Requests:
    """Makes each row's request from the templates of the prompt and of its attachments' paths.

    A relative path starts at the working directory, or beside the input file, `source`.
    """

    def __init__(self, prompt: str, attachments: Sequence[str], source: str) -> None:
        self._prompt = Template(prompt, constant=bool(attachments))
        self._attachments = [Template(text, constant=True) for text in attachments]
        self._folder = os.path.dirname(source)
        #: The placeholders as they were typed, by their folded names.
        self.names = dict(self._prompt.names)
        for text, template in zip(attachments, self._attachments):
            self.names.update(template.names)
            if not template.names and not is_url(text):
                self._locate(text, ' For a column, write --attach "{column}".')
        if not self.names:
            raise ConfigError("the prompt or --attach needs a placeholder, such as {text}")

    def for_row(self, values: Mapping[str, Any]) -> RequestLike:
        named = [each for each in self._attachments if not (each.names and each.is_empty(values))]
        text = self._prompt.fill(values, even_empty=any(each.names for each in named))
        parts = [self._load(each.fill(values, even_empty=True).strip()) for each in named]
        return [Message("user", [text, *parts])] if parts else text

    def _load(self, name: str) -> Image | File:
        if is_url(name):
            return attach(name)
        path = self._locate(name)
        if os.path.getsize(path) > MAX_ATTACHMENT:
            raise ConfigError(f"{name} is over the limit of {MAX_ATTACHMENT >> 20} MiB")
        # By its bytes, not its name: a stranger's cell must not send our keys or code to a vendor.
        try:
            data = File(path, media_type="application/octet-stream").data or b""
            kind = media_type_of(data) or ""
        except ConfigError as error:
            raise ConfigError(f"cannot attach {name}: {error}") from None
        if kind.startswith("image/"):
            return Image(data)
        if kind != "application/pdf":
            raise ConfigError(f"cannot attach {name}: it is not an image or a PDF")
        return File(data, name=os.path.basename(path))

    def _locate(self, name: str, advice: str = "") -> str:
        """Return the path of the one file that `name` can mean."""
        for spelling in name, name.replace("\\", "/"):
            places = spelling, os.path.join(self._folder, spelling)
            found = list(filter(os.path.isfile, places))
            if len(found) == 2 and not os.path.samefile(*found):
                raise ConfigError(
                    f"{name} is both here and in {self._folder}. Give its whole path."
                )
            if found:
                return found[0]
        raise ConfigError(f"cannot attach {name[:200]}: there is no such file.{advice}")


def _check_flags(args: argparse.Namespace) -> None:
    if args.limit is not None:
        check_count("--limit", args.limit)
    if args.stall is not None:
        check_number("--stall", args.stall, zero=False)
    if args.no_wait and not args.vendor_batch:
        raise ConfigError("--no-wait is for --vendor-batch")


def _show_forecast(found: Survey, total: int, *, discounted: bool) -> None:
    forecast, usage = found.forecast, found.forecast.usage
    counts = f"{total} rows: {forecast.to_do} to do, {forecast.finished} already in the journal"
    if found.at_vendor:
        counts += f", {found.at_vendor} in the vendor's jobs"
    if found.unfit:
        counts += f", {found.unfit} that cannot be sent (the first: {found.first_error})"
    print(harmless(counts))
    if found.first is None:
        return
    print(f"\nThe first prompt:\n{harmless(_request_text(found.first))}\n")
    fee = forecast.unknown_fee
    unknown = f"no fee is known for {fee}" if fee else "no price is known for this model"
    cost = dollars(usage) or unknown
    if discounted and usage.cost is not None:
        cost += " at the batch discount"
    print(
        f"Estimate: {usage.input_tokens} input tokens, {usage.output_tokens} output tokens; {cost}"
    )
    if forecast.is_measured:
        print("That is with answers as long as those in the journal.")
    else:
        length = found.first.max_tokens or USUAL_OUTPUT
        print(f"That is with answers of {length} tokens. Run with --limit 5 to measure them.")


def _request_text(request: Request) -> str:
    lines = []
    for message in request.messages:
        speaker = "" if message.role == "user" else f"[{message.role}] "
        for part in parts_of(message):
            lines.append(
                speaker + part if isinstance(part, str) else f"[{part.url or part.media_type}]"
            )
    return "\n".join(lines)
