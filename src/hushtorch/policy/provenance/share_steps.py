"""A primitive as a step of a listing. Checks and rescaling by a power of two are left out."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hushtorch import protocols
from hushtorch.policy.provenance import step_text, steps
from hushtorch.policy.provenance.id_maps import is_all_of
from hushtorch.policy.provenance.record import SeenOperand, chooses_rows
from hushtorch.policy.provenance.steps import ListedStep, StepHistory
from hushtorch.protocols import Primitive
from hushtorch.ring.bilinear import Bilinear, Convolution, Elementwise, Matmul
from hushtorch.ring.words import Shape

KEEPS_VALUE = (
    protocols.B2A | protocols.Blind | protocols.Flag | protocols.InRange | protocols.Refresh
)
_POOLS = protocols.Combine | protocols.Concatenate | protocols.Place | protocols.Put
_Public = NDArray[Any]


def history_of(
    primitive: Primitive,
    operands: Sequence[SeenOperand],
    public: Sequence[_Public],
    step_id: bytes,
    factor: float | None,
) -> StepHistory:
    if isinstance(primitive, KEEPS_VALUE):
        return operands[0].history(step_id)
    if isinstance(primitive, protocols.Truncate):
        return _scaled(operands[0], primitive.factor, step_id)
    text, is_choice = _text(primitive, operands, public)
    bits = _bits(factor) if factor is not None and _is_rescaling(factor) else 0
    if factor is not None and not _is_rescaling(factor):
        text = f"({text}) * {step_text.of_number(factor)}"
    if text == "$0":
        return operands[0].history(step_id).shifted(bits)
    if not (operands and primitive.reads_operands):
        return steps.first_step(step_id, text)
    if isinstance(primitive, _POOLS):
        text = _with_shifts(text, operands)
    history = _extended(text, operands, step_id, is_choice)
    if isinstance(primitive, protocols.Multiply | protocols.WideMultiply):
        history = history.shifted(sum(e.whole.history.shift for e in operands) - history.shift)
    if isinstance(primitive, protocols.WideMultiply):
        bits -= primitive.bits
    return history.shifted(bits)


def _with_shifts(text: str, operands: Sequence[SeenOperand]) -> str:
    """Rescaling is shown where owners' data first meet, as it could cancel one owner's part."""
    owners = [frozenset(table.owner for table in each.dependence.tables) for each in operands]
    shifts = {
        place: each.whole.history.shift for place, each in enumerate(operands) if owners[place]
    }
    if not shifts or frozenset.intersection(*filter(None, owners)):
        return text
    largest = max(shifts.values())

    def shown(found: re.Match[str]) -> str:
        bits = shifts.get(int(found[1]), largest) - largest
        return f"({found[0]} * 2^{bits})" if bits else found[0]

    return re.sub(r"\$(\d+)", shown, text)


def of_any(primitive: Primitive, operands: Sequence[SeenOperand], step_id: bytes) -> StepHistory:
    return _extended(_called(primitive.tag(), operands), operands, step_id)


def _extended(
    text: str, operands: Sequence[SeenOperand], step_id: bytes, is_choice: bool = False
) -> StepHistory:
    is_choice = is_choice or (chooses_rows(operands) and not text.startswith("cat"))
    step = ListedStep(
        text, tuple([each.in_step for each in operands]), "choice" if is_choice else "op"
    )
    return steps.extended([each.whole.history for each in operands], step_id, step)


def _scaled(operand: SeenOperand, factor: float, step_id: bytes) -> StepHistory:
    """A sum that is then divided by its number of terms is shown as a mean."""
    history = operand.whole.history
    last, size = history.steps[history.last], math.prod(operand.view[0])
    if last.text.startswith("sum($0") and size == math.prod(operand.whole.stored[0]) > 0:
        count = math.prod(last.operands[0].view[0]) // size
        is_mean = _is_rescaling(factor * count) and (
            factor * count == 1 or not _is_rescaling(factor)
        )
        if is_mean and is_all_of(operand.view, operand.whole.stored):
            earlier = {each: step for each, step in history.steps.items() if each != history.last}
            mean = last._replace(text="mean" + last.text.removeprefix("sum"))
            renamed = history._replace(last=step_id, steps=earlier | {step_id: mean})
            return renamed.shifted(_bits(factor * count))
    if _is_rescaling(factor):
        return operand.history(step_id).shifted(_bits(factor))
    return _extended(f"$0 * {step_text.of_number(factor)}", [operand], step_id)


def _bits(factor: float) -> int:
    return round(math.log2(factor))


def _is_rescaling(factor: float) -> bool:
    """A power of two only moves the fixed point."""
    return factor > 0 and abs(math.log2(factor) - round(math.log2(factor), 0)) < 1e-9


def _text(
    primitive: Primitive, operands: Sequence[SeenOperand], public: Sequence[_Public]
) -> tuple[str, bool]:
    """Also whether it chooses or weights rows."""
    match primitive:
        case protocols.Combine(_, multiples, constant):
            terms = [_term(multiple, place) for place, multiple in enumerate(multiples)]
            terms += [step_text.of_ring_number(constant)] if constant or not terms else []
            return " + ".join(terms).replace("+ -", "- "), False
        case protocols.Multiply(form):
            is_batched = isinstance(form, Matmul) and len(operands[0].view[0]) > 2
            return "bmm($0, $1)" if is_batched else _of_product(form, "$0", "$1"), False
        case protocols.Select():
            return "$0 * $1", False
        case protocols.Compare(relation):
            return {"less": "$0 < $1", "equal": "$0 == $1", "max": "maximum($0, $1)"}[
                relation
            ], False
        case protocols.Sum(dims):
            return f"sum($0, dim={dims[0] if len(dims) == 1 else list(dims)})", False
        case protocols.PublicProduct(form, public_on_left):
            pair = step_text.of_ring_array(public[0]), "$0"
            text = _of_product(form, *(pair if public_on_left else pair[::-1]))
            return text, _meets_rows(form, operands[0], public[0], public_on_left)
        case protocols.WideMultiply():
            text = f"$0 * {step_text.of_ring_array(public[0]) if public else '$1'}"
            is_choice = bool(public) and _meets_rows(Elementwise(), operands[0], public[0], False)
            return f"sum({text})" if primitive.sums else text, is_choice
        case protocols.PublicValues():
            return step_text.of_ring_array(public[0]), False
        case protocols.Share(shape):
            return f"<secret input {list(shape)}>", False
        case protocols.Concatenate(dim):
            return f"cat([{_places(operands)}], dim={dim})", False
        case protocols.Take():
            return _of_take(operands[0].view[0], public[0]), True
        case protocols.Place(adds=adds) | protocols.Put(adds):
            return f"{'add_into' if adds else 'write_into'}($0, $1)", False
        case protocols.Bitwise(gate, width):
            return f"bitwise_{gate}($0, $1, bits={width})", False
        case protocols.MaximumAndWinner():
            return "max_and_winner($0, dim=0)", False
        case protocols.Maximum():
            return "max($0, dim=0)", False
        case protocols.Lookup():
            return "function_table($0)", False
    if not primitive.reads_operands:
        # Noise that has no private data's label can be revealed unasked, and subtracted.
        if any(not table.is_open for each in operands for table in each.dependence.tables):
            return f"<secret {primitive.tag().lower()} noise>", False
        return f"<{primitive.tag().lower()} noise that the coordinator may know>", False
    return _called(primitive.tag(), operands), isinstance(primitive, protocols.Shuffle)


def _term(multiple: int, place: int) -> str:
    sign = {1: "", -1: "-"}.get(multiple)
    return f"{step_text.of_ring_number(multiple)} * ${place}" if sign is None else f"{sign}${place}"


def _of_product(form: Bilinear, left: str, right: str) -> str:
    if isinstance(form, Convolution):
        return f"convolution{'_backward' * (form.computes != 'output')}({left}, {right})"
    if isinstance(form, Elementwise):
        return f"{left} * {right}"
    return " @ ".join(f"({each})" if "^" in each else each for each in (left, right))


def _meets_rows(form: Bilinear, operand: SeenOperand, public: _Public, is_left: bool) -> bool:
    if (own := operand.dependence.rows.own) is None or isinstance(form, Convolution):
        return False
    if isinstance(form, Matmul):
        return bool(own.shape[-2 if is_left else -1] > 1)
    return any(min(each) > 1 for each in zip(own.shape[::-1], public.shape[::-1], strict=False))


def _of_take(shape: Shape, positions: _Public) -> str:
    """Whole rows and whole columns are shown by their own numbers."""
    width = math.prod(shape[1:])
    if len(shape) > 1 and positions.size and positions.shape[1 - len(shape) :] == shape[1:]:
        rows = positions.reshape(-1, width)
        if not (rows[:, 0] % width).any() and (np.diff(rows) == 1).all():
            return f"$0[{step_text.of_indices(rows[:, 0] // width)}]"
    has_all_rows = len(shape) == positions.ndim == 2 and len(positions) == shape[0] > 0
    if has_all_rows and (np.diff(positions, axis=0) == width).all():
        return f"$0[:, {step_text.of_indices(positions[0])}]"
    return f"$0{'.flatten()' * (len(shape) > 1)}[{step_text.of_indices(positions)}]"


def _called(tag: str, operands: Sequence[SeenOperand]) -> str:
    name = "".join(f"_{each.lower()}" if each.isupper() else each for each in tag)
    return f"{name.lstrip('_')}({_places(operands)})"


def _places(operands: Sequence[SeenOperand]) -> str:
    shown = ", ".join(f"${place}" for place in range(min(len(operands), 8)))
    return shown + f", and {len(operands) - 8:,} more" * (len(operands) > 8)
