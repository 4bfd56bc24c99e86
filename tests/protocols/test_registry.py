"""What every registered primitive promises: its result, cost, bound and citation."""

import collections
import functools
import inspect
import itertools
import math
import re
from typing import NamedTuple

import msgspec
import pytest
import torch
from support import ring_values

from hushtorch import protocols as p
from hushtorch.protocols.alarm import Alarm
from hushtorch.protocols.alarm_checks import SURELY_IN_RANGE
from hushtorch.protocols.dealing import CorrelationSource, Dealer, DealerSource, Mask
from hushtorch.protocols.holder import Holder
from hushtorch.protocols.multiply import BeaverTriple
from hushtorch.ring import pieces
from hushtorch.ring.bilinear import Convolution, Elementwise, Matmul
from hushtorch.ring.prg import PRG, new_key


class Case(NamedTuple):
    primitive: p.Primitive
    shapes: list
    """Of the shared inputs."""
    public: tuple = ()


def convolution(computes, result):
    return Convolution(computes, result, (1, 1), (1, 1), (1, 1), 2)


IMAGE, WEIGHT, OUTPUT = (3, 4, 5, 5), (6, 2, 3, 3), (3, 6, 5, 5)
FORMS = [
    (Elementwise(), (7, 1), (5,)),
    (Matmul(), (3, 9), (9, 5)),
    (convolution("output", OUTPUT), WEIGHT, IMAGE),
    (convolution("image", IMAGE), WEIGHT, OUTPUT),
    (convolution("weight", WEIGHT), OUTPUT, IMAGE),
]
POSITIONS = torch.tensor([2, 2, 2, 2])


