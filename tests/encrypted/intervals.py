"""Interval arithmetic beside float64 torch: where the documented errors allow each result to lie.

Nothing here is fitted to what hushtorch gives. These are all the errors, from docs/numbers.md and
docs/tensors.md:

- A secret input is rounded to the nearest step.
- Any other value may be rounded to the step below or above it.
- A product may be off by one more step, and a function or a quotient by 3e-6 + 3e-6 of itself.

A comparison, an index or a floor whose argument's interval spans a jump may come out either way.
An argument that may be outside its function's domain gives the interval of all numbers.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

STEP, FUNCTION_ERROR = 2.0**-20, 3e-6
FLOAT_ERROR = 2.0**-46
"""Float64's own, in a short sum. It exceeds a step for large values."""

LIMIT, INTEGER_LIMIT, DOT_LIMIT, GRADIENT_DOT_LIMIT = 2.0**42, 2.0**62, 2.0**22, 2.0**14
ARGUMENT_LIMITS = {"sin": 1e6, "cos": 1e6, "var": 1e6, "std": 1e6}
MARGIN = 4
"""A value is well inside a limit if it is this many times smaller."""
MOST_EXTRA_BITS, GRADIENT_BITS = 20, 8
"""Extra bits keep a small value's digits. Each halves its limit."""
MASKED, SCORE_LIMIT = -1e30, 2.0**29


def names(text):
    return frozenset(text.split())


CONSTANTS = names("zeros ones zeros_like ones_like empty_like new_zeros new_empty_strided")
CONSTANTS |= names("scalar_tensor arange full full_like new_ones new_full")
INCREASING = names("""clone copy _to_copy fill zero cat stack flip roll repeat tril constant_pad_nd
    _unsafe_view select_backward slice_backward diagonal_backward sum mean cumsum amax amin
    logsumexp any all conj_physical""")
"""In every operand at once."""
INDEXED = names("index index_put gather scatter scatter_add index_select index_add")
"""Increasing too, but for their indices."""
ORDERS = names("max min sort topk argmax argmin")
FUNCTIONS = names("exp log log1p sqrt rsqrt reciprocal sigmoid tanh erf softplus div pow")
ELEMENTWISE = FUNCTIONS | names("""add sub rsub neg mul abs relu sign sgn floor ceil round clamp
    maximum minimum lt le gt ge where masked_fill logical_and logical_or logical_not bitwise_and
    bitwise_or bitwise_not floor_divide""")
"""Monotonic in each operand, on either side of zero."""
SLOPES = {"sin": 1, "cos": 1, "gelu": 1.13, "silu": 1.1}
DOTS = names("mm bmm mv dot addmm convolution convolution_backward")
SOFTMAXES = names("_softmax _log_softmax")
FORMULAS = names("""threshold_backward sigmoid_backward tanh_backward gelu_backward silu_backward
    softplus_backward _softmax_backward_data _log_softmax_backward_data""")
"""These have the errors of torch's own formulas for them."""
APPROXIMATE = FUNCTIONS | SOFTMAXES | {*SLOPES, "logsumexp", "var", "std"}


@dataclass
class Interval:
    low: Tensor
    high: Tensor

    @staticmethod
    def around(middle, radius):
        return Interval(middle - radius, middle + radius)

    @property
    def size(self):
        return torch.maximum(self.low.abs(), self.high.abs())

    def widened(self, absolute, relative=0.0):
        def error(end):
            return absolute + relative * end.abs().nan_to_num(posinf=0)

        return Interval(self.low - error(self.low), self.high + error(self.high))

    def rounded_outwards(self):
        ends = (self.low / STEP).floor() * STEP, (self.high / STEP).ceil() * STEP
        return Interval(*ends)

    def unknown_where(self, condition):
        condition = self.low.isnan() | self.high.isnan() | condition
        return Interval(
            self.low.where(~condition, -math.inf), self.high.where(~condition, math.inf)
        )


@dataclass
class Shadow:
    """The intervals of one storage's elements. So views and writes need no rules."""

    storage: torch.UntypedStorage
    interval: Interval
    may_alarm: bool = False
    """Whether it came of a value near a limit, or of an argument near the edge of a domain."""
    must_alarm: bool = False
    """Whether it came of an argument that is certainly outside a domain."""
    may_defeat_mask: bool = False
    """Whether it came of scores so large that the stand-in for a mask's infinity is among them."""
    came_of_mask: bool = False
    """Whether a mask's constant went into it, even if no element is masked."""
    is_secret: bool = False
    extra_bits: int = 0
    """At most so many."""


