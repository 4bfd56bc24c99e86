"""What a taint label records of a value's rows and steps, and its form in a message or a save."""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from hushtorch.policy.provenance import id_maps, steps
from hushtorch.policy.provenance.dependence import Dependence, Narrowing, SourceTable, Support
from hushtorch.policy.provenance.id_maps import Ids, IdSet, StridedView, whole_view
from hushtorch.policy.provenance.steps import ListedStep, StepHistory, StepOperand
from hushtorch.ring.words import Shape

_LARGEST_PACKED = 1 << 19
"""A larger map is left out, as a label travels in a frame's header."""


class HostedColumns(NamedTuple):
    """What a hosted tensor of samples is."""

    split: str
    part: str
    """Such as "inputs"."""
    names: tuple[str, ...] = ()
    """If they have names, that of each number in a row."""


class Provenance(NamedTuple):
    dependence: Dependence
    """In the order of the memory."""
    history: StepHistory
    stored: StridedView
    """The value that the last step gave. Its elements are all of the memory that is known."""
    dtype: torch.dtype | None = torch.int64
    """None if even the layout is not known."""

    @staticmethod
    def of_input(text: str, shape: Shape = (), is_unknown: bool = False) -> "Provenance":
        """For a value with none of an owner's rows, or none that are known."""
        history = steps.first_step(text.encode(), text)
        return Provenance(Dependence(shape, is_unknown=is_unknown), history, whole_view(shape))

    @staticmethod
    def of_table(
        table: SourceTable,
        name: str,
        shape: Shape,
        columns: Sequence[str],
        dtype: torch.dtype = torch.int64,
    ) -> "Provenance":
        dependence = Dependence.of_table(table, shape, columns)
        return Provenance.of_data(table.owner, name, shape, dtype)._replace(dependence=dependence)

    @staticmethod
    def of_data(owner: str, name: str, shape: Shape, dtype: torch.dtype) -> "Provenance":
        """For data with no rows, such as weights."""
        text = f"{owner}:{name}"
        history = steps.first_step(text.encode(), text, "data")
        return Provenance(Dependence(shape), history, whole_view(shape), dtype)

    def of_anything(self) -> "Provenance":
        """For memory whose layout is not known."""
        return Provenance(self.dependence.everything(), self.history, self.stored, None)

    def seen(self, view: StridedView, dtype: torch.dtype = torch.int64) -> "SeenOperand":
        """As an op reads it."""
        shape, strides, offset = view
        if dtype is self.dtype and view == self.stored == whole_view(self.dependence.shape):
            return SeenOperand(self.dependence, self, view)
        last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        is_within = dtype is self.dtype and last < math.prod(self.stored[0]) and offset >= 0
        if is_within or 0 in shape or not self.dependence.tables:
            return SeenOperand(self.dependence.viewed(view), self, view)
        return SeenOperand(self.dependence.everything(shape), self, view)


class SeenOperand(NamedTuple):
    """A view of a stored value."""

    dependence: Dependence
    whole: Provenance
    view: StridedView

    @property
    def in_step(self) -> StepOperand:
        return StepOperand(self.whole.history.last, self.whole.stored, self.view)

    @property
    def is_slice_of_rows(self) -> bool:
        whole, own = self.whole.dependence.rows.own, self.dependence.rows.own
        return whole is not None and own is not None and own.size < whole.size

    @property
    def as_factor(self) -> Dependence:
        """One that only repeats along an axis cannot weight the rows on it."""
        shape, strides, _ = self.view
        if 0 not in strides:
            return self.dependence
        lengths = zip(shape, strides, strict=True)
        return self.dependence._replace(shape=tuple(n if stride else 1 for n, stride in lengths))

    def history(self, step_id: bytes) -> StepHistory:
        """That of a copy."""
        if self.view == self.whole.stored or id_maps.is_all_of(self.view, self.whole.stored):
            return self.whole.history
        return steps.extended(
            [self.whole.history],
            step_id,
            ListedStep("$0", (self.in_step,), "choice" if self.is_slice_of_rows else "op"),
        )

    def copied(self, step_id: bytes, dtype: torch.dtype = torch.int64) -> Provenance:
        """That of a contiguous copy."""
        return Provenance(self.dependence, self.history(step_id), whole_view(self.view[0]), dtype)


def chooses_rows(operands: Sequence[SeenOperand]) -> bool:
    """Two slices of one tensor are more often a step of a scan or a maximum."""
    sliced = [id(each.whole) for each in operands if each.is_slice_of_rows]
    return 0 < len(sliced) == len({*sliced})


UNKNOWN = Provenance.of_input("<from an older save>", is_unknown=True)


class _PackedSupport(NamedTuple):
    shape: Shape | None
    increments: bytes
    pooled: dict[int, bytes]


class _PackedProvenance(msgspec.Struct, frozen=True, array_like=True):
    """It is saved with shares, so the order of its fields never changes."""

    shape: Shape
    tables: list[SourceTable]
    rows: _PackedSupport
    columns: _PackedSupport
    summed: dict[int, bytes] | None
    rows_each: int
    narrowing: Narrowing | None
    flags: tuple[bool, bool, bool, bool, bool]
    history: StepHistory


def pack(provenance: Provenance) -> bytes:
    """For a contiguous value. The constants of ops on pointers are left out."""
    value, history = provenance.dependence, provenance.history
    bare = {step_id: step._replace(constants=()) for step_id, step in history.steps.items()}
    packed = _PackedProvenance(
        provenance.stored[0],
        sorted(value.tables, key=msgspec.structs.astuple),
        _pack_support(value.rows),
        _pack_support(value.columns),
        None if value.summed is None else _pack_set(value.summed),
        value.rows_each,
        value.narrowing,
        value[7:12],
        history._replace(steps=bare),
    )
    encoded = zlib.compress(msgspec.msgpack.encode(packed), 1)
    if len(encoded) > _LARGEST_PACKED and value.has_maps:
        return pack(provenance._replace(dependence=value.untracked(value.shape)))
    return encoded


def unpack(encoded: bytes, dtype: torch.dtype = torch.int64) -> Provenance:
    if not encoded:
        return UNKNOWN
    packed = msgspec.msgpack.decode(zlib.decompress(encoded), type=_PackedProvenance)
    dependence = Dependence(
        packed.shape,
        frozenset(packed.tables),
        _unpack_support(packed.rows),
        _unpack_support(packed.columns),
        None if packed.summed is None else _unpack_set(packed.summed),
        packed.rows_each,
        packed.narrowing,
        *packed.flags,
    )
    return Provenance(dependence, packed.history, whole_view(packed.shape), dtype)


def _pack_support(support: Support) -> _PackedSupport:
    if (own := support.own) is None:
        return _PackedSupport(None, b"", _pack_set(support.pooled))
    increments = np.diff(own.ravel(), prepend=0).astype("<i8")  # Rows in order then take no room.
    return _PackedSupport(own.shape, increments.tobytes(), _pack_set(support.pooled))


def _unpack_support(packed: _PackedSupport) -> Support:
    own: Ids | None = None
    if packed.shape is not None:
        own = np.frombuffer(packed.increments, "<i8").cumsum().reshape(packed.shape)
    return Support(own, _unpack_set(packed.pooled))


def _pack_set(ids: IdSet) -> dict[int, bytes]:
    return {
        key: bits.to_bytes(-(-bits.bit_length() // 8), "little")
        for key, bits in sorted(ids.items())
    }


def _unpack_set(packed: dict[int, bytes]) -> IdSet:
    return {key: int.from_bytes(bits, "little") for key, bits in packed.items()} or id_maps.EMPTY
