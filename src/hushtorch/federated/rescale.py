"""`Rescale`: a first layer that scales raw columns by what is publicly known of them."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from hushtorch.data.encoding import Encoding
from hushtorch.data.schema import Field
from hushtorch.errors import DataWarning, UsageError
from hushtorch.wording import listed

_Range = tuple[float, float]
_LARGE = 20


class Rescale(nn.Module):
    """Maps each column's public range to [-1, 1]. Unlike BatchNorm, it reads nothing of the rows.

    `train` and `simulate` give it the `minimum` and `maximum` of each number in the data's schema.
    Its state then has them, so the trained model takes raw rows. Values are not clamped.

    Args:
        features: The number of inputs.
        ranges: In place of the schema's, (least, greatest) by column name, or for every input.

    Raises:
        UsageError: If a range is empty or infinite, or a list has not one for each input.

    Examples:
        >>> fl.Rescale(2, [(0, 100), (0, 1)])(torch.tensor([[75.0, 0.0]]))
        tensor([[ 0.5000, -1.0000]])
    """

    center: Tensor
    radius: Tensor

    def __init__(
        self, features: int, ranges: Mapping[str, _Range] | Sequence[_Range] | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(features))
        self.register_buffer("radius", torch.ones(features))
        self._named: dict[str, _Range] = {}
        self._is_set = False
        if isinstance(ranges, Mapping):
            self._named = {name.casefold(): _checked(name, each) for name, each in ranges.items()}
        elif ranges is not None:
            self._set([_checked(at, each) for at, each in enumerate(ranges)])

    def forward(self, x: Tensor) -> Tensor:
        """Scales a batch.

        Args:
            x: [rows, features], in raw units.

        Returns:
            The scaled rows.
        """
        return (x - self.center) / self.radius

    def _set(self, ranges: Sequence[_Range]) -> None:
        if len(ranges) != len(self.center):
            raise UsageError(f"Rescale has {len(self.center)} inputs, and {len(ranges)} ranges")
        low, high = torch.tensor(ranges, dtype=torch.float64).T
        self.center.copy_((low + high) / 2)
        self.radius.copy_((high - low) / 2)
        self._is_set = True


def set_ranges(model: nn.Module, columns: Sequence[str], fields: Iterable[Field]) -> None:
    """Completes the model's `Rescale` layers. One that was loaded from a file keeps its ranges."""
    known = _ranges_of(fields)
    for layer in (each for each in model.modules() if isinstance(each, Rescale)):
        if layer._is_set or layer.center.any() or (layer.radius != 1).any():
            continue
        if not columns:
            raise UsageError(
                "the data's columns have no names, so list a range for each input, as in "
                "fl.Rescale(2, [(0, 110), (0, 1)])"
            )
        ranges, names = known | layer._named, [name.casefold() for name in columns]
        if unknown := [name for name in layer._named if name not in names]:
            raise UsageError(f"Rescale names {listed(unknown)}, and the data has {listed(columns)}")
        if missing := [name for name in columns if name.casefold() not in ranges]:
            raise UsageError(
                f"Rescale has no range for {listed(missing)}. Give the schema a minimum and a "
                f"maximum, or write fl.Rescale(features, {{{missing[0]!r}: (0, 100)}})."
            )
        layer._set([ranges[name] for name in names])


def warn_of_raw_units(model: nn.Module, columns: Sequence[str], fields: Iterable[Field]) -> None:
    """A private run reports no loss, so nothing else would show that it learns nothing."""
    known = _ranges_of(fields)
    large = [name for name in columns if max(map(abs, known.get(name.casefold(), [0]))) > _LARGE]
    if large and not [*model.buffers()]:
        warnings.warn(
            f"the columns {listed(large)} are in raw units, on which DP-SGD learns little. Unless "
            "the model scales them, make fl.Rescale(features) its first layer.",
            DataWarning,
            stacklevel=3,
        )


def _ranges_of(fields: Iterable[Field]) -> dict[str, _Range]:
    """By input. Those that are 0 or 1 get the range that leaves them as they are."""
    fields = tuple(each for each in fields if each.kind != "text")
    ranges: dict[str, _Range] = {}
    for feature in Encoding(fields, (0.0,) * len(fields)).features:
        field, name = fields[feature.column], feature.name.casefold()
        if feature.is_flag or field.kind in ("category", "boolean"):
            ranges[name] = -1, 1
        elif field.minimum is not None and field.maximum is not None:
            is_constant = field.minimum == field.maximum
            ranges[name] = field.minimum - is_constant, field.maximum + is_constant
    return ranges


def _checked(column: str | int, given: _Range) -> _Range:
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise UsageError(f"the range of {column!r} must be (least, greatest), not {given!r}")
    return low, high