class Intervals(TorchDispatchMode):
    """Gives an interval to every tensor that is computed while it is active."""

    def __init__(self):
        super().__init__()
        self.shadows = {}

    @property
    def may_alarm(self):
        return any(each.may_alarm for each in self.shadows.values())

    def secret(self, tensor):
        with torch._C._DisableTorchDispatch():
            self.shadow(tensor).is_secret = True
            if tensor.is_floating_point():
                encoded = (tensor / STEP).round() * STEP
                self._write(tensor, Interval(encoded.minimum(tensor), encoded.maximum(tensor)))
        return tensor

    def shadow(self, tensor):
        storage = tensor.untyped_storage()
        if storage._cdata not in self.shadows:
            whole = torch.empty(0, dtype=tensor.dtype).set_(storage).double()
            self.shadows[storage._cdata] = Shadow(
                storage, Interval(whole, whole).rounded_outwards()
            )
        return self.shadows[storage._cdata]

    def interval(self, tensor):
        whole, layout = self.shadow(tensor).interval, (tensor.shape, tensor.stride())
        ends = whole.low, whole.high
        return Interval(*(end.as_strided(*layout, tensor.storage_offset()) for end in ends))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.is_view or name in CONSTANTS or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if name in FORMULAS:
            with self:
                return decomposition_table[op](*args, **kwargs)
        if name.endswith("_"):
            pure = getattr(getattr(torch.ops.aten, name[:-1]), op._overloadname)
            result = self.__torch_dispatch__(pure, types, args, kwargs)
            self._write(args[0], self.interval(result))
            self._inherit(args[0], [result])
            return op(*args, **kwargs)

        results = op(*args, **kwargs)
        operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        made = results if isinstance(results, tuple) else [results]
        call = Call(self, op, args, kwargs, made)
        for result, interval in zip(made, call.intervals(), strict=True):
            if result is not None:
                self._write(result, interval)
                self._inherit(result, operands)
                own = self.shadow(result)
                own.extra_bits = call.extra_bits() if result.is_floating_point() else 0
                own.may_alarm |= not call.is_well_inside(interval, own.extra_bits * own.is_secret)
                own.must_alarm |= call.is_undefined
                own.came_of_mask |= any(isinstance(x, float) and x <= MASKED for x in args)
                own.came_of_mask |= any(x.numel() == 1 and x.item() <= MASKED for x in operands)
                own.may_defeat_mask |= call.may_defeat_mask()
        return results

    def _write(self, tensor, interval):
        own = self.interval(tensor)
        own.low.copy_(interval.low)
        own.high.copy_(interval.high)

    def _inherit(self, tensor, sources):
        own = self.shadow(tensor)
        for source in map(self.shadow, sources):
            own.may_alarm |= source.may_alarm
            own.must_alarm |= source.must_alarm
            own.may_defeat_mask |= source.may_defeat_mask
            own.came_of_mask |= source.came_of_mask
            own.is_secret |= source.is_secret
            own.extra_bits = max(own.extra_bits, source.extra_bits)


