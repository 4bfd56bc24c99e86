"""From a table's raw units to standard scores for the run, and back for its results."""

import copy

import torch
from msgspec.structs import replace
from torch import Tensor

from hushtorch.cli.printing import note
from hushtorch.cli.train.job import Job
from hushtorch.errors import UsageError
from hushtorch.ring.encoding import DEFAULT_PRECISION, limit
from hushtorch.training import folding, scaling
from hushtorch.training.checkpoint import peek
from hushtorch.training.placement import Placement
from hushtorch.training.scaling import Scaler, gaps_of
from hushtorch.training.table_data import TableDataset
from hushtorch.zoo.weights import Folded

_MEANS = "the columns' means"
_NAMES = {
    "inputs": "the columns' means and deviations",
    "targets": "the label's mean and deviation",
}
_FAR_FROM_ZERO = 10_000
"""A mean of this many deviations leaves a column three digits in float32."""


def choose(job: Job) -> None:
    """Decides what is standardised. A local table then is, in the clear, unless with --epsilon."""
    flags, (width, *others) = job.flags, job.sets[0].shape or (0, 0)
    if others or not (job.hosted or job.encoding):
        return
    is_usual = flags.precision_bits == DEFAULT_PRECISION
    if isinstance(job.hosted, TableDataset) and not is_usual:
        raise UsageError(
            f"a table is shared at {DEFAULT_PRECISION} bits: leave --precision-bits out"
        )
    if job.weights and not flags.no_standardise and (is_usual or not job.hosted):
        notes = job.weights.scaling.items()
        foldable = {
            part: each for part, each in notes if folding.is_foldable(job.model, width, part)
        }
        job.scalers = folding.unfold(job.model, foldable)
    job.standardised = _parts_to_standardise(job, width) if flags.train else set()
    job.standardised |= job.scalers.keys()
    if job.weights and job.columns and not (flags.public or "inputs" in job.scalers):
        _note_lost_digits(job, job.columns)
    if not (job.hosted or flags.epsilon):
        apply(job, Placement())


def apply(job: Job, placement: Placement) -> None:
    """Fills the gaps with the means, and scales. The job keeps what it found."""
    known = {part: placement.put(copy.deepcopy(each)) for part, each in job.scalers.items()}
    encoding, is_table = job.encoding, not job.hosted or isinstance(job.hosted, TableDataset)
    if encoding and is_table and len(job.sets[0].shape) == 1:
        for each in job.sets if encoding.flags and not job.hosted else ():
            each.gaps = gaps_of(each.read(), encoding, encoding)
        if job.weights and job.weights.encoding:
            fills = [encoding.fills[each.column] for each in encoding.features]
            scaling.fill(job.sets, torch.tensor(fills, dtype=torch.float64))
        elif job.train:
            scaler = scaling.table_scaler(job.train, encoding)
            scaling.fill(job.sets, scaler.mean)
            job.means, known = scaler.mean, {"inputs": scaler} | known
    has_targets = job.sets[0].targets is not None
    for part in [each for each in sorted(job.standardised) if each == "inputs" or has_targets]:
        scaler = scaling.standardise(job.sets, part, placement, known.get(part))
        job.scalers.setdefault(part, scaler)


def follow_checkpoint(job: Job, placement: Placement) -> None:
    """Earlier releases left a local table raw, so a run that one of them began stays so."""
    flags, is_plain = job.flags, job.encoding and job.encoding.is_plain
    if not (flags.resume and is_plain and job.standardised == {"inputs"}) or job.hosted:
        return
    if peek(flags.checkpoint, placement).get("settings", {}).get("no_standardise"):
        note(f"{flags.checkpoint!r} was begun on raw columns, so they are not standardised.")
        job.standardised, job.scalers = set(), {}
        for each in job.sets:
            each.inputs = None


