"""The parameters and buffers of a module that `share(only=...)` leaves public.

Each layer records the names of its own, so the record follows a copy or a wrapper of the model.
A tensor that is merely plain is not on it, and `fit` still shares that, and `save` refuses it.
"""

import fnmatch
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from torch import Tensor, nn

from hushtorch.errors import UsageError
from hushtorch.tensors.modules import named_tensors
from hushtorch.tensors.wrapper import WrapperTensor
from hushtorch.wording import listed

Only: TypeAlias = str | Sequence[str] | None
TRAINABLE = "trainable"
_RECORD = "_left_public"


def left_out(module: Tensor | nn.Module, only: Only) -> set[int]:
    """The ids of the tensors that `only` does not choose. A tied one is chosen by any name."""
    if only is None:
        return set()
    patterns = [only] if isinstance(only, str) else only
    if not (isinstance(patterns, Collection) and patterns and {*map(type, patterns)} == {str}):
        raise UsageError(
            f'only must be "trainable" or a list of name patterns, as in ["*.lora_*"], not {only!r}'
        )
    if not isinstance(module, nn.Module):
        raise UsageError("only chooses among a module's parameters: for a tensor, leave it out")
    named, chosen = named_tensors(module), {*map(id, _running_statistics(module))}
    for pattern in patterns:
        chosen.update(map(id, _matches(pattern, named)))
    chosen.update(id(each) for each in named.values() if _is_secret(each))
    left = {name: each for name, each in named.items() if id(each) not in chosen}
    if trained := [name for name, each in left.items() if each.requires_grad]:
        raise UsageError(
            f"only leaves {listed(trained)} plain, but a trainable parameter's gradient would be "
            'a secret. Add "trainable" to the list, or freeze those with requires_grad_(False).'
        )
    return {*map(id, left.values())}


def record(module: nn.Module, public: Collection[int]) -> None:
    """Records that the tensors with these ids are public, and no others."""
    for layer in module.modules():
        vars(layer).pop(_RECORD, None)
        if names := [name for name, each in _own_tensors(layer) if id(each) in public]:
            vars(layer)[_RECORD] = frozenset(names)


def recorded(module: Tensor | nn.Module) -> set[int]:
    """The ids of those on record, less any that have since been unfrozen or become secret."""
    return {
        id(each)
        for layer in (module.modules() if isinstance(module, nn.Module) else ())
        for name, each in _own_tensors(layer)
        if name in vars(layer).get(_RECORD, ()) and not (each.requires_grad or _is_secret(each))
    }


def forget_if_revealed(module: Tensor | nn.Module) -> None:
    if isinstance(module, nn.Module) and not any(map(_is_secret, named_tensors(module).values())):
        record(module, ())


def _matches(pattern: str, named: dict[str, Tensor]) -> list[Tensor]:
    if pattern == TRAINABLE:
        if found := [each for each in named.values() if each.requires_grad]:
            return found
        raise UsageError(
            'only="trainable" chooses nothing, as every parameter is frozen. Unfreeze some, or '
            'name them, as in only=["*.lora_*"].'
        )
    if found := [each for name, each in named.items() if fnmatch.fnmatchcase(name, pattern)]:
        return found
    wider = f"*{pattern.strip('*')}*"
    is_near = any(fnmatch.fnmatchcase(name, wider) for name in named)
    fix = f"try {wider!r}" if is_near else f"those are {listed([*named])}"
    raise UsageError(
        f"the pattern {pattern!r} in only matches no parameter or buffer. It must match a whole "
        f"name, as in named_parameters(): {fix}."
    )


def _running_statistics(module: nn.Module) -> Iterator[Tensor]:
    """Batch norm writes these from its secret inputs, even if its parameters are frozen."""
    for layer in module.modules():
        if getattr(layer, "track_running_stats", False):
            yield from layer.buffers(recurse=False)


def _own_tensors(layer: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from layer.named_parameters(recurse=False, remove_duplicate=False)
    yield from layer.named_buffers(recurse=False, remove_duplicate=False)


def _is_secret(tensor: Tensor) -> bool:
    return isinstance(tensor, WrapperTensor) and getattr(tensor, "_is_secret", False)
