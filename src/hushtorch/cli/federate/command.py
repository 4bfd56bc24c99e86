"""Checks everything, runs the rounds, and writes its files."""

import os
import warnings
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from hushtorch import federated as fl
from hushtorch.cli.federate.console import console_output, print_model, round_progress
from hushtorch.cli.federate.hosted import train_hosted
from hushtorch.cli.federate.models import build_model, try_model
from hushtorch.cli.federate.settings import (
    check_outputs,
    data_settings,
    is_protected,
    training_settings,
)
from hushtorch.cli.federate.sources import load_clients
from hushtorch.cli.options import LABEL_HINT
from hushtorch.cli.printing import print_line, print_written
from hushtorch.cli.user_code import reporting
from hushtorch.data.encoding import Encoding
from hushtorch.errors import DataError
from hushtorch.extras import require_extra
from hushtorch.federated.training_loop import UNTRAINED, why_untrained
from hushtorch.runtime.devices import find_device
from hushtorch.wording import counted
from hushtorch.zoo import save_weights


def run(options: Namespace) -> None:
    require_extra("train", "tqdm")
    is_first_process = os.environ.get("RANK", "0") == "0"  # As torchrun numbers them.
    with console_output(is_first_process):
        warnings.filterwarnings("ignore", UNTRAINED)  # Here it is an error.
        settings = training_settings(options)
        if is_first_process:
            check_outputs(options)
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
            _write_files(options, result, clients, encoding)
        if refusal:
            raise refusal


def _simulate(options: Namespace, settings: dict[str, Any]) -> tuple[fl.Result, fl.Clients]:
    device = find_device(options.device or "cpu")
    name, model, clients = build_model(options, load_clients(options))
    settings = data_settings(options, clients) | settings
    try_model(name, model, clients, settings)
    print_line("Data", f"{options.data}: {clients.description(with_samples=not options.dp)}")
    if clients.encoding and clients.encoding.label:
        print_line("Label", clients.encoding.label + LABEL_HINT * (not options.label))
    print_model(name, model)
    rounds, cohort = settings["rounds"], settings["clients_per_round"]
    plan = f"{counted(rounds, 'round')} of {counted(cohort, 'client')}"
    print_line("Training", f"{options.algorithm}, {plan}")
    with round_progress(rounds) as on_round, reporting("the run failed"):
        result = fl.simulate(model.to(device), clients, **settings, on_round=on_round)
    result.classes, result.columns = clients.class_names, clients.columns
    return result, clients


def _savable(options: Namespace, encoding: Encoding | None) -> Encoding | None:
    """An inferred one has the columns' exact means, so a private run omits it where it can."""
    is_needless = encoding and encoding.is_inferred and encoding.is_plain
    return None if is_protected(options) and is_needless else encoding


def _write_files(
    options: Namespace, result: fl.Result, clients: Mapping[Any, Any], encoding: Encoding | None
) -> None:
    print()
    if options.save:  # First, as it took the longest to make.
        save_weights(
            result.model.cpu(),
            options.save,
            classes=result.classes or None,
            columns=result.columns,
            encoding=encoding,
            task=options.task or "classification",
        )
        print_written("Weights", options.save)
    for path in fl.write_metrics(result, clients, options.metrics_dir, options.metrics_name):
        print_written("Metrics", path)
    if options.plot:
        fl.plot(result, options.plot)
        print_written("Plot", options.plot)
