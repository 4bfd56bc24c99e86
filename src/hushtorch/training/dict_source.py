"""Data given as a dict of tensors, which a model takes as keywords, as in Transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from hushtorch.data.token_labels import LABELS, with_decoder_inputs
from hushtorch.errors import DataError, UsageError
from hushtorch.training.samples import BatchSource
from hushtorch.training.scaling import dtype_of


@dataclass
class DictSource(BatchSource):
    """Its batches' inputs are dicts, and its `inputs` is None."""

    keywords: dict[str, Tensor] = field(default_factory=dict)

    @staticmethod
    def of(name: str, data: Mapping[Any, object], needs_labels: bool = True) -> "DictSource":
        """`name` is the argument's, for a message."""
        tensors = {}
        for key, each in data.items():
            if not (isinstance(key, str) and isinstance(each, Tensor) and each.ndim):
                raise UsageError(
                    f"{name}[{key!r}] must be a tensor with a row for each sample, under the name "
                    'of one of the model\'s arguments. Give a tokenizer return_tensors="pt", and '
                    "for a list or an array, use torch.as_tensor."
                )
            if type(each) is Tensor and not each.isfinite().all():
                raise DataError(f"{name}[{key!r}] has NaN or infinity. Fill those in.")
            tensors[key] = each.detach()
        sizes = {key: len(each) for key, each in tensors.items()}
        labels = tensors.pop(LABELS, None)
        if labels is None and needs_labels:
            if "label" in tensors:
                raise UsageError(f'{name} has no "labels". Rename "label" to that.')
            raise UsageError(
                f'{name} has no "labels". To predict each next token, they are '
                "input_ids.masked_fill(attention_mask == 0, -100)."
            )
        if not tensors or len({*sizes.values()}) > 1 or 0 in sizes.values():
            raise UsageError(
                f"{name} needs inputs, and the same number of rows in each tensor, at least one, "
                f"but it has {sizes}"
            )
        rows = torch.arange(max(sizes.values()))
        return DictSource(rows, (), None, labels, keywords=dict(sorted(tensors.items())))

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.keywords.values(), *super().tensors]

    @property
    def shapes(self) -> dict[str, list[int]]:
        """Of one row."""
        named = self.keywords | ({} if self.targets is None else {LABELS: self.targets})
        return {name: [*each.shape[1:]] for name, each in named.items()}

    def batch(self, places: Tensor) -> tuple[Any, Tensor | None]:
        inputs = {name: self._typed(each[places]) for name, each in self.keywords.items()}
        return inputs, None if self.targets is None else self.targets[places]

    def made_up(self, count: int, dtype: torch.dtype) -> dict[str, Tensor]:
        """Plain rows of these shapes, of which the first two differ. Whole numbers are 0 or 1."""
        generator, batch = torch.Generator().manual_seed(0), {}
        for name, each in self.keywords.items():
            rows = torch.rand(count, *each.shape[1:], generator=generator)
            is_mask = name.endswith("mask") and rows.ndim > 1
            if is_mask or not each.is_floating_point():
                rows = rows.round()
                rows[0], rows[1] = 1, 0
            if is_mask:  # Attention to no token at all may give NaN.
                rows[..., 0] = 1
            batch[name] = rows.to(dtype if each.is_floating_point() else each.dtype)
        return batch

    def for_model(self, model: nn.Module) -> "DictSource":
        """Takes its dtype, and adds the inputs that an encoder-decoder would make of the labels."""
        self.dtype = dtype_of(model)
        self.keywords = with_decoder_inputs(model, self.keywords, self.targets)
        return self

    def _typed(self, inputs: Tensor) -> Tensor:
        return inputs.to(self.dtype) if inputs.is_floating_point() else inputs

    def _subset(self, places: Tensor) -> "DictSource":
        subset = super()._subset(places)
        assert isinstance(subset, DictSource)
        return replace(subset, keywords={k: each[places] for k, each in self.keywords.items()})
