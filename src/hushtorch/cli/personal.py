"""`hushtorch personal`: writes the layers that an owner keeps from a federated run."""

import argparse
import os
from collections.abc import Sequence

from hushtorch.cli.owner_state import open_state
from hushtorch.cli.partial_weights import save_tensors
from hushtorch.cli.printing import note, print_line, print_written
from hushtorch.cli.request_text import one_line
from hushtorch.errors import UsageError
from hushtorch.federated.local.personal import LOCAL, PERSONAL, own_tensors
from hushtorch.outputs import require_writable
from hushtorch.policy.federation.ledger import KeptRun, Ledger
from hushtorch.wording import counted, in_series, listed, some_of
from hushtorch.zoo.weights import require_weights_suffix


def run(options: argparse.Namespace) -> None:
    if options.save:
        require_weights_suffix(options.save)
        require_writable(options.save)
    path = open_state(options).ledger_file
    ledger = Ledger(path)
    runs = _runs_of(options.data, ledger.kept_runs() if path.exists() else [])
    if options.list:
        for each in runs:
            kept = f"round{'s' * (len(each.rounds) > 1)} {in_series([*map(str, each.rounds)])}"
            print_line(_id_of(each), f"{kept}: {_described(each)}")
        return
    chosen = _chosen(runs, options.run)
    round = chosen.rounds[-1] if options.round is None else options.round
    state = ledger.recall(chosen.state_name, (chosen.state_id, round), training=None)
    tensors = own_tensors({name: {0: each} for name, each in state.items()}, 0)
    if round not in chosen.rounds or not tensors:  # A run in progress drops its older rounds.
        raise UsageError(f"run {_id_of(chosen)} has no round {round} here: see --list")
    usual = os.umask(0o177)  # These layers were fitted to the owner's rows, and never left.
    try:
        save_tensors(tensors, options.save)
    finally:
        os.umask(usual)
    print_line("Run", f"{_id_of(chosen)}, round {round}: {_described(chosen)}")
    print_written("Weights", options.save)
    note("Load the shared model, and then these with load_state_dict(..., strict=False).")
    if options.round is None and len(chosen.rounds) > 1:
        note(
            f"If the coordinator did not use this owner's report of round {round}, as when it was "
            f"late, pass --round {chosen.rounds[-2]}."
        )
    if options.run is None and len(runs) > 1:
        note(f"This is the latest of {len(runs)} runs that kept layers. See --list and --run.")


def _runs_of(data: str, kept: Sequence[KeptRun]) -> list[KeptRun]:
    """Other state, such as SCAFFOLD's, is no part of a model."""
    with_layers = [r for r in kept if any(n.startswith((LOCAL, PERSONAL)) for n in r.names)]
    if runs := [each for each in with_layers if each.data == data]:
        return runs
    if others := sorted({each.data for each in with_layers}):
        raise UsageError(
            f"this owner keeps no layers for {data!r}, but does for {listed(others)}. --data takes "
            "the data set's name in the config, and not a tag."
        )
    raise UsageError(
        f"this owner keeps no layers for {data!r}. It has some once it has trained in a federated "
        "run with --local or --algorithm ditto. After any other run, use the shared model."
    )


def _chosen(runs: Sequence[KeptRun], wanted: str | None) -> KeptRun:
    if found := [each for each in runs if wanted in (None, _id_of(each))]:
        return found[0]
    raise UsageError(f"there is no run {wanted!r}: choose from {', '.join(map(_id_of, runs))}")


def _id_of(run: KeptRun) -> str:
    return f"{run.state_id % 16**8:08x}"


def _described(run: KeptRun) -> str:
    if count := sum(name.startswith(PERSONAL) for name in run.names):
        text = f"a personal model of {counted(count, 'tensor')}"
    else:
        text = some_of([name.removeprefix(LOCAL) for name in run.names if name.startswith(LOCAL)])
    return one_line(text) + ", trained by DP-SGD" * run.is_private
