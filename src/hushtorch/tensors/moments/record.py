"""The note that a moment leaves on its buffer, and how its fine value is computed from that."""

import enum
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hushtorch.ring.bilinear import Elementwise
from hushtorch.ring.encoding import RANGE_BITS, limit
from hushtorch.ring.words import broadcast_shape
from hushtorch.tensors.values import arithmetic, lazy, primitives, products
from hushtorch.tensors.values.arithmetic import rescale
from hushtorch.tensors.values.call import current_call
from hushtorch.tensors.values.layout import Layout
from hushtorch.tensors.values.value import Buffer, Format, Operand, Value

SQUARE_BITS = 4
"""A second moment has at most so many bits more than twice the precision."""
MEAN_BITS = 8
"""The extra bits of a first moment, and of its quotient by a root."""
SMALL_WEIGHT = 0.25
"""A running mean gives its newest term less weight than this."""
NOTE = "moment"
_MAX_DEPTH, _MAX_SCALAR_DEPTH = 8, 100
"""A note keeps operands alive, so a sum that is never used finely forgets after so many steps."""


class Kind(enum.Enum):
    SQUARES = enum.auto()
    """Squares that no optimizer seems to use, such as x*x + y*y. Their root is the ordinary one."""
    SECOND = enum.auto()
    """Squares of gradients, or squares that are weighted or added to zeros."""
    TOTAL = enum.auto()
    """Squares of gradients that are summed over dimensions, as in a norm that is written out."""
    FIRST = enum.auto()
    """A running mean that started from zeros."""
    STORED = enum.auto()
    """A value that has its extra bits already, and may be either moment."""
    ROOT = enum.auto()
    """The root of a second moment, or its inverse."""
    COARSE = enum.auto()
    """Squares plus a secret that has no known bound. It cannot be made finer."""
    LOST = enum.auto()
    """The same, where it is evidently a second moment. Taking its root gives a warning."""


FINE_SQUARES = (Kind.SECOND, Kind.TOTAL)


@dataclass(eq=False)
class Bound:
    size: float


@dataclass(eq=False)
class Moment:
    kind: Kind
    fine: Value | None = None
    """Computed when it is first read."""
    weights: dict[Bound, float] = field(default_factory=dict)
    """The bounded terms of the sum, kept apart so that v cancels in `v + w * (g*g - v)`."""
    resolution: float = 0
    """How much rounding may have taken off the fine value."""
    depth: int = 0
    follows_fine: bool = False
    """Whether an earlier step of this moment was computed finely."""
    square_of: Value | None = None
    has_root: bool = False

    def __post_init__(self) -> None:
        self.bound = Bound(total_bound(self.weights))

    @property
    def is_computed(self) -> bool:
        return self.fine is not None and "handle" in vars(self.fine.buffer)

    def times(self, factor: float, format: Format) -> Value:
        if self.square_of and not self.is_computed:
            return square(self.square_of, factor, format)
        assert self.fine is not None
        return rescale(self.fine, format, factor)


class _WeakValue(NamedTuple):
    """An ordinary value. The reference is weak, or every multiple would keep its operand alive."""

    buffer: "weakref.ref[Buffer]"
    layout: Layout
    format: Format


class Note(NamedTuple):
    """Read with this layout and scale, the buffer holds `factor * source`."""

    layout: Layout
    scale: int
    factor: float
    source: Moment | _WeakValue


def kind_of(operand: Operand) -> Kind | None:
    note = operand.buffer.notes.get(NOTE) if isinstance(operand, Value) else None
    return note.source.kind if note and isinstance(note.source, Moment) else None


def resolve(factor: float, value: Value) -> tuple[float, Moment | Value]:
    """`factor * value` as a multiple of a moment, or else of an ordinary value."""
    note: Note | None = value.buffer.notes.get(NOTE)
    if note is None:
        return factor, value
    multiple, source = math.ldexp(factor * note.factor, note.scale - value.scale), note.source
    is_same = is_same_view(value.layout, note.layout)
    if isinstance(source, Moment):
        return multiple, source if is_same else _viewed(source, note.layout, value.layout)
    if is_same and (buffer := source.buffer()):
        return multiple, Value(buffer, source.layout, source.format, value.dtype)
    return factor, value


