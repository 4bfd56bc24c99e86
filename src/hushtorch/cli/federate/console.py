"""What a run prints: results on standard output, and its progress on standard error."""

import contextlib
import functools
import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from hushtorch.accounting import Privacy
from hushtorch.cli.printing import print_line, warnings_as_lines
from hushtorch.federated.history import Record, Scores
from hushtorch.wording import counted


@contextlib.contextmanager
def console_output(is_first_process: bool) -> Iterator[None]:
    """Under torchrun, only the first process prints."""
    with warnings_as_lines(), contextlib.ExitStack() as stack:
        if not is_first_process:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield


@contextlib.contextmanager
def round_progress(
    settings: Mapping[str, Any], names_absent: bool = False
) -> Iterator[Callable[[Record], None]]:
    """Shows a progress bar, and yields the function to call after each round."""
    from tqdm import tqdm

    rounds, is_by_row = settings["rounds"], isinstance(settings.get("privacy"), Privacy)
    describe = functools.partial(_status, names_absent=names_absent, is_by_row=is_by_row)
    with tqdm(desc="Rounds", total=rounds, unit="round", leave=False, disable=None) as bar:

        def on_round(record: Record) -> None:
            if record.round:
                bar.set_postfix_str(describe(record), refresh=False)
                bar.update()
            is_short = names_absent and (record.stragglers or record.dropouts)
            if (
                record.scores
                or record.metrics
                or record.skipped
                or is_short
                or record.round == rounds
            ):
                title = f"Round {record.round}"
                status = describe(record) if record.round else "the first weights"
                lines = [f"{title:<12}{status}"]
                for name, scores in record.scores.items():
                    lines += _describe(name, scores)
                lines += _named_values("evaluate", record.metrics)
                tqdm.write("\n".join(lines))
                sys.stdout.flush()
            elif bar.disable and record.round and not record.round % max(rounds // 100, 1):
                # A log has no bar, and gets about a hundred lines at most in its place.
                status = describe(record)
                print(f"Round {record.round}/{rounds}  {status}", file=sys.stderr, flush=True)

        yield on_round


def print_model(name: str, model: nn.Module) -> None:
    total = sum(each.numel() for each in model.parameters())
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    part = f", of which {trained:,} train" * (trained < total)
    print_line("Model", f"{name}, with {total:,} parameters{part}")


def print_traffic(history: Sequence[Record]) -> None:
    if not (costs := [cost for record in history for cost in record.costs or ()]):
        print_line("Traffic", "not shown, as it would tell how many clients took part")
        return
    sent, received = sum(c.bytes_written for c in costs), sum(c.bytes_read for c in costs)
    print_line("Traffic", f"the clients sent {sent:,} bytes, and received {received:,}")


def _status(record: Record, names_absent: bool, is_by_row: bool) -> str:
    parts = []
    if record.loss is not None:
        parts.append(f"training loss {record.loss:.4f}")
    if record.participants is not None:
        parts.append(counted(record.participants, "client"))
    if names_absent and (absent := [*(record.stragglers or ()), *(record.dropouts or ())]):
        parts.append(f"without {', '.join(map(str, absent))}")
    if record.rejected:
        parts.append(f"{len(record.rejected):,} left out for NaN or overflow")
    if record.epsilon is not None:
        parts.append(f"epsilon {record.epsilon:.3g}" + " for the whole run" * is_by_row)
    if record.clip is not None:
        parts.append(f"next clip {record.clip:.3g}")
    if record.staleness:
        ages = [age for _, age in record.staleness]
        parts.append(f"mean staleness {sum(ages) / len(ages):.1f}")
    if record.clock is not None:
        parts.append(f"simulated time {record.clock:,.1f} s")
    if record.skipped:
        parts.append(f"skipped: {record.skipped}")
    return ", ".join(parts)


def _describe(name: str, scores: Scores) -> Iterator[str]:
    for metric, mean, spread, style in [
        ("accuracy", scores.accuracy, scores.accuracy_percentiles, ".2%"),
        ("loss", scores.loss, scores.loss_percentiles, ".4f"),
    ]:
        if mean is not None:
            parts = [f"{at}th {value:>7{style}}" for at, value in (spread or {}).items()]
            percentiles = f"   percentiles: {', '.join(parts)}" if parts else ""
            yield f"  {name:<10}{metric:<9}{mean:>8{style}}{percentiles}"
    yield from _named_values(name, scores.metrics)


def _named_values(title: str, values: dict[str, float]) -> Iterator[str]:
    return (f"  {title:<10}{name:<8} {value:>8.4f}" for name, value in values.items())
