"""Tells whether a model will work under encryption, before any data is shared."""

import bisect
import contextlib
import contextvars
import copy
import functools
import math
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hushtorch import protocols
from hushtorch.errors import HushError, UsageError
from hushtorch.protocols.compare import Compare
from hushtorch.protocols.primitive import Cost
from hushtorch.ranges import require_count
from hushtorch.ring.encoding import DEFAULT_PRECISION, limit, magnitude
from hushtorch.runtime.coordinator.network import next_number
from hushtorch.runtime.coordinator.scheduler import Launch, RoundScheduler
from hushtorch.runtime.coordinator.traffic import finish_deferred
from hushtorch.runtime.op import Op
from hushtorch.runtime.party.opening_cache import OpeningIndex
from hushtorch.runtime.transport.messages import COORDINATOR, Ref, Roles
from hushtorch.tensors import public_parts
from hushtorch.tensors.conversions import encode_all, fix_precision, float_precision
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.fixed import precision_in_bits, record_digits
from hushtorch.tensors.modules import tensors_of
from hushtorch.tensors.public_parts import Only
from hushtorch.tensors.scored import Scored, split_batch
from hushtorch.tensors.values import lazy
from hushtorch.tensors.values.backends import simulated
from hushtorch.tensors.values.launching import observer
from hushtorch.tensors.values.value import Format, Value
from hushtorch.tensors.wrapper import WrapperTensor
from hushtorch.torch_internals import (
    next_sequence_number,
    sequence_number_of,
    tree_leaves,
    tree_map_only,
)


@dataclass
class Layer:
    """One module's own ops, without its children's. Backward ops count too, if there is a loss."""

    name: str
    kind: str
    largest: float = 0
    """The value that came nearest to its limit, which differs from step to step."""
    limit: float = math.inf
    error: float | None = None
    """The largest difference between its output and float64's, earlier layers' error included."""
    rounds: int = 0
    bytes: int = 0
    dealer_bytes: int = 0
    problem: str | None = None
    """An op with no rule, an overflow, or a value outside a function's domain."""

    def note(self, largest: float, its_limit: float) -> None:
        if largest / its_limit > self.largest / self.limit:
            self.largest, self.limit = largest, its_limit


@dataclass
class Report:
    layers: list[Layer] = field(default_factory=list)
    gradient_error: float | None = None
    """Of all the parameters' gradients together, in relative L2 norm."""

    @property
    def works(self) -> bool:
        return not any(layer.problem for layer in self.layers)

    @property
    def rounds(self) -> int:
        return sum(layer.rounds for layer in self.layers)

    @property
    def bytes(self) -> int:
        return sum(layer.bytes for layer in self.layers)

    @property
    def dealer_bytes(self) -> int:
        return sum(layer.dealer_bytes for layer in self.layers)

    def __repr__(self) -> str:
        def costs(of: Layer | Report) -> list[str]:
            return [f"{of.rounds:,}", f"{of.bytes / 1e6:,.2f}", f"{of.dealer_bytes / 1e6:,.2f}"]

        rows = [["Layer", "Largest", "Limit", "Error", "Rounds", "MB, holders", "MB, dealer"]]
        for layer in self.layers:
            sizes = [f"{layer.largest:.3g}", f"{layer.limit:.3g}"] if layer.largest else ["", ""]
            error = "" if layer.error is None else f"{layer.error:.0e}"
            rows.append([f"{layer.name} ({layer.kind})", *sizes, error, *costs(layer)])
        rows.append(["Total", "", "", "", *costs(self)])
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]
        if self.gradient_error is not None:
            lines.append(f"The gradients are off by {self.gradient_error:.2%}.")
        problems = [f"{layer.name}: {layer.problem}" for layer in self.layers if layer.problem]
        return "\n".join(lines + (problems or ["No problems."]))