def finest(value: Value) -> Value:
    """The value, computed again with more digits if its note allows that."""
    factor, source = resolve(1, value)
    precision = value.format.precision
    if isinstance(source, Value):
        if source is value:
            return value
        source = stored(source, Kind.FIRST)
        extra_bits = max(MEAN_BITS, arithmetic.extra_bits_after(factor, MEAN_BITS))
        format = Format(precision, precision + min(extra_bits, precision))
    elif source.fine is None:
        return value
    elif source.kind in (Kind.FIRST, Kind.ROOT):
        extra_bits = arithmetic.extra_bits_after(factor, source.fine.format.extra_bits)
        format = Format(precision, precision + min(extra_bits, precision))
    else:
        format = format_for(abs(factor) * source.bound.size, precision)
    if source.kind is Kind.STORED and format.scale <= value.scale:
        return value
    return source.times(factor, format).expand(value.shape)


def finest_moment(value: Value) -> Value:
    """As `finest`, but an ordinary multiple stays as it is."""
    return finest(value) if kind_of(value) else value


def radicand(value: Value) -> tuple[Value, float]:
    """The value whose root is to be taken, and how much rounding may have taken off it."""
    factor, source = resolve(1, value)
    if not isinstance(source, Moment):
        return value, 0
    source.has_root = True
    if source.kind is Kind.SQUARES and abs(factor) < SMALL_WEIGHT:
        source.kind = Kind.SECOND
    if source.kind not in FINE_SQUARES:
        return value, 0
    fine = finest(value)
    return fine, max(2.0**-fine.scale, abs(factor) * source.resolution)


def to_save(value: Value) -> Value:
    """The fine value of an optimizer's state, and any other value as it is."""
    source = resolve(1, value)[1] if kind_of(value) in (Kind.FIRST, Kind.SECOND) else None
    return finest(value) if isinstance(source, Moment) and source.is_computed else value


def note_loaded(value: Value) -> Value:
    """Notes that a value from a save may be a moment, if it has extra bits."""
    return noted(value, stored(value)) if value.format.extra_bits else value


def note_fine(result: Value, fine: Value, kind: Kind = Kind.ROOT) -> Value:
    """Notes that `fine` is the result with more digits. By default it is a second moment's root."""
    return noted(result, stored(fine, kind))


def note_if_lost(result: Value, *operands: object) -> Value:
    """Notes that an op on gradients took a second moment, and did not keep its digits."""
    if not current_call.get().on_gradients or not result.scale or kind_of(result):
        return result
    kinds = {kind_of(each) for each in operands if isinstance(each, Value)}
    return noted(result, Moment(Kind.LOST)) if kinds & {*FINE_SQUARES, Kind.LOST} else result


def noted(result: Value, moment: Moment, factor: float = 1) -> Value:
    """In a buffer of its own, as adding zero gives back the operand's."""
    result = primitives.for_notes(result)
    result.buffer.notes[NOTE] = Note(result.layout, result.scale, factor, moment)
    return result


def carry_over(value: Value, copy: Value) -> None:
    """Gives a copy in another layout the note of the value."""
    if NOTE in value.buffer.notes:
        factor, source = resolve(1, value)
        if source is not value:
            copy.buffer.notes[NOTE] = Note(copy.layout, copy.scale, factor, weak(source))


def stored(value: Value, kind: Kind = Kind.STORED) -> Moment:
    """A value that exists, and whose only bound is the range of its scale."""
    return Moment(kind, value, {Bound(limit(value.scale)): 1}, 2.0**-value.scale)