def parabola(holders, **edges):
    """A table of 1000 (x / 2^14)^2, whose pieces all agree."""
    count = pieces.BY_BITS if holders else pieces.BY_WORDS
    z = torch.arange(count) - count // 2
    table = 1000 * torch.stack([z * z, 2 * z, z**0])
    return p.Lookup(table.int().numpy().tobytes(), holders, 14, -count // 2, 34, **edges)


CASES = [
    Case(p.Refresh(), [(9,)]),
    Case(p.Reveal(), [(9,)]),
    Case(p.Combine((2, 3), (3, -5), -7), [(2, 3), (3,)]),
    Case(p.Sum((0, 2)), [(2, 3, 4)]),
    Case(p.Concatenate(0), [(2,), (3,)]),
    Case(p.PublicValues(), [], (torch.tensor([3, -4]),)),
    Case(p.Take(), [(5,)], (POSITIONS,)),
    *(Case(p.Put(adds), [(5,), (4,)], (POSITIONS,)) for adds in (False, True)),
    *(Case(p.Place((2,), 1, adds), [(9,), (4,)]) for adds in (False, True)),
    Case(p.Place((1, 1), 0, True), [(9,), (4, 3)]),
    *(Case(p.PublicProduct(form, False), [a], (torch.full(b, 3),)) for form, a, b in FORMS),
    *(Case(p.PublicProduct(form, True), [b], (torch.full(a, -3),)) for form, a, b in FORMS),
    *(Case(p.Multiply(form, factor), [a, b]) for form, a, b in FORMS for factor in (None, 2**-9)),
    *(Case(p.Truncate(factor), [(33,)]) for factor in (2**-20, 1 / 3, -0.9, 2.5)),
    Case(p.B2A(), [(70,)]),
    *(Case(p.Select(), shapes) for shapes in ([(70,), (70,)], [(70, 1), (3,)], [(), (2, 5)])),
    *(Case(p.Maximum(), [shape]) for shape in ((2, 70), (3,), (12, 3, 5))),
    *(Case(p.MaximumAndWinner(), [shape]) for shape in ((2, 70), (3,), (12, 3, 5))),
    *(Case(p.Ranks(), [shape]) for shape in ((2,), (40, 3))),
    *(
        Case(p.Bitwise(gate, width, is_signed), [(70, 1), (3,)])
        for gate in ("and", "or", "xor")
        for width, is_signed in ((1, False), (2, True), (7, False), (64, True))
    ),
    *(Case(p.NarrowCompare(relation, 2), [(70, 1), (3,)]) for relation in ("less", "equal", "max")),
    *(Case(p.CheckedMultiply(form, f), [a, b]) for form, a, b in FORMS for f in (None, 2**-9)),
    *(Case(p.WideMultiply(bits, bits > 9), [(7, 1), (5,)]) for bits in (1, 9, 20)),
    Case(p.WideMultiply(20, True, sums=True), [(9,), (9,)]),
    Case(p.WideMultiply(9, True, (5,)), [(7, 1)], (torch.arange(5) * 1001,)),
    Case(p.CheckedMap(p.Combine((2, 3), (3, -5), -7), (2, 3)), [(2, 3), (3,)]),
    Case(p.CheckedMap(p.Sum((0, 2)), (3,)), [(2, 3, 4)]),
    Case(p.CheckedMap(p.Put(True), (5,)), [(5,), (4,)], (POSITIONS,)),
    Case(p.CheckedMap(p.Place((1, 1), 0, True), (9,)), [(9,), (4, 3)]),
    *(
        Case(
            p.CheckedMap(p.PublicProduct(form, True), form.shape(a, b), f),
            [b],
            (torch.full(a, -3),),
        )
        for form, a, b in FORMS
        for f in (None, 2**-9)
    ),
    *(
        Case(parabola(holders, **edges), [(5, 14)])
        for holders in (2, None)
        for edges in ({}, {"edges": 1}, {"edges": 2, "above": -7}, {"edges": 2, "is_ramp": True})
    ),
    *(Case(p.LeadingDigit(is_signed), [(5, 14)]) for is_signed in (False, True)),
    *(Case(p.Shuffle(holders), [(9, 2)]) for holders in (2, 3, 4)),
    Case(p.Sort(2, 5), [(2, 9), (2, 9, 1)]),
    Case(p.Sort(2, 64), [(9, 50), (9, 50, 1)]),
    Case(p.Sort(3, 64), [(1, 1), (1, 1, 0)]),
    *(Case(p.PrefixSum(3, bits), [(2, 3), (2, 3, 2), (2, 7)]) for bits in (9, 64)),
    Case(p.FindRows(2, 64), [(2, 9), (2, 9, 2), (2, 7)]),
    *(Case(p.Uniform((5, 14), bits), [(0,)]) for bits in (1, 62)),
    Case(p.Bernoulli((5, 14), 2**62), [(0,)]),
    *(
        Case(p.DiscreteGaussian((5, 140), 300.0, shares_all), [(0,)])
        for shares_all in (False, True)
    ),
    Case(p.InRange(), [(33,)]),
    Case(p.Flag(True), [(33,), (5,)]),
    Case(p.Blind(), [(33,)]),
    *(
        Case(cls(relation), [(70, 1), (3,)])
        for cls in dict.fromkeys(p.comparisons().values())
        for relation in ("less", "equal", "max")
    ),
]


def name_of(case):
    return f"{type(case.primitive).__name__}-{CASES.index(case)}"


def from_a_dealer(primitive, shapes, holders):
    """Each holder's source, and what waits for it from the dealer."""
    keys, mail = [new_key() for _ in range(holders)], [collections.deque() for _ in range(holders)]
    dealer = Dealer([*map(PRG, keys)], lambda to, part: mail[to].append(part.clone()))
    for correlation in primitive.correlations(shapes):
        correlation.deal(dealer)

    def receive(index, shape):
        assert mail[index][0].shape == shape
        return mail[index].popleft()

    receivers = [functools.partial(receive, index) for index in range(holders)]
    return [DealerSource(PRG(keys[i]), receivers[i], i, holders) for i in range(holders)], mail


def run(primitive, inputs, public=(), holders=None, make_sources=from_a_dealer, alarms=None):
    """Shares the inputs and runs the primitive. Returns its results, and the cost as counted.

    The holders' shares of an alarm go into `alarms`.
    """
    alarms = [] if alarms is None else alarms
    holders = holders or getattr(primitive, "holders", None) or 2
    shapes = [tuple(x.shape) for x in inputs]
    sources, mail = make_sources(primitive, shapes, holders)
    dealer_bytes = sum(part.nbytes for parts in mail for part in parts)
    keys = {frozenset(pair): new_key() for pair in itertools.combinations(range(holders), 2)}
    pending = [iter(primitive.correlations(shapes)) for _ in range(holders)]
    own = [[] for _ in range(holders)]

    def start(index, shares):
        pairwise = [PRG(key) for pair, key in keys.items() if index in pair]
        holder = Holder(sources[index], pending[index], index, pairwise, (), own[index])
        return primitive.online(holder, [*shares, *public])

    def split(x):
        unit = 63 if isinstance(primitive, p.B2A) else 0  # It takes shares with no lower bits.
        others = [ring_values(*x.shape) << unit for _ in range(holders - 1)]
        return [x - sum(others), *others]

    shares = zip(*map(split, inputs), strict=True) if inputs else [()] * holders
    running = [*itertools.starmap(start, enumerate(shares))]
    pairs = [*itertools.permutations(range(holders), 2)]
    opened, rounds, sent, results = [None] * holders, 0, 0, []
    while not results:
        openings = []
        for each, values in zip(running, opened, strict=True):
            try:
                openings.append(each.send(values))
            except StopIteration as finished:
                results.append(finished.value)
        opened = [each and each.shares for each in openings]
        if any(openings):
            rounds += 1
            for sender, recipient in (pair for pair in pairs if openings[0].is_sent(*pair)):
                copies = [x.clone() for x in openings[sender].shares]
                opened[recipient] = openings[recipient].merge(copies, opened[recipient])
                sent += sum(x.nbytes for x in copies)
    assert len(results) == holders and not any(mail) and not any(map(list, pending))
    alarms += itertools.chain(*own)
    cost = p.Cost(rounds, sent / len(pairs), dealer_bytes)
    return [*map(sum, zip(*results, strict=True))], cost


each_case = pytest.mark.parametrize("case", CASES, ids=name_of)


def inputs_for(case, bits):
    if isinstance(case.primitive, p.B2A):
        return [torch.randint(2, shape) << 63 for shape in case.shapes]
    inputs = [torch.randint(-(2**bits), 2**bits, shape) for shape in case.shapes]
    if isinstance(case.primitive, p.FindRows):
        inputs[0] = inputs[0].sort().values
    return [inputs[0] & 1, inputs[1]] if isinstance(case.primitive, p.Select) else inputs


def with_one_answer(case, inputs):
    """Near a table's edge or a digit's, the mask decides on which side a value falls."""
    if isinstance(case.primitive, p.Lookup):
        return [inputs[0] >> 2]
    if isinstance(case.primitive, p.Shuffle):  # Equal rows have one order.
        return [inputs[0][:1].expand(case.shapes[0])]
    if isinstance(case.primitive, p.LeadingDigit):
        return [(inputs[0] % 7 * 2 * inputs[0].sign()) << 3 + 4 * (inputs[0] % 14)]
    return inputs


def largest(tensor):
    return max((abs(number) for number in tensor.flatten().tolist()), default=0)


def total(alarms):
    return functools.reduce(Alarm.plus, alarms, Alarm())


def bound_of(case, bounds):
    shapes = [*case.shapes, *(tuple(each.shape) for each in case.public)]
    return case.primitive.bound([*bounds, *map(largest, case.public)], shapes)


def test_each_primitive_has_a_case():
    """`Share` takes a part from `split`, not a share, and every other test uses it."""
    covered = {type(case.primitive) for case in CASES}
    assert covered == {*p.PRIMITIVES.values()} - {p.Share}


@each_case
def test_the_result_is_the_clear_one_and_the_cost_is_the_declared_one(case):
    primitive, shapes, public = case
    for holders in [n] if (n := getattr(primitive, "holders", None)) else [2, 3]:
        inputs = with_one_answer(case, inputs_for(case, 20))
        results, cost = run(primitive, inputs, public, holders)
        assert cost == pytest.approx(primitive.cost(shapes), rel=1e-12)
        assert len(results) == primitive.results
        rounds_at_random = any(getattr(primitive, name, 0) for name in ("factor", "bits", "table"))
        for got, expected in zip(results, primitive.clear([*inputs, *public]), strict=True):
            assert got.shape == expected.shape
            # A draw has no one answer. test_draws.py has its distribution.
            assert not primitive.reads_operands or largest(got - expected) <= rounds_at_random


@each_case
def test_results_stay_within_the_bound(case):
    """Inputs of 40 and 62 bits make products wrap around, and the bound holds then too."""
    for bits in 0, 3, 20, 40, 62:
        random = inputs_for(case, bits)
        extreme = [torch.full_like(x, -largest(x)) for x in random]
        if isinstance(case.primitive, p.Select):
            extreme[0] = random[0]
        for inputs in random, extreme:
            results, _ = run(case.primitive, inputs, case.public, alarms=(alarms := []))
            if total(alarms).is_error:  # A check's bound holds only if it passes.
                continue
            results += case.primitive.clear([*inputs, *case.public])
            bound = bound_of(case, map(largest, inputs))
            assert max(map(largest, results)) <= bound * (1 + 2**-50)


CHECKS = [c for c in CASES if c.primitive.is_checked and not isinstance(c.primitive, p.InRange)]


@pytest.mark.parametrize("case", CHECKS, ids=name_of)
def test_a_check_passes_all_that_fits_and_nothing_that_wraps(case):
    """The inputs grow until the result is past the limit. Float64 says when."""
    outcomes = set()
    for bits in range(2, 63, 3):
        inputs = [torch.randint(2 ** (bits - 1), 2**bits, shape) for shape in case.shapes]
        inputs[-1] *= -1 if isinstance(getattr(case.primitive, "map", 0), p.Combine) else 1
        size = case.primitive.unwrapped([*inputs, *case.public]).abs().max()
        run(case.primitive, inputs, case.public, 2 + bits % 2, alarms=(alarms := []))
        if size < 2**62 or size > 3 * 2**62:
            assert total(alarms).is_error == (size > 2**62)
            outcomes.add(bool(size > 2**62))
    assert outcomes == {False, True} or (case.public and outcomes == {False})


@pytest.mark.parametrize("holders", [2, 3])
@pytest.mark.parametrize("bits", [1, 20, 33, 56])
def test_a_wide_product_is_within_a_unit_over_the_whole_range(bits, holders):
    sizes = torch.randint(bits, 63, (300,))
    x, y = ring_values(300) >> 64 - sizes, ring_values(300) >> (sizes + 2 - bits).clamp(2, 63)
    x[:4], y[:4] = torch.tensor([2**62 - 1, 1 - 2**62, 0, 3 << bits]), torch.tensor([1, 1, 5, -7])
    (got,), _ = run(p.WideMultiply(bits, True), [x, y], (), holders, alarms=(alarms := []))
    for z, a, b in zip(got.tolist(), x.tolist(), y.tolist(), strict=True):
        assert abs((z << bits) - a * b) < 1 << bits
    assert not total(alarms).is_error


@pytest.mark.parametrize("bits", [1, 14, 15, 16, 30, 31, 32, 46, 47, 48, 62])
def test_a_comparison_is_exact_over_the_span_that_it_was_chosen_for(bits):
    span = 2**bits
    edges = torch.tensor([0, 1, -1, span, -span, span - 1, 1 - span]).repeat(40)
    right = torch.randint(-(2**61), 2**61, (500,))
    left = right + torch.cat([edges, torch.randint(-span, span, (220,))])
    for relation in "less", "equal", "max":
        primitive = p.TreeCompare.for_span(relation, span)
        assert isinstance(primitive, p.NarrowCompare) == (bits < 47)
        results, _ = run(primitive, [left, right], holders=2 + bits % 2)
        assert all(map(torch.equal, results, p.TreeCompare(relation).clear([left, right])))


@pytest.mark.parametrize(("bits", "slack"), [(62, 2**15), (44, 2**15), (20, 2**9), (3, 2**15)])
def test_a_maximum_that_skips_low_bits_is_an_operand_within_its_slack(bits, slack):
    left = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (4000,))
    right = left + (torch.randint(-(2**bits), 2**bits, (4000,)) >> torch.arange(4000) % bits)
    primitive = p.TreeCompare.for_span("max", 2**bits, slack)
    (_, got), cost = run(primitive, [left, right], holders=3)
    assert ((got == left) | (got == right)).all()
    assert largest(torch.maximum(left, right) - got) < slack
    exact = p.TreeCompare.for_span("max", 2**bits).cost([(4000,), (4000,)])
    assert cost.dealer_bytes < exact.dealer_bytes or bits == 3


