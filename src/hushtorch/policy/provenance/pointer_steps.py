"""An ATen op as a step of a listing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushtorch.policy.provenance import step_text, steps
from hushtorch.policy.provenance.record import SeenOperand, chooses_rows
from hushtorch.policy.provenance.steps import ListedStep, StepHistory

_CHECKED = b"checked"
_UNNAMED = "self", "other", "tensors", "indices", "exponent"
_GATHERS = "index", "index_select", "gather", "take"
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
_OPERATORS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_OPERATORS |= dict.fromkeys(["mm", "mv", "bmm", "dot"], "@")
_SCALES = {step_text.of_number(2.0**bits) for bits in range(4, 62)}


def public_array(public: Tensor | complex) -> NDArray[Any]:
    if not isinstance(public, Tensor):
        return np.array(abs(public) if isinstance(public, complex) else public)
    values = public.detach().cpu().resolve_conj().resolve_neg()
    values = values.abs() if values.is_complex() else values
    return (
        values.float() if values.is_floating_point() and values.itemsize < 4 else values
    ).numpy()


def history_of(
    name: str, arguments: dict[str, Any], labelled: Sequence[SeenOperand], step_id: bytes
) -> StepHistory:
    """The ops by which `fix_precision` checks and encodes a tensor are left out."""
    if (unlisted := _of_encoder(name, arguments, step_id)) is not None:
        return unlisted
    used: list[SeenOperand] = []
    constants: list[str] = []

    def shown(key: str, item: Any) -> str:
        if isinstance(item, SeenOperand):
            used.append(item)
            return f"${len(used) - 1}"
        if isinstance(item, list):
            parts = [shown(key, each) for each in item[:8]] + ["..."] * (len(item) > 8)
            return (
                parts[0]
                if len(parts) == 1 and key in ("dim", "indices")
                else f"[{', '.join(parts)}]"
            )
        if item is None or isinstance(item, bool | torch.dtype) or key == "dim":
            return str(item)[:20] if not isinstance(item, str) else "?"
        constants.append(_of_constant(key, item))
        return f"#{len(constants) - 1}"

    parts = [
        shown(key, item)
        if key in _UNNAMED or isinstance(item, SeenOperand | Tensor)
        else f"{key}={shown(key, item)}"
        for key, item in arguments.items()
        if item is not None and key not in ("memory_format", "layout", "device", "pin_memory")
    ]
    text = f"{name.lstrip('_')}({', '.join(parts)})"
    if name in _OPERATORS and len(parts) == 2:
        text = f"{parts[0]} {_OPERATORS[name]} {parts[1]}"
    elif name == "index" and len(parts) == 2 and len(arguments["indices"]) == 1:
        text = f"{parts[0]}[{parts[1]}]"
    has_public = any(isinstance(each, Tensor) and each.numel() > 1 for each in arguments.values())
    is_choice = name in _GATHERS or chooses_rows(labelled)
    is_choice |= (
        has_public
        and name in ("mul", "where", "masked_fill", "mv", "mm", "dot")
        and any(each.dependence.rows.own is not None for each in used)
    )
    step = ListedStep(
        text,
        tuple([each.in_step for each in used]),
        "choice" if is_choice else "op",
        tuple(constants),
    )
    return steps.extended([each.whole.history for each in labelled], step_id, step)


def is_check(operand: object) -> bool:
    """Whether it is one truth value from `all`, which says nothing more once it is asserted."""
    if not isinstance(operand, SeenOperand):
        return False
    whole = operand.whole
    is_of_all = whole.history.steps[whole.history.last].text == "all($0)"
    return is_of_all and whole.dtype is torch.bool and operand.view == whole.stored


def _of_encoder(name: str, arguments: dict[str, Any], step_id: bytes) -> StepHistory | None:
    """The history, if the op is left out. It goes by names, as an operand may be unused."""
    first, other = arguments.get("self"), arguments.get("other")
    if not isinstance(first, SeenOperand) or "out" in arguments:
        return None
    if name == "_assert_async" and is_check(first):
        return steps.first_step(_CHECKED, "<a check that passed>")
    if name == "mul" and isinstance(other, SeenOperand):
        is_checked = other.whole.history.last == _CHECKED and other.dependence.is_constant
        return first.history(step_id) if is_checked else None
    is_to_ring = name == "_to_copy" and arguments.get("dtype") is torch.int64
    if is_to_ring and (unscaled := _before_scaling(first)):
        return unscaled
    if name == "clone" or (name == "_to_copy" and _loses_nothing(arguments.get("dtype"), first)):
        return first.history(step_id)
    return None


def _of_constant(key: str, item: Any) -> str:
    if not isinstance(item, Tensor):
        return (
            step_text.of_number(item)
            if isinstance(item, int | float | complex)
            else ascii(item)[:40]
        )
    if item.is_sparse:
        return f"<sparse {list(item.shape)}>"
    return (step_text.of_indices if key in ("index", "indices") else step_text.of_array)(
        public_array(item)
    )


def _loses_nothing(dtype: object, operand: SeenOperand) -> bool:
    is_whole = dtype is torch.int64 and operand.whole.dtype in (torch.bool, torch.int64)
    return dtype in (None, torch.float64) or is_whole


def _before_scaling(operand: SeenOperand) -> StepHistory | None:
    """If it is a tensor times a power of two, rounded: the history of that tensor."""
    history = operand.whole.history
    rounding = history.steps[history.last]
    if rounding.text != "round($0)" or operand.view != operand.whole.stored:
        return None
    scaling = history.steps.get(rounding.operands[0].step)
    if not scaling or scaling.text != "$0 * #0" or not _SCALES & {*scaling.constants}:
        return None
    (source,), (scaled,) = scaling.operands, rounding.operands
    if (
        source.view != source.stored
        or scaled.view != scaled.stored
        or source.step not in history.steps
    ):
        return None
    kept = {
        key: step for key, step in history.steps.items() if key not in (history.last, scaled.step)
    }
    bits = round(math.log2(float(scaling.constants[0])))
    return history._replace(last=source.step, steps=kept).shifted(bits)