def derived(
    kind: Kind,
    compute: Callable[[], Value],
    like: Value,
    format: Format,
    sources: Sequence[tuple[float, Moment]],
    weights: dict[Bound, float],
) -> Moment | None:
    """None if it would keep too many earlier steps alive."""
    depth = 1 + max(0 if each.is_computed else each.depth for _, each in sources)
    if depth > (_MAX_SCALAR_DEPTH if like.buffer.size == 1 else _MAX_DEPTH):
        return None
    resolution = max(2.0**-format.scale, *(abs(f) * each.resolution for f, each in sources))
    follows_fine = any(each.kind is kind and is_in_use(each) for _, each in sources)
    return Moment(kind, deferred(compute, like, format), weights, resolution, depth, follows_fine)


def is_in_use(moment: Moment) -> bool:
    return moment.is_computed or moment.follows_fine


def add_up(sources: Sequence[tuple[float, Moment]], constant: float, format: Format) -> Value:
    terms = [(1, each.times(factor, format)) for factor, each in sources]
    shape = broadcast_shape(*(each.shape for _, each in terms))
    ring_constant = round(math.ldexp(constant, format.scale))
    return primitives.combine(terms[0][1].backend, terms, ring_constant, shape, format)


def deferred(compute: Callable[[], Value], like: Value, format: Format) -> Value:
    shape = like.shape
    return lazy.deferred(
        lambda: primitives.compact(compute().expand(shape)), like.backend, shape, format
    )


def square(x: Value, factor: float, format: Format) -> Value:
    """`factor * x^2` with all of x's digits, in products that each stay in range."""
    x = finest_moment(x) if kind_of(x) in (Kind.FIRST, Kind.ROOT) else x
    coarse, rest = products.split(x, x.format.extra_bits)
    if x.format.extra_bits and rest is None:
        terms = [(1, x), (-(1 << x.format.extra_bits), coarse)]
        rest = primitives.combine(x.backend, terms, 0, x.shape, x.format)
    pairs = [(1, coarse, coarse), *([(2, coarse, rest), (1, rest, rest)] if rest else [])]
    parts = []
    for count, left, right in pairs:
        multiple = math.ldexp(count * factor, format.scale - left.scale - right.scale)
        if 0 < multiple < 1:
            part = primitives.rounded_product(Elementwise(), left, right, multiple, format)
        else:
            exact = primitives.ring_product(Elementwise(), left, right)
            part = rescale(exact, format, count * factor)
        parts.append((1, part))
    return parts[0][1] if rest is None else primitives.combine(x.backend, parts, 0, x.shape, format)


def total_bound(weights: dict[Bound, float]) -> float:
    return sum(abs(weight) * bound.size for bound, weight in weights.items())


def format_for(size: float, precision: int) -> Format:
    """The finest in which that size fits."""
    finest_scale = 2 * precision + SQUARE_BITS
    # The margin is for float error: a running mean's weights add up to 1, and no more.
    room = RANGE_BITS - math.ceil(math.log2(size) - 1e-9) if size else finest_scale
    return Format(precision, max(precision, min(room, finest_scale)))


def weak(source: Moment | Value) -> Moment | _WeakValue:
    if isinstance(source, Moment):
        return source
    return _WeakValue(weakref.ref(source.buffer), source.layout, source.format)


def is_same_view(first: Layout, second: Layout) -> bool:
    """Strides of dimensions of length 1 do not matter."""
    steps = zip(first.shape, first.strides, second.strides, strict=False)
    is_same_place = (first.shape, first.offset) == (second.shape, second.offset)
    return is_same_place and all(length == 1 or a == b for length, a, b in steps)


def _viewed(moment: Moment, base: Layout, layout: Layout) -> Moment:
    """Another view of the buffer that the moment was noted on."""
    if (fine := moment.fine) is None:
        return moment

    def compute() -> Value:
        return primitives.lay_out(fine.expand(base.shape), base).with_layout(layout)

    viewed = deferred(compute, fine.with_layout(layout), fine.format)
    x = moment.square_of
    square_of = x.with_layout(layout) if x and x.layout == base else None
    depth = 0 if moment.is_computed else moment.depth
    weights = {Bound(moment.bound.size): 1.0}
    return Moment(moment.kind, viewed, weights, moment.resolution, depth, False, square_of)