def test_a_checked_map_can_do_nothing_but_what_its_plan_says():
    """The result's shape is not in the plan, and a whole factor would be dropped."""
    spread = p.CheckedMap(p.Combine((2, 3), (1,)), (3, 2, 1))
    run(spread, [torch.tensor([[5], [6]])], alarms=(alarms := []))
    assert not total(alarms).is_error
    with pytest.raises(msgspec.ValidationError):
        encoded = msgspec.msgpack.encode(p.CheckedMap(p.Sum((0,)), (1,), 2.5))
        msgspec.msgpack.decode(encoded, type=p.Operation)


def test_a_wide_product_rounds_without_bias():
    x = torch.full((40_000,), 1 << 18)
    (got,), _ = run(p.WideMultiply(20, False), [x, torch.full_like(x, -3)], holders=3)
    assert abs(got.double().mean() + 0.75) < 0.015


def test_the_range_check_has_no_false_alarm_and_no_miss():
    def fails(values):
        run(p.InRange(), [values], alarms=(alarms := []))
        return total(alarms).is_error

    inside = torch.tensor([SURELY_IN_RANGE, -SURELY_IN_RANGE, 0, 1, -1]).repeat(2000)
    assert not fails(inside)
    for outside in [2**62, -(2**62), 2**63 - 1, -(2**63), 3 << 61] * 20:
        for count in 1, 2:
            assert fails(torch.cat([inside[:9], torch.full((count,), outside)]))


