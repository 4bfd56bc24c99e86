"""A request or an approved plan, as its owner reads it."""

import math
import re

from hushtorch.deployment.logs import printable
from hushtorch.policy.log_entry import LogEntry, PlanKind, local_time
from hushtorch.policy.release import Release
from hushtorch.wording import counted, some_of

_MOST_SHAPES, _MOST_COLUMNS, _LONGEST_PURPOSE = 24, 40, 500
_CLAIM = "the coordinator's claim, which nothing checks"
_PINNED: dict[PlanKind, str] = {
    "pinned": "the ops, every public operand and the other owners",
    "open": "the ops, every public operand and the other owners. Secret inputs are free",
    "ops": "only the ops. All inputs but your data are free",
}


def describe(entry: LogEntry, title: str) -> str:
    release = entry.release
    shapes = [str(list(shape)) for shape in release.shapes[:_MOST_SHAPES]]
    if more := len(release.shapes) - len(shapes):
        shapes.append(f"and {more} more")
    count = sum(map(math.prod, release.shapes))
    numbers = f"{count:,} out, from {release.numbers_in or 0:,} of yours"
    rows = [
        *(plan_rows(entry) if title == "Plan" else ()),
        ("What", release.what),
        ("To", release.recipient),
        ("Verified to be", release.analysis or ""),
        ("Shapes", f"{', '.join(shapes)} ({counted(count, 'number')})"),
        ("From your data", ", ".join(release.data)),
        ("Rows", rows_text(release)),
        ("Columns", some_of(release.columns, _MOST_COLUMNS)),
        ("Numbers", numbers * (release.numbers_in is not None)),
        ("And the data of", ", ".join(release.other_owners)),
        ("Secret inputs", "some, which no worker can see" * release.has_secret_inputs),
        *_program_rows(release),
        *(("Warning", warning) for warning in release.warnings),
        ("Claimed purpose", f"{quoted_purpose(release)} ({_CLAIM})" * bool(release.purpose)),
        ("Said to be for", "" if release.analysis else ", ".join(filter(None, release.op_names))),
    ]
    heading = f"{title} {entry.id}, from {entry.coordinator}, at {local_time(entry.time)}"
    return "\n".join([one_line(heading), *(row(*each) for each in rows if each[1])])


def _program_rows(release: Release) -> list[tuple[str, str]]:
    """The ops include the encoder's, so all of them are shown only if steps are missing."""
    if release.analysis:  # Its name says more than its thousands of steps.
        return []
    rows = [("" if place else "Steps", step) for place, step in enumerate(release.listing)]
    if release.ops and rows and not any("more steps" in step for step in release.listing):
        return [*rows, ("Ops", ", ".join(op for op in release.ops if not op.startswith("aten.")))]
    return [
        *rows,
        ("Ops", ", ".join(release.ops) or "none: this is the data itself, or a part of it"),
        ("Longest chain", counted(release.depth, "op") * bool(release.depth)),
    ]


def plan_rows(plan: LogEntry) -> list[tuple[str, str]]:
    terms = plan.plan_terms
    left = "no limit" if terms.uses is None else f"{terms.uses - terms.used} of {terms.uses}"
    rows = [
        ("Approved by", plan.approver or ""),
        ("Pins", _PINNED[terms.kind]),
        ("Expires", local_time(terms.expires) if terms.expires else "never"),
        ("Uses left", left),
    ]
    if why := terms.why_ended():
        rows.append(("Ended", f"it {why}, and releases nothing more"))
    if plan.version == 1:
        note = "from an earlier hushtorch. It does not count for samples that have `min_rows`"
        rows.append(("Note", note))
    return rows


def rows_text(release: Release) -> str:
    bound = "at most " * release.rows_are_a_bound
    return ", ".join(
        f"{bound}{used} of {total} rows" + f" of {name}" * (len(release.data) > 1)
        for name, (used, total) in release.rows.items()
    )


def quoted_purpose(release: Release) -> str:
    purpose = release.purpose or ""
    cut = purpose[:_LONGEST_PURPOSE] + "..." * (len(purpose) > _LONGEST_PURPOSE)
    return '"' + cut.replace('"', r"\"") + '"'


def row(name: str, text: str) -> str:
    return f"  {name + ':' * bool(name):17}{one_line(text)}"


def one_line(text: str) -> str:
    """A run of spaces could fill a terminal's line, so that the rest looked like a line of ours."""
    return re.sub("[ \u2800\u3164\uffa0\u115f\u1160]+", " ", printable(text))