def dry_run(
    model: nn.Module,
    *inputs: Any,
    loss: Callable[[Any, Any], Tensor] | None = None,
    target: Any = None,
    holders: int = 2,
    protocol: str = "tree",
    precision_bits: int = DEFAULT_PRECISION,
    only: Only = None,
    **keywords: Any,
) -> Report:
    """Runs a copy of the model in fixed point and in float64, on plain inputs like the real ones.

    A layer that fails is given float64's output, so that one run finds the problems of all layers.

    Args:
        model: A plain module. It is not changed.
        *inputs: Plain arguments for it. One dict whose keys the model takes is the `keywords`.
        loss: If given, `loss(output, target).backward()` runs too. It may take the output's
            `logits` in place of the output.
        target: The second argument of `loss`. By default the keyword "labels".
        holders: How many holders to count the traffic for.
        protocol: The comparison protocol to count it for, as in `share`.
        precision_bits: The fractional bits of the fixed point.
        only: As for `share`: "trainable", or name patterns. The model's other tensors are public.
        **keywords: Plain keyword arguments for the model. With no `loss`, a model that takes
            "labels" gets them, and the backward pass runs from its output's own `loss`.

    Returns:
        A report with each layer's range, error, rounds and bytes. Print it, or read `works`.

    Raises:
        UsageError: The model or an input is not plain, or the protocol does not suit the holders.

    Examples:
        >>> sy.dry_run(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), torch.ones(8, 4)).works
        True
    """
    arguments = split_batch(model, inputs, keywords, target, has_loss=loss is not None)
    given = [*tensors_of(model), *tree_leaves(arguments)]
    tensors = [each for each in given if isinstance(each, Tensor)]
    if any(isinstance(each, WrapperTensor) for each in tensors):
        raise UsageError("a dry run takes a plain model and plain inputs: call it before sharing")
    require_count("holders", holders, least=2)
    precision_in_bits(None, precision_bits, 2)
    comparison = protocols.comparison(protocol, holders)
    run = _Run(
        holders,
        precision_bits,
        next((x.dtype for x in tensors if x.is_floating_point()), torch.float32),
    )
    exact, fixed = (Scored(copy.deepcopy(model), loss) for _ in range(2))
    public = public_parts.left_out(fixed.model, only)
    with torch.set_grad_enabled(loss is not None or "labels" in arguments[1]):
        with torch.random.fork_rng([]):  # So that both runs draw the same dropout masks.
            run.record(exact.double(), tree_map_only(Tensor, _double, arguments))
        fixed.takes_logits = exact.takes_logits
        with torch.random.fork_rng([]):
            run.simulate(fixed, arguments, comparison, public)
    if exact.has_loss and run.report.works:
        run.report.gradient_error = _gradient_error(fixed, exact)
    return run.report