@each_case
def test_the_bound_is_near_the_largest_result(case):
    """Overlapping windows are the loosest: the bound allows for all of them at one place."""
    tries = [[torch.full(shape, 2**25) for shape in case.shapes]]
    tries += [inputs_for(case, 25) for _ in range(20)]
    results = [y for inputs in tries for y in case.primitive.clear([*inputs, *case.public])]
    assert bound_of(case, [2**25] * len(case.shapes)) <= 4 * max(map(largest, results))


@each_case
def test_unknown_inputs_never_give_a_bound_of_nan(case):
    for first in 0.0, math.inf:
        assert bound_of(case, [first, math.inf, math.inf][: len(case.shapes)]) >= 0


@pytest.mark.parametrize("cls", p.PRIMITIVES.values(), ids=p.PRIMITIVES.keys())
def test_its_file_starts_with_its_source_and_what_it_costs(cls):
    author, year = re.fullmatch(r"(\w+).*, .*(\d{4})", cls.citation).groups()
    header = inspect.getmodule(cls).__doc__
    sections = dict(re.findall(r"(?m)^(\w+)  +(.*(?:\n {8}.*)*)", header))
    assert {"Source", "Opens", "Rounds", "Bytes", "Range"} <= sections.keys()
    assert author in sections["Source"] and year in sections["Source"]
    assert ("Uses" in sections) == cls.needs_dealer