def secrets(job: Job) -> dict[str, Tensor]:
    """What the results need of the hosted rows' statistics, by their names in a request."""
    wanted = {}
    for part, name in _NAMES.items():
        scaler = job.scalers.get(part)
        if scaler and type(scaler.mean) is not Tensor and (job.flags.save or part == "targets"):
            wanted[name] = torch.stack([scaler.mean, scaler.deviation])
    if job.hosted and job.flags.save and job.means is not None and "inputs" not in job.scalers:
        wanted[_MEANS] = job.means
    return wanted


def take_revealed(job: Job, shown: dict[str, Tensor]) -> None:
    job.scalers |= {part: Scaler(*shown[name]) for part, name in _NAMES.items() if name in shown}
    job.means = shown.get(_MEANS, job.means)


def fold(job: Job, means: Tensor | None = None) -> dict[str, Folded]:
    """Makes the revealed model and its encoding work on raw rows. Any `means` fill the gaps."""
    inputs = job.scalers.get("inputs")
    if means is None:
        means = inputs.mean if inputs else job.means
    if job.encoding and means is not None:
        columns = [each.column for each in job.encoding.features]
        fills = tuple(float(means[columns.index(at)]) for at in range(len(job.encoding.fields)))
        job.encoding = replace(job.encoding, fills=fills)
    if job.encoding and job.train and any(job.encoding.columns):
        job.encoding = replace(job.encoding, label=job.label)
    if inputs and (distances := inputs.mean.abs() / inputs.deviation).max() > _FAR_FROM_ZERO:
        name = (job.columns or range(1, len(distances) + 1))[int(distances.argmax())]
        note(
            f"Warning: the column {name!r} varies so little for its size that the saved model "
            "loses digits in plain float32. `hushtorch infer` keeps them. For plain torch, "
            "subtract a round number from that column first, or drop it."
        )
    return folding.fold(job.model, job.scalers)


def _parts_to_standardise(job: Job, width: int) -> set[str]:
    """Loaded weights expect their inputs as they were, and their targets if they predicted any."""
    flags = job.flags
    is_new_target = not flags.load or bool(job.weights and job.weights.classes)
    parts = {"targets"} if job.is_regression and is_new_target else set()
    if flags.no_standardise or (flags.load and not parts):
        if job.hosted and "inputs" not in job.scalers:
            note("The columns are not standardised, and nobody can see them overflow.")
        return set()
    if job.hosted and flags.precision_bits != DEFAULT_PRECISION:
        raise UsageError(
            f"hosted columns are standardised at {DEFAULT_PRECISION} bits: leave "
            "--precision-bits out, or pass --no-standardise"
        )
    if flags.save and parts and not folding.is_foldable(job.model, width, "targets"):
        raise UsageError(
            f"the label is standardised, and that cannot be folded into {flags.model} for --save: "
            "it must end in an nn.Linear with a bias. Change it, or pass --no-standardise."
        )
    if flags.load:
        return parts
    if not flags.save or folding.is_foldable(job.model, width):
        return {"inputs", *parts}
    problem = (
        f"that cannot be folded into {flags.model} for --save: its inputs must go only to its "
        "first nn.Linear, which needs a bias."
    )
    if job.hosted:
        raise UsageError(
            f"the columns are standardised under encryption, and {problem} Change it, or pass "
            "--no-standardise if it begins with BatchNorm1d or the columns are near 1."
        )
    note(f"Warning: the columns are not standardised, as {problem}")
    return parts


def _note_lost_digits(job: Job, columns: tuple[str, ...]) -> None:
    column, size, wanted = folding.smallest_weights(job.model, len(columns)) or (0, 0, 0)
    if (precision := job.flags.precision_bits) < wanted:
        note(
            f"Warning: the weights of {columns[column]!r} are about {size:.1g}, and "
            f"{precision} bits round much of that away. Pass --precision-bits {wanted}, if each "
            f"layer's outputs stay below {limit(2 * wanted):,.0f}."
        )
