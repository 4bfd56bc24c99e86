"""Checks everything, runs the rounds, and writes its files."""

import os
import warnings
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from hushtorch import federated as fl
from hushtorch.cli.federate import adapters
from hushtorch.cli.federate.console import (
    console_output,
    print_model,
    print_traffic,
    round_progress,
)
from hushtorch.cli.federate.hosted import check_hosted, train_hosted
from hushtorch.cli.federate.models import build_model, try_model
from hushtorch.cli.federate.personal_models import check_personal, note_shared_model, save_personal
from hushtorch.cli.federate.settings import (
    check_outputs,
    data_settings,
    is_protected,
    plan_text,
    training_settings,
)
from hushtorch.cli.federate.sources import load_clients
from hushtorch.cli.options import LABEL_HINT
from hushtorch.cli.partial_weights import save_tensors
from hushtorch.cli.printing import note, print_line, print_written
from hushtorch.cli.user_code import reporting
from hushtorch.data.encoding import Encoding
from hushtorch.errors import DataError
from hushtorch.extras import require_extra
from hushtorch.federated.metrics import pooled_path
from hushtorch.federated.training_loop import UNTRAINED, why_untrained
from hushtorch.runtime.devices import find_device
from hushtorch.zoo import save_weights


def run(options: Namespace) -> None:
    require_extra("train", "tqdm")
    is_first_process = os.environ.get("RANK", "0") == "0"  # As torchrun numbers them.
    with console_output(is_first_process):
        warnings.filterwarnings("ignore", UNTRAINED)  # Here it is an error.
        if options.cluster:
            check_hosted(options)
        settings = training_settings(options)
        if is_first_process:
            check_outputs(options)
            check_personal(options, settings["algorithm"])
        clients: Mapping[Any, Any] = {}
        refusal = None
        if options.cluster:
            result, encoding, refusal = train_hosted(options, settings)
        else:
            result, clients = _simulate(options, settings)
            encoding = _savable(options, clients.encoding)
        if reason := why_untrained(result.history):
            raise DataError(f"{reason} No weights, metrics or plot were written.")
        if is_first_process or options.cluster:
            print()
            if options.compress:
                print_traffic(result.history)
            if options.save:  # First, as it took the longest to make.
                _save(options, result, encoding)
                note_shared_model(options, settings["algorithm"], result)
            if options.save_personal:
                save_personal(result, options.save_personal)
            _write_results(options, result, clients)
        if refusal:
            raise refusal


def _simulate(options: Namespace, settings: dict[str, Any]) -> tuple[fl.Result, fl.Clients]:
    device = find_device(options.device or "cpu")
    name, model, clients = build_model(options, load_clients(options))
    settings = data_settings(options, clients, settings) | settings
    try_model(name, model, clients, settings)
    print_line("Data", f"{options.data}: {clients.description(with_samples=not options.dp)}")
    if clients.encoding and clients.encoding.label:
        print_line("Label", clients.encoding.label + LABEL_HINT * (not options.label))
    print_model(name, model)
    print_line("Training", plan_text(options, settings, len(clients)))
    with round_progress(settings) as on_round, reporting("the run failed"):
        result = fl.simulate(model.to(device), clients, **settings, on_round=on_round)
    result.classes, result.columns = clients.class_names, clients.columns
    return result, clients


def _savable(options: Namespace, encoding: Encoding | None) -> Encoding | None:
    """An inferred one has the columns' exact means, so a private run omits it where it can."""
    is_needless = encoding and encoding.is_inferred and encoding.is_plain
    return None if is_protected(options) and is_needless else encoding


def _save(options: Namespace, result: fl.Result, encoding: Encoding | None) -> None:
    model = result.model.cpu()
    notes: dict[str, Any] = {"classes": result.classes or None, "columns": result.columns}
    notes |= {"encoding": encoding, "task": options.task or "classification"}
    base = {} if options.has_loaded_base else adapters.frozen_base(model)
    if adapters.means_folder(options.save):
        adapters.save_folder(model, options.save)
    elif base:
        rest = {name: each for name, each in model.state_dict().items() if name not in base}
        save_tensors(rest, options.save, **notes)
    else:
        save_weights(model, options.save, **notes)
    print_line("Weights", f"written to {options.save}" + ", without the frozen base" * bool(base))


def _write_results(options: Namespace, result: fl.Result, clients: Mapping[Any, Any]) -> None:
    for path in fl.write_metrics(result, clients, options.metrics_dir, options.metrics_name):
        print_written("Metrics", path)
    has_clock, records = result.initial.clock is not None, [result.initial, *result.history]
    pooled = pooled_path(options.metrics_dir, options.metrics_name)
    if has_clock or any(r.metrics or any(s.metrics for s in r.scores.values()) for r in records):
        print_written("Metrics", pooled)
    elif pooled.exists():
        note(f"{pooled} is from an earlier run. This one has nothing to put in it.")
    if options.plot:
        fl.plot(result, options.plot, by="time" if has_clock else "round")
        print_written("Plot", options.plot)
