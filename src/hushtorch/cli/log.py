"""`hushtorch log`: what has left a worker, what budget is left, and whether the log is whole."""

import argparse
import collections
import math
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from hushtorch.cli.owner_state import open_state
from hushtorch.cli.request_text import one_line, quoted_purpose, rows_text
from hushtorch.errors import UsageError
from hushtorch.policy.hash_chain import ChainHead, is_torn
from hushtorch.policy.log_entry import LogEntry, decode_entry, local_time
from hushtorch.policy.state_folder import StateFolder
from hushtorch.wording import counted, some_of

_MOST_PROBLEMS = 10


def run(options: argparse.Namespace) -> None:
    state = open_state(options)
    try:
        if options.verify:
            return _verify(state)
        with state.log.snapshot() as (head, lines):
            outside = _show(lines)
        if options.config:
            _show_budgets(options.config, state, outside)
        else:
            print("To see the privacy budgets, give --config in place of --state.")
        _show_head(head)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `hushtorch log | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        raise UsageError(f"cannot read {str(state.log_file)!r}: {error.strerror}") from None


def _show(lines: Iterable[bytes]) -> collections.Counter[str]:
    """Returns, for each data set, how many of its releases no budget covered."""
    outside: collections.Counter[str] = collections.Counter()
    number = 0
    for number, line in enumerate(lines, 1):
        if entry := decode_entry(line):
            text = _summary(entry)
            outside.update(entry.release.data if _is_outside_budget(entry) else ())
        elif is_torn(line):
            text = "(a torn line, as a full disk leaves)"
        else:
            text = "(damaged, or from a later hushtorch)"
        print(f"{number:>4}  {text}")
    if not number:
        print("Nothing is logged.")
    return outside


def _is_outside_budget(entry: LogEntry) -> bool:
    """A join counts, as it tells how many rows matched."""
    has_left = entry.event.startswith(("released", "joined")) and "its owner" not in entry.event
    return has_left and entry.release.epsilon_spent is None


def _summary(entry: LogEntry) -> str:
    release, spent = entry.release, entry.release.epsilon_spent
    numbers = counted(sum(map(math.prod, release.shapes)), "number")
    parts = [
        f"{release.analysis or release.what}, to {release.recipient}",
        numbers * bool(release.shapes),
        f"from {', '.join(release.data)}" * bool(release.data),
        rows_text(release),
        "" if spent is None else f"epsilon {spent:.3g} so far",
        f"request {entry.id} of {entry.coordinator}" if entry.id else f"for {entry.coordinator}",
        f"plan {entry.plan}" * bool(entry.plan),
        f"approver {entry.approver}" * bool(entry.approver),
        f"claimed purpose {quoted_purpose(release)}" * bool(release.purpose),
    ]
    return f"{local_time(entry.time)}  " + one_line(
        f"{entry.event}: {'; '.join(filter(None, parts))}"
    )


def _show_budgets(config: Path, state: StateFolder, outside: collections.Counter[str]) -> None:
    # These import torch, which takes seconds, and most configs have no budget.
    if b"privacy" not in config.read_bytes():
        return
    from hushtorch.deployment.config import FORMAT_VERSION, WorkerConfig
    from hushtorch.deployment.toml_files import TomlFile
    from hushtorch.policy.budget import BudgetLedger

    for name, data in TomlFile(config).read(WorkerConfig, FORMAT_VERSION).data.items():
        if budget := data.privacy:
            spent = BudgetLedger(state.folder).spent(name, budget)
            print(
                f"Budget of {one_line(name)}: epsilon {max(0, budget.epsilon - spent):.3g} left of "
                f"{budget.epsilon:g}, with {spent:.3g} spent, at delta {budget.delta:g}."
            )
            if count := outside[name]:
                were = "was" if count == 1 else "were"
                print(
                    f"  {counted(count, 'release')} of it {were} outside the budget. The guarantee "
                    "does not cover what those tell."
                )


def _show_head(head: ChainHead | None) -> None:
    if head and head.line:
        print(f"Head: line {head.line}, hash {head.hash}")


def _verify(state: StateFolder) -> None:
    report = state.log.verify()
    if problems := report.problems:
        shown = problems[:_MOST_PROBLEMS]
        shown += [f"and {len(problems) - len(shown):,} more"] * (len(problems) > len(shown))
        raise UsageError("\n  ".join([f"{str(state.log_file)!r} was altered:", *shown]))
    if report.head:
        print(f"The log is intact: {counted(report.lines, 'line')}.")
    elif report.lines:
        print(
            f"The log has {counted(report.lines, 'line')} from an earlier hushtorch, and no hash "
            "chain yet, so nothing could be checked. Its next line will cover them."
        )
    else:
        print("Nothing is logged.")
    if report.torn:
        numbers = some_of([*map(str, report.torn)], _MOST_PROBLEMS)
        print(f"Torn, as by a full disk, in which case nothing left: line {numbers}.")
    _show_head(report.head)
    if report.head:
        print(
            "Whoever can write to the state folder can make a new chain. To detect that, note this "
            "hash elsewhere, and check later that the log still has it."
        )
