"""`--cluster`: the clients are the owners' workers, and the data stays with them."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from hushtorch import federated as fl
from hushtorch.cli.federate.console import print_model, round_progress
from hushtorch.cli.federate.models import build_for_hosted
from hushtorch.cli.federate.settings import CLOCK, names_in, plan_text, schedule, task_settings
from hushtorch.cli.federate.sources import EVERY_FLAG
from hushtorch.cli.options import flag, given
from hushtorch.cli.printing import print_line
from hushtorch.cli.user_code import reporting
from hushtorch.data.encoding import Encoding
from hushtorch.data.matching import require_same_schema
from hushtorch.deployment.connection import connect
from hushtorch.errors import DataError, UsageError
from hushtorch.federated.algorithms.fedbuff import fedbuff_in
from hushtorch.federated.remote.matching import common_names
from hushtorch.policy.datasets import Listing
from hushtorch.training.targets import encoding_of
from hushtorch.wording import all_of

_FOR_FILES = ("data", "dataset", "split", "hold_out", "use_val_set", "time", *EVERY_FLAG)
_FOR_SIMULATION = ("stragglers", "dropouts", "corrupted", "dp", "eval_clients", "no_batching")


def train_hosted(
    options: Namespace, settings: dict[str, Any]
) -> tuple[fl.Result, Encoding | None, fl.RunRefused | None]:
    """Also gives the encoding of the owners' schema, and the refusal that cut the run short."""
    refusal = None
    settings = {k: v for k, v in settings.items() if k not in (*_FOR_SIMULATION, "batched")}
    settings |= given(options, "clients_per_round", "model_name", "deadline", "quorum")
    settings |= {"data": options.hosted} | schedule(options)
    with connect(options.cluster, missing_ok=True) as cluster:
        listings = cluster.catalogue(options.hosted)
        _require_samples(options.hosted, listings)
        if guarded := [owner for owner, each in listings.items() if each.policy == "aggregate"]:
            _require_summable(settings, guarded)
        first = next(iter(listings.values()))
        if any(each.has_own_schema for each in listings.values()):
            require_same_schema(
                {o: e.schema.without(*e.key) for o, e in listings.items() if e.schema}
            )
        names = common_names({owner: each.names for owner, each in listings.items()})
        if first.label and not first.classes:
            options.task = "regression"
        settings = task_settings(options, bool(options.task), len(names.classes)) | settings
        name, model = build_for_hosted(options, first.shape or (), names.classes, names.columns)
        settings |= {"columns": names.columns, "classes": names.classes}
        if options.secure is not None or guarded:
            aggregators = names_in(options.secure or "") or first.holders or cluster.holders
            settings["secure"] = fl.SecureAggregation(*aggregators)
        owners = ", ".join(f"{owner} ({each.policy})" for owner, each in listings.items())
        print_line("Data", f"{options.hosted}, at {owners}")
        if first.label:
            print_line("Label", first.label)
        print_model(name, model)
        plan = plan_text(options, settings, len(listings))
        if secure := settings.get("secure"):
            plan += f", summed in secret by {' and '.join(map(str, secure.aggregators))}"
        print_line("Training", plan)
        progress = round_progress(settings, names_absent=True)
        with progress as on_round, reporting("the run failed"):
            try:
                result = fl.train(model, cluster, **settings, on_round=on_round)
            except fl.RunRefused as error:
                result, refusal = error.result, error
    if not (first.has_own_schema and first.schema):
        return result, None, refusal
    encoding = encoding_of(first.schema, first.label, *first.key)
    return result, replace(encoding, label=first.label), refusal


def check_hosted(options: Namespace) -> None:
    if not options.hosted:
        raise UsageError("--cluster needs --hosted, the name or a tag of the owners' data set")
    if options.dp:
        raise UsageError(
            "--dp does not go with --cluster: it simulates. To protect rows, use --epsilon"
        )
    if options.device:
        raise UsageError("--device does not go with --cluster: each worker's config names its own")
    if options.collate_fn:
        raise UsageError(
            "--collate-fn does not go with --cluster: each owner names its own in its config"
        )
    for name in given(options, *CLOCK):
        raise UsageError(f"{flag(name)} does not go with --cluster: workers take real time")
    for name in (*_FOR_FILES, *_FOR_SIMULATION):
        if getattr(options, name):
            why = "each owner's config describes its data" if name in _FOR_FILES else "it simulates"
            raise UsageError(f"{flag(name)} does not go with --cluster: {why}")


def _require_summable(settings: dict[str, Any], guarded: list[str]) -> None:
    """The library would say to leave out the secure sum, which these owners insist on."""
    if settings.get("compress"):
        cause = "--compress cannot shorten a share. Leave it out."
    elif fedbuff_in(settings["algorithm"]):
        cause = "fedbuff's updates are on different weights. Use --deadline and --quorum instead."
    else:
        return
    raise UsageError(f"the policy of {all_of(guarded)} lets only secure sums leave, and {cause}")


def _require_samples(data: str, listings: Mapping[str, Listing]) -> None:
    if not listings:
        raise UsageError(f"no worker that could be reached has a data set named or tagged {data!r}")
    if any(each.shape is None for each in listings.values()):
        raise UsageError(f"{data!r} is a set of weights, and has no samples to train on")
    if len({bool(each.columns) for each in listings.values()}) > 1:
        unnamed = [owner for owner, each in listings.items() if not each.columns]
        raise DataError(
            f"the columns of {all_of(unnamed)} have no names, so they cannot be matched with the "
            "others'. Give each file a header."
        )
