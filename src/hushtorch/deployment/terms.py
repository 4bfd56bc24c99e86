"""Says in plain words what a config lets out, to whom, and whether its owner is asked first."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence

from hushtorch.deployment.config import DataConfig, WorkerConfig
from hushtorch.policy.log_entry import LogEntry, local_time
from hushtorch.wording import counted, in_series

_WIDTH, _MARGIN = 100, 20
_TIMING = (
    "a coordinator that times ops of its own making can read the values, and the release log "
    "does not show it. For a table, pointers = false stops that."
)


def of_worker(config: WorkerConfig) -> list[str]:
    lines = [] if config.data else ["This worker hosts no data."]
    if config.on_request:
        lines.append(f"When a request waits, it runs: {shlex.join(config.on_request)}")
    return lines


def of_data(
    config: WorkerConfig,
    data: DataConfig,
    spent: float | None = None,
    plans: Sequence[LogEntry] = (),
) -> list[str]:
    """`spent` is the epsilon so far, and `plans` are the approved ones that are in force."""
    if not (users := config.coordinators_of(data)):
        return _row("Who may use it", "nobody, as `coordinators` names none of this worker's")
    rows = [("Who may use it", in_series(users))]
    if data.policy == "open":
        rows.append(("Leaves unasked", "everything, in the clear, to them or to any peer"))
    else:
        rows += [("They see", _public(data)), ("Shares", _shares(config.name, data))]
        unasked = [*_analyses(data), *_sums(data), *_joins(data)]
        if data.has_items:
            unasked = [*_sums(data)] * data.is_federated
        unasked += map(_plan, plans)
        rows += [("Leaves unasked", each) for each in unasked or ["no result"]]
        rows += [("Refused", each) for each in _refused(data)]
        rows.append(("Waits for you", _asked(data)))
        rows += [("Privacy budget", each) for each in _budget(data, spent)]
        rows += [("Not stopped", _TIMING)] * data.has_pointers
    code = [*filter(None, [data.loader, data.collate_fn, data.example])]
    if code := [*code, *data.models.values(), *data.algorithms.values(), *data.plans.values()]:
        rows.append(("Code that it runs", in_series([*dict.fromkeys(code)])))
    return [line for title, text in rows for line in _row(title, text)]


def _row(title: str, text: str) -> list[str]:
    first, rest = f"  {title + ':':{_MARGIN}}", " " * (_MARGIN + 2)
    return textwrap.wrap(
        text, _WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def _public(data: DataConfig) -> str:
    if data.kind == "weights":
        return "the names and shapes of its tensors, any columns and classes in it, and these terms"
    if data.kind == "tokens":
        return "its number of rows, the names and shapes of its arrays, and these terms"
    if data.kind == "dataset":
        lengths = ", but for the lengths of texts" * bool(data.collate_fn)
        shapes = "your `example`" if data.example else f"an item{lengths}"
        return f"its number of rows, its classes, these terms, and the shapes of {shapes}"
    columns = "its schema" if data.schema else "the names of its columns and classes"
    return f"its number of rows, {columns}, and these terms"


def _shares(own: str, data: DataConfig) -> str:
    if not data.holders:
        return "none are made, as it names no `holders`"
    if data.kind == "dataset":
        return f"{in_series(data.holders)} get random shares of reports, and none of the rows"
    others = [name for name in data.holders if name != own]
    text = f"{in_series(data.holders)} get random shares, unasked."
    if own not in data.holders:
        text += " Together they could read the data."
    if data.dealer not in (None, own):
        text += (
            f" If {in_series(others, 'or')} colludes with {data.dealer}, they can read the data."
        )
    return text


def _analyses(data: DataConfig) -> Iterator[str]:
    names = [name for name in dict.fromkeys(data.allow) if not (data.privacy and name == "glm")]
    if not (names and data.holders and data.dealer):
        return
    how = "with noise, until the budget is spent" if data.privacy else "exactly, and without limit"
    text = f"the results of {in_series(names)}, {how}."
    if names != ["fit"]:
        least = counted(data.least_rows, "row")
        by = ", by the noisy counts" * bool(data.privacy)
        text += f" A summary hides groups of fewer than {least} over all the owners{by}."
    yield text + " `fit` gives a trained model." * ("fit" in names)


def _sums(data: DataConfig) -> Iterator[str]:
    if data.policy != "aggregate":
        return
    if data.privacy:
        yield (
            f"sums of federated updates over {_quorum(data)}. You add noise to your update, until "
            "the budget is spent."
        )
        return
    what = "updates and scores" if data.has_items else "updates, scores and statistics"
    text = f"federated {what}, summed over {_quorum(data)}"
    part = "may rest on a single row"
    if data.min_rows is not None:
        part = f"must rest on at least {counted(data.min_rows, 'row')}"
    yield f"{text}, exactly, and without limit. Your part {part}."


def _quorum(data: DataConfig) -> str:
    is_all = data.at_least in (None, len(data.owners))
    return f"at least {data.at_least} of " * (not is_all) + in_series(data.owners)


def _joins(data: DataConfig) -> Iterator[str]:
    if data.key and data.join_with != [] and data.holders and data.dealer:
        whom = (
            in_series(data.join_with, "or") if data.join_with else "any owner but the coordinator"
        )
        yield f"the exact number of its keys that are also in a table of {whom}"


def _plan(plan: LogEntry) -> str:
    terms = plan.plan_terms
    text = f"the results of your approved plan {plan.id}, to {plan.release.recipient}"
    if terms.kind != "pinned":
        text += ", for any " + ("secret inputs" if terms.kind == "open" else "inputs")
    if terms.uses is not None:
        text += f", {counted(terms.uses - terms.used, 'more time')}"
    return text + (f", until {local_time(terms.expires)}" if terms.expires else "")


def _asked(data: DataConfig) -> str:
    text = "everything else. It leaves only if you approve it with `hushtorch approve`"
    text += ", and may then have no noise." if data.privacy else "."
    return text + " So does a federated report of your rows alone." * (data.policy == "aggregate")


def _refused(data: DataConfig) -> Iterator[str]:
    if data.kind == "dataset":
        yield "pointers, shares, tables and plans. It is only for fl.train."
    elif not data.pointers:
        yield "any op of a coordinator's on the plain values."
    if not (data.min_rows and data.kind != "weights"):
        return
    texts = [f"is seen to rest on fewer than {data.min_rows:,} of your rows"] * (data.min_rows > 1)
    texts += [f"is not pooled over {_quorum(data)}"] if data.at_least and data.owners else []
    if texts:
        yield f"a request that {', or '.join(texts)}. A program can still hide a row in a result."


def _budget(data: DataConfig, spent: float | None) -> Iterator[str]:
    if not (budget := data.privacy) or not data.is_federated:
        return
    amount = f"epsilon {budget.epsilon:g}"
    if spent is not None:
        amount = f"{max(budget.epsilon - spent, 0):.3g} left of {amount}"
    yield (
        f"{amount}, at delta {budget.delta:g}, for one row. It counts only results with noise. A "
        "person with several rows is less protected."
    )
