"""The layers that stay with each client, and the models that clients keep for themselves.

An algorithm sees only the shared weights. The model's flat vector has the local ones too, which on
the server keep their first values. A client's own values are in its state, a tensor for each
parameter or buffer, under a prefix and that tensor's name.
"""

import fnmatch
import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.federated.local.flat import FlatModel, Snapshot
from hushtorch.wording import listed

LOCAL, PERSONAL = "local:", "personal:"
"""The prefixes of the option `local`'s layers, and of `Cohort.personal`'s whole model."""


class LayerSplit:
    """Divides a model's parameters and buffers into the shared and the local."""

    def __init__(self, model: FlatModel, patterns: Sequence[str] | None = None) -> None:
        self._model = model
        self.local = {name for pattern in patterns or () for name in _matching(model, pattern)}
        sizes = [shape.numel() for shape in model.shapes]
        spans = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)]))
        self._spans = {n: s for n, s in zip(model.names, spans, strict=True) if n not in self.local}
        if not self._spans:
            raise UsageError("`local` names every parameter that trains, so none is left to share")
        self.names = [*self._spans]
        """The shared parameters, in the order of an algorithm's vectors."""
        self._sizes = [span.stop - span.start for span in self._spans.values()]
        self.size = sum(self._sizes)
        self.has_local_weights = len(self.names) < len(model.names)

    def shared(self, whole: Tensor) -> Tensor:
        """The shared part of one vector of weights, or of rows of them."""
        if not self.has_local_weights:
            return whole
        return torch.cat([whole[..., span] for span in self._spans.values()], -1)

    def whole(self, shared: Tensor, rest: Tensor | None = None) -> Tensor:
        """The inverse of `shared`. The local weights are those of `rest`, or else zeros."""
        if not self.has_local_weights:
            return shared
        whole = shared.new_zeros(*shared.shape[:-1], self._model.size) if rest is None else rest
        whole = whole.clone()
        for span, part in zip(self._spans.values(), shared.split(self._sizes, -1), strict=True):
            whole[..., span] = part
        return whole

    def by_name(self, shared: Tensor) -> dict[str, Tensor]:
        if not isinstance(shared, Tensor) or shared.shape[-1:] != (self.size,):
            raise UsageError(f"split takes a tensor that ends in {self.size:,} weights")
        shapes = dict(zip(self._model.names, self._model.shapes, strict=True))
        parts = zip(self.names, shared.split(self._sizes, -1), strict=True)
        return {name: part.view(shared.shape[:-1] + shapes[name]) for name, part in parts}

    def shared_buffers(self, model: Snapshot) -> list[int]:
        """The indices of those that are neither local nor empty."""
        names = self._model.buffer_names
        return [index for index in model.filled_buffers if names[index] not in self.local]


def own_tensors(
    state: Mapping[str, Mapping[int, Tensor]], client: int, is_personal: bool = True
) -> dict[str, Tensor]:
    """By name, the tensors of a client's own that take the place of the server's."""
    return {
        key.removeprefix(prefix): by_client[client]
        for prefix in ((LOCAL, PERSONAL) if is_personal else (LOCAL,))
        for key, by_client in state.items()
        if key.startswith(prefix) and client in by_client
    }


def has_own_tensors(state: Mapping[str, object]) -> bool:
    return any(key.startswith((LOCAL, PERSONAL)) for key in state)


def _matching(model: FlatModel, pattern: str) -> set[str]:
    """A tied weight matches by any of its names. "*.bn.*" also matches a layer `bn` at the top."""
    found = {
        name
        for alias, name in model.aliases.items()
        if fnmatch.fnmatchcase(alias, pattern)
        or fnmatch.fnmatchcase(f".{alias}", pattern)
        or fnmatch.fnmatchcase(alias, f"{pattern}.*")
    }
    if not found:
        raise UsageError(
            f"the pattern {pattern!r} in `local` matches no buffer, nor any parameter that trains. "
            f"Those are {listed([*model.aliases])}."
        )
    return found