@each_case
def test_it_needs_the_dealer_only_if_it_has_correlations(case):
    assert case.primitive.needs_dealer == bool(case.primitive.correlations(case.shapes))


def test_tags_and_fields_are_those_in_approved_plans():
    released = {
        "Share": "shape",
        "Refresh": "",
        "Reveal": "",
        "Combine": "shape multiples constant",
        "Sum": "dims",
        "Concatenate": "dim",
        "PublicValues": "",
        "Place": "strides offset adds",
        "Take": "",
        "Put": "adds",
        "PublicProduct": "form public_on_left",
        "Multiply": "form factor",
        "Truncate": "factor",
        "TreeCompare": "relation",
        "FssCompare": "relation",
        "Lift": "",
    }
    assert {tag: " ".join(p.PRIMITIVES[tag].__struct_fields__) for tag in released} == released


def test_taking_correlations_out_of_order_is_an_error():
    class Swapped(p.TreeCompare, frozen=True):
        def correlations(self, shapes, operands=()):
            r, tables, masks, *rest = super().correlations(shapes)
            return [r, masks, tables, *rest]

    with pytest.raises(TypeError, match=r"takes a DigitTables, but the next .* is Mask"):
        run(Swapped("less"), [torch.tensor([1]), torch.tensor([2])])


def test_a_product_can_take_its_triple_from_another_source():
    class Stockpile(CorrelationSource):
        def __init__(self, a, b, c):
            self.by_type = [(Mask, a), (Mask, b), (BeaverTriple, c)]

        def take(self, correlation):
            kind, share = self.by_type.pop(0)
            assert isinstance(correlation, kind)
            return share

    def stockpiles(primitive, shapes, holders):
        a0, a1, b0, b1, c0 = ring_values(5, 4)
        return [Stockpile(a0, b0, c0), Stockpile(a1, b1, (a0 + a1) * (b0 + b1) - c0)], []

    x, y = torch.randint(-99, 99, (2, 4))
    (product,), _ = run(p.Multiply(Elementwise()), [x, y], make_sources=stockpiles)
    assert torch.equal(product, x * y)
