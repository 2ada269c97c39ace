"""reasonix batch --dry-run"""

from __future__ import annotations

from ...batch.forecast import USUAL_OUTPUT, Survey
from ...messages import parts_of
from ...request import Request
from ..terminal import dollars, harmless


def show(survey: Survey, total: int, *, discounted: bool) -> None:
    forecast, usage = survey.forecast, survey.forecast.usage
    counts = f"{total} rows: {forecast.to_do} to do, {forecast.finished} already in the journal"
    if survey.at_vendor:
        counts += f", {survey.at_vendor} in the vendor's jobs"
    if survey.unfit:
        counts += f", {survey.unfit} that cannot be sent (the first: {survey.first_error})"
    print(harmless(counts))
    if survey.first is None:
        return
    print(f"\nThe first prompt:\n{harmless(_as_text(survey.first))}\n")
    cost = dollars(usage) or "no price is known for this model"
    if discounted and usage.cost is not None:
        cost += " at the batch discount"
    print(
        f"Estimate: {usage.input_tokens} input tokens, {usage.output_tokens} output tokens; {cost}"
    )
    if forecast.is_measured:
        print("That is with answers as long as those in the journal.")
    else:
        length = survey.first.max_tokens or USUAL_OUTPUT
        print(f"That is with answers of {length} tokens. Run with --limit 5 to measure them.")


def _as_text(request: Request) -> str:
    lines = []
    for message in request.messages:
        speaker = "" if message.role == "user" else f"[{message.role}] "
        for part in parts_of(message):
            lines.append(
                speaker + part if isinstance(part, str) else f"[{part.url or part.media_type}]"
            )
    return "\n".join(lines)