class Call:
    """The intervals of one op's results."""

    def __init__(self, mode, op, args, kwargs, results):
        self.op, self.args, self.kwargs, self.results = op, args, kwargs, results
        self.name = op.overloadpacket.__name__
        self.in_backward = torch._C._current_graph_task_id() != -1
        self.tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        self.shadow = mode.shadow
        self.stored = [mode.interval(each) for each in self.tensors]
        self.operands = [each.widened(0, FLOAT_ERROR * (each.size > 2**28)) for each in self.stored]
        self.is_real = any(
            isinstance(each, float) or (isinstance(each, Tensor) and each.is_floating_point())
            for each in tree_leaves((args, results))
        )
        self.is_undefined = False

    def intervals(self):
        is_exact = not self.is_real and all(each.low.equal(each.high) for each in self.stored)
        if is_exact and self.name not in ORDERS:
            return [Interval(each.double(), each.double()) for each in self.results]
        pairs = zip(self.results, self._without_errors(), strict=True)
        return [each and self._with_errors(x, each).unknown_where(False) for x, each in pairs]

    def extra_bits(self):
        """Those of a small public factor or a reciprocal, which a product passes on."""
        name, most = self.name, MOST_EXTRA_BITS + GRADIENT_BITS * self.in_backward
        own = max((self.shadow(each).extra_bits for each in self.tensors), default=0)
        if name in {"mul", *DOTS}:
            own = sum(self._bits_of(each) for each in self.args[: 2 if name == "mul" else 3])
        elif name == "mean":
            own += self._bits_of(self.results[0].numel() / self.tensors[0].numel())
        elif name == "div" and not self._is_secret(self.args[1]):
            own += self._bits_of(1 / torch.as_tensor(self.args[1]))
        elif name == "pow" and not isinstance(self.args[1], Tensor):
            own = most if self.args[1] < 0 else math.ceil(own * self.args[1])
        elif name in {"reciprocal", "rsqrt"} or (
            name == "div" and not self._is_secret(self.args[0])
        ):
            own = most
        if self.in_backward and name == "div" and self._is_secret(self.args[1]):
            own = max(own, GRADIENT_BITS)
        return min(own, most)

    def may_defeat_mask(self):
        numbers = [_of_number(each) for each in self.args if isinstance(each, float)]
        has_mask = any((each.high <= MASKED / 2).any() for each in (*self.stored, *numbers))
        tensors = [each for each in self.args if isinstance(each, Tensor)]
        has_mask |= any(self.shadow(each).came_of_mask for each in tensors)
        return has_mask and max(map(_largest, self.stored), default=0) > SCORE_LIMIT

    def _is_secret(self, operand):
        return isinstance(operand, Tensor) and self.shadow(operand).is_secret

    def _bits_of(self, factor):
        if self._is_secret(factor):
            return self.shadow(factor).extra_bits
        size = torch.as_tensor(factor).abs().max().item() if factor is not None else 1
        return math.floor(-math.log2(size)) if 0 < size < 1 / 16 else 0

    def is_well_inside(self, interval, extra_bits):
        limit = LIMIT if self.is_real else INTEGER_LIMIT
        sizes = [_largest(each) for each in (*self.stored, interval)]
        first, last = sizes[0], sizes[-1]
        sizes.append(last * 2**extra_bits)
        if self.name == "pow" and self.is_real and isinstance(self.args[1], Tensor):
            sizes.append(30 * _largest(self.stored[-1]))  # The exponent times a logarithm.
        if self.name == "mean" or (not self.is_real and self.name in {"sum", "cumsum"}):
            sizes.append(first * self.tensors[0].numel())
        if self.name in {"sort", "topk"}:
            sizes.append(2 * first * self.tensors[0].numel())
        if not self.is_real and self.name in {"mul", "pow", *DOTS}:  # Torch's result may wrap.
            sizes.append(self._on([each.size for each in self.stored])[0].abs().max().item())
        if self.is_real and self.name in DOTS:
            if extra_bits:  # Its operands are then split, and must be below that limit too.
                last = max(last, *(_largest(x) * x.low.numel() for x in self.stored))
            sizes.append(last * limit / (GRADIENT_DOT_LIMIT if self.in_backward else DOT_LIMIT))
        sizes.append(first * limit / ARGUMENT_LIMITS.get(self.name, limit))
        return MARGIN * max(sizes) < limit

    def _with_errors(self, result, interval):
        if not result.is_floating_point():
            return interval
        if self.name in APPROXIMATE:
            interval = interval.widened(FUNCTION_ERROR, FUNCTION_ERROR * self._amplification())
        elif self.name in {"mul", "mean", *DOTS}:
            interval = interval.widened(STEP)
        return interval.rounded_outwards()

    def _amplification(self):
        """A power is repeated products, or exp(y log x), which multiplies the errors."""
        if self.name != "pow":
            return 1
        base, exponent = (torch.as_tensor(each).abs().double() for each in self.args)
        if not isinstance(self.args[1], Tensor):
            return exponent.clamp(min=1)
        return 1 + exponent * (1 + base.clamp(min=STEP).log().abs())

    def _without_errors(self):
        name = self.name
        if name in INCREASING:
            return self._increasing()
        if name in ELEMENTWISE:
            return [self._elementwise()]
        if name in INDEXED:
            return [self._indexed()]
        if name in ORDERS:
            return self._ordered()
        if name in DOTS:
            return self._multilinear()
        x = self.operands[0]
        if name in SOFTMAXES:
            low, high = (end.logsumexp(self.args[1], keepdim=True) for end in (x.low, x.high))
            ends = x.low - high, (x.high - low).clamp(max=0)
            return [Interval(*(end.exp() if name == "_softmax" else end for end in ends))]
        if name in SLOPES:
            return [Interval.around(self.results[0], SLOPES[name] * self._radii()[0])]
        if name in {"var", "std"}:  # A deviation is a seminorm, so the triangle inequality holds.
            spread = (2 * self._radii()[0].square().mean(self.args[1])).sqrt()
            if name == "std":
                return [Interval.around(self.results[0], spread)]
            return [
                Interval.around(self.results[0], spread * (2 * self.results[0].sqrt() + spread))
            ]
        if name in {"eq", "ne"}:
            y = self.operands[1] if self.operands[1:] else _of_number(self.args[1])
            may, must = (x.low <= y.high) & (y.low <= x.high), (x.low == y.high) & (y.low == x.high)
            return [
                Interval(*(e.double() for e in ((must, may) if name == "eq" else (~may, ~must))))
            ]
        if name in {"remainder", "isnan"}:
            middle = self.results[0].double()
            is_sure = x.size.isfinite() if name == "isnan" else sum(self._radii()) == 0
            return [Interval(middle, middle).unknown_where(~is_sure)]
        raise NotImplementedError(f"there is no interval rule for {self.op}")

    def _increasing(self):
        lows, highs = (
            self._on([getattr(x, end) for x in self.operands]) for end in ("low", "high")
        )
        if self.name in {"copy", "_to_copy"} and not self.results[0].is_floating_point():
            source = self.operands[-1]  # A cast of infinity has no meaning.
            cast = Interval(lows[0].double(), highs[0].double())
            return [cast.unknown_where(source.size > INTEGER_LIMIT)]
        return [
            Interval(low.double(), high.double()) for low, high in zip(lows, highs, strict=True)
        ]

    def _elementwise(self):
        """Its extremes are where each operand is at an end of its interval, or nearest to zero."""
        points = [
            (x.low, x.high, torch.zeros(()).clamp(x.low, x.high))[: 2 + (t.dtype is not torch.bool)]
            for t, x in zip(self.tensors, self.operands, strict=True)
        ]
        roundings = [lambda number: number]
        if self.name not in {"mul", "div", "pow", "softplus"}:  # A public factor keeps its digits.
            roundings = [lambda n: _of_number(n).low.item(), lambda n: _of_number(n).high.item()]
        corners = itertools.product(itertools.product(*points), roundings)
        values = torch.stack([self._on(*corner)[0].double() for corner in corners])
        interval = Interval(values.amin(0), values.amax(0))
        if self.name not in {*FUNCTIONS, "floor_divide"}:
            return interval
        is_undefined = ~values.isfinite()
        if self.name in {"exp", "pow"} and self.is_real:  # Its domain ends where it stops fitting.
            is_undefined |= values.abs() > 0.99 * LIMIT
        is_unknown = is_undefined.any(0)
        if self.name == "pow" and isinstance(self.args[1], Tensor):  # Whole exponents are special.
            base, exponent = self.args[0], self.operands[-1]
            is_negative = self.operands[0].low < 0 if isinstance(base, Tensor) else base < 0
            is_unknown |= is_negative & (exponent.low != exponent.high)
            is_undefined &= exponent.low.ceil() > exponent.high
        # The gradient of a root at zero is documented to be zero.
        self.is_undefined = not self.in_backward and bool(is_undefined.all(0).any())
        return interval.unknown_where(is_unknown)

    def _indexed(self):
        is_index = [place > 0 and not t.is_floating_point() for place, t in enumerate(self.tensors)]
        triples = [*zip(is_index, self.tensors, self.operands, strict=True)]
        (low,), (high,) = (
            self._on([t if index else getattr(x, end) for index, t, x in triples])
            for end in ("low", "high")
        )
        is_sure = all(x.low.equal(x.high) for index, _, x in triples if index)
        return Interval(low, high).unknown_where(not is_sure)

    def _ordered(self):
        """An index is known only if its element's interval meets no other in the row."""
        x, index = self.operands[0], self.results[-1]
        values = [] if self.name.startswith("arg") else self._increasing()[:1]
        if len(values) == len(self.results):
            return values
        low, high = x.low.unsqueeze(-1), x.high.unsqueeze(-1)  # Programs order the last dimension.
        is_tied = ((low <= high.mT) & (low.mT <= high)).sum(-1) > 1
        is_unknown = is_tied.gather(-1, index.reshape(*is_tied.shape[:-1], -1)).view(index.shape)
        ends = index.where(~is_unknown, 0), index.where(~is_unknown, is_tied.shape[-1] - 1)
        return [*values, Interval(*(end.double() for end in ends))]

    def _multilinear(self):
        sizes = [each.double().abs() for each in self.tensors]
        wider = self._on([size + radius for size, radius in zip(sizes, self._radii(), strict=True)])
        return [
            None if middle is None else Interval.around(middle, most * (1 + FLOAT_ERROR) - least)
            for middle, most, least in zip(self.results, wider, self._on(sizes), strict=True)
        ]

    def _radii(self):
        pairs = zip(self.tensors, self.operands, strict=True)
        return [torch.maximum(x.high - t.double(), t.double() - x.low) for t, x in pairs]

    def _on(self, tensors, rounding=lambda number: number):
        """The op's results with these in place of its tensors."""
        remaining = iter(tensors)

        def replace(argument):
            if not isinstance(argument, Tensor):
                return rounding(argument) if isinstance(argument, float) else argument
            tensor = next(remaining)
            return tensor > 0 if argument.dtype is torch.bool else tensor

        results = self.op(*tree_map(replace, self.args), **self.kwargs)
        return results if isinstance(results, tuple) else [results]


def _of_number(number):
    exact = torch.tensor(number, dtype=torch.float64)
    return Interval(exact, exact) if number <= MASKED else Interval(exact, exact).rounded_outwards()


def _largest(interval):
    """Masks do not count."""
    sizes = interval.size.where(interval.high > MASKED / 2, 0)
    return sizes.max().item() if sizes.numel() else 0.0