class _Run:
    def __init__(self, holders: int, precision: int, dtype: torch.dtype) -> None:
        self.report = Report()
        self._holders, self._meter = holders, _Meter(holders)
        self._precision, self._dtype = precision, dtype
        self._outputs: dict[str, list[Any]] = {}
        self._timeline: list[tuple[int, Layer]] = []
        """From which autograd node on each layer was running."""

    def record(self, scored: Scored, arguments: Any) -> None:
        def keep(outputs: list[Any], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            outputs.append(tree_map_only(Tensor, lambda x: x.detach().clone(), output))
            return output

        # A hook would miss a wrapper's direct call of `forward`, as in peft.
        for name, module in scored.named_modules():
            outputs = self._outputs.setdefault(name, [])
            vars(module)["forward"] = functools.partial(keep, outputs, module.forward)
        result = scored(*arguments)
        if scored.has_loss:
            result.backward()

    def simulate(
        self, scored: Scored, arguments: Any, comparison: type[Compare], public: set[int]
    ) -> None:
        for name, module in scored.named_modules():
            layer = Layer(name.removeprefix("model.") or "loss", type(module).__name__)
            self.report.layers.append(layer)
            vars(module)["forward"] = functools.partial(self._forward, name, layer, module.forward)
        outermost = self.report.layers.pop(0)
        outermost.kind = getattr(scored.loss, "__name__", "its own ops")
        self.report.layers.append(outermost)
        token, simulation = observer.set(None), simulated.set((self._holders, comparison))
        self._enter(outermost)
        try:
            arguments = tree_map_only(Tensor, self._encode, arguments)
            digits = record_digits(None, self._precision, 2)
            result = encode_all(scored, self._precision, True, digits, public)(*arguments)
            if scored.has_loss and self.report.works:
                self._follow_backward(result.grad_fn)
                result.backward()
            finish_deferred()
        except HushError as error:
            self._running.problem = str(error)
        finally:
            observer.reset(token)
            simulated.reset(simulation)
        if scored.loss is None and not outermost.problem:
            self.report.layers.pop()

    def _forward(self, name: str, layer: Layer, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller, expected = self._running, self._outputs[name].pop(0)
        self._enter(layer)
        try:
            output = forward(*args, **kwargs)
        except HushError as error:
            layer.problem = layer.problem or str(error)
            return tree_map_only(Tensor, self._stand_in, expected)
        finally:
            self._enter(caller)
        for ours, theirs in zip(*map(tree_leaves, (output, expected)), strict=True):
            if isinstance(ours, Tensor) and ours.numel():
                values = _preview(ours)
                layer.error = max(layer.error or 0, magnitude(values - theirs.double()))
                layer.note(magnitude(values), limit(2 * self._precision))
        return output

    def _encode(self, target: Any) -> Any:
        return fix_precision(target, precision_bits=self._precision)

    def _stand_in(self, exact: Tensor) -> Any:
        if not exact.is_floating_point():
            return self._encode(exact)
        safe = math.sqrt(limit(2 * self._precision)) / 2  # So that later products fit.
        return self._encode(exact.nan_to_num().clamp(-safe, safe).to(self._dtype))

    def _follow_backward(self, root: Any) -> None:
        """Has each node of the graph say, when it starts, which layer made it."""
        nodes, seen = [root], {root, None}
        for node in nodes:
            place = bisect.bisect(
                self._timeline, sequence_number_of(node), key=lambda entry: entry[0]
            )
            node.register_prehook(functools.partial(self._resume, self._timeline[place - 1][1]))
            nodes += (fresh := {each for each, _ in node.next_functions} - seen)
            seen |= fresh

    def _resume(self, layer: Layer, *ignored: Any) -> None:
        self._running = layer
        observer.set(_LayerObserver(layer, self._meter, self._precision))

    def _enter(self, layer: Layer) -> None:
        self._timeline.append((next_sequence_number(), layer))
        self._resume(layer)


class _Meter:
    """Adds up the costs of ops, which it orders and opens as a network would."""

    def __init__(self, holders: int) -> None:
        self._roles, self._links = Roles((), COORDINATOR), holders * (holders - 1)
        self._scheduler, self._openings = RoundScheduler(), OpeningIndex()
        self._ids: MutableMapping[Tensor, int] = WeakIdKeyDictionary()

    def add(self, op: Op[Value], public: Sequence[Tensor], results: list[Tensor]) -> None:
        refs = [Ref(self._id_of(each.buffer.handle), *each.layout) for each in op.inputs]
        outputs = [*map(self._id_of, results)]
        sent = Op(op.name, op.primitive, refs)
        self._scheduler.add(Launch(sent, self._roles, outputs, None, [public]))

    def charge(self, layer: Layer) -> None:
        """For the ops so far, unless they are still being queued."""
        if self._scheduler.is_on and not self._scheduler.is_full:
            return
        for batch in self._scheduler.drain():
            costs = [self._cost(each.op) for each in batch]
            layer.rounds += max(each.rounds for each in costs)
            layer.bytes += round(sum(each.opened_bytes for each in costs) * self._links)
            layer.dealer_bytes += round(sum(each.dealer_bytes for each in costs))

    @contextlib.contextmanager
    def scheduling(self, layer: Layer) -> Iterator[None]:
        was_on, self._scheduler.is_on = self._scheduler.is_on, True
        try:
            yield
        finally:
            self._scheduler.is_on = was_on
            self.charge(layer)

    def _id_of(self, ring: Tensor) -> int:
        return self._ids.setdefault(ring, next_number())

    def _cost(self, op: Op[Ref]) -> Cost:
        if not op.primitive.caches_openings:
            return op.primitive.cost(op.shapes)
        return op.primitive.cost(op.shapes, self._openings.simulate(op, next_number()))


class _LayerObserver(NamedTuple):
    layer: Layer
    meter: _Meter
    precision: int

    def note_op(self, op: Op[Value], public: Sequence[Tensor], results: list[Tensor]) -> None:
        self.meter.add(op, public, results)
        self.meter.charge(self.layer)

    def scheduling(self) -> contextlib.AbstractContextManager[None]:
        return self.meter.scheduling(self.layer)

    def note_range(self, ring_magnitude: float, format: Format) -> None:
        # Inside functions, values are brought near the limit on purpose, at other precisions.
        if format.precision == self.precision:
            self.layer.note(math.ldexp(ring_magnitude, -format.scale), limit(format.scale))


def _preview(tensor: Tensor) -> Tensor:
    """Its values in float64. Reading them in the usual way could change what the model costs."""
    value = tensor._read() if isinstance(tensor, EncodedTensor) else tensor.detach()
    unobserved = contextvars.copy_context()
    unobserved.run(observer.set, None)
    seen = unobserved.run(lazy.preview, value) if isinstance(value, Value) else value
    assert seen is not None
    return seen.double()


def _double(tensor: Tensor) -> Tensor:
    return tensor.detach().double() if tensor.is_floating_point() else tensor


def _gradient_error(fixed: nn.Module, exact: nn.Module) -> float | None:
    pairs = [
        (float_precision(ours.grad.double()).flatten(), theirs.grad.flatten())
        for ours, theirs in zip(fixed.parameters(), exact.parameters(), strict=True)
        if ours.grad is not None and theirs.grad is not None
    ]
    if not pairs:
        return None
    got, expected = (torch.cat(each) for each in zip(*pairs, strict=True))
    return float((got - expected).norm() / expected.norm())
