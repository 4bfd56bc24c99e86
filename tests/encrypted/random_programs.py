"""Random programs, as lines of Python, and how a run on shares compares with float64."""

import contextlib
import enum
import math
import random
import string
import warnings

import torch
from intervals import LIMIT, Intervals
from support import plain
from torch.nn import functional

import hushtorch as sy

# In a template, x and y are secret reals, i and j secret integers, and b is a secret condition.
# z is any operand that goes with reals, and k any that goes with integers. c is a public number,
# v a view, and m a mask that leaves the first column. p is a new operand of the shape given.
VIEWS = ["", ".transpose(0, -1)", "[1:]", "[..., ::2]", "[0]", "[..., -1:]", "[None]", ".flatten()"]
FAMILIES = {
    "views": """
        {x}{v}; {x}{v}{v}; {x}.expand(2, *{x}.shape); {x}.flip(0); {x}.clone(); {x}[[1, 0, 1]];
        torch.cat([{x}, {y}]); torch.stack([{x}, {y}], -1); F.pad({x}, (1, 0)); {x}.diagonal()""",
    "writes": """
        {x}{v}.add_({z}); {x}{v}.sub_({z}); {x}{v}.mul_({z}); {x}{v}.div_({z}); {x}{v}.relu_();
        {x}{v}.copy_({y}); {x}{v}.fill_({c}); {x}{v}.clamp_(min={c}); {x}{v}.neg_();
        {x}.masked_fill_({b}, {c}); {x}[0] = {z}; {x}[..., 1] += {z}; {i}{v}.add_({k});
        {i}{v}.mul_({k})""",
    "sums": """
        {x} + {z}; {z} - {x}; -{x}; {x}.sum(); {x}.sum(-1, keepdim=True); {x}.mean(); {x}.mean(0);
        {x}.cumsum(-1); {x}[..., [0, 1, -1]].var(-1); {x}[..., [0, 1, -1]].std(-1)""",
    "products": "{x} * {z}; {x} * {y}; {x} * {x}; {x} * {c}; {x} * {b}; {x} * {i}",
    "quotients": "{x} / {z}; {z} / {x}; {x} / {y}; {x} / ({y}.abs() + 1e-8); {x}.reciprocal()",
    "powers": """
        {x} ** 2; {x} ** 3; {x} ** -1; {x} ** -2; {x}.abs() ** 0.5; {x}.abs() ** 1.3; 2 ** {x};
        {x}.abs() ** {y}; {x} ** torch.arange({x}.shape[-1]); {x} ** ({i} % 4)""",
    "dots": """
        {x} @ {y}.transpose(0, -1); {x} @ {p:-1,2}; {x} @ {p:-1}; F.linear({x}, {p:2,-1}, {p:2});
        F.conv1d({x}[None], {p:2,0,2}, padding=1); F.conv2d({x}[None], {p:2,1,2,2}, {p:2})""",
    "logic": """
        {x} < {z}; {x} >= {z}; {x} == {z}; {b} & ({x} > 0); ~{b}; {b}.sum(); {b}.any();
        torch.where({b}, {x}, {z}); {x}.masked_fill({b}, {c}); {x}.relu(); {x}.abs(); {x}.sign();
        {x}.clamp(max={c}); torch.maximum({x}, {y}); {x}.floor(); {x}.round()""",
    "order": """
        {x}.max(); {x}.amin(0); {x}.max(-1).values; {x}.argmax(-1); {x}.sort().values;
        {x}.sort(descending=True).indices; {x}.topk(2).values; {x}.topk(2).indices;
        {y}.gather(-1, {x}.argmin(-1, keepdim=True))""",
    "masks": """
        {x}.masked_fill({m}, {masked}).softmax(-1); {x}.masked_fill({m}, {masked}).amax(-1);
        {x}.masked_fill({m}, {masked}).topk(1).indices; ({x} + {m} * {finite}).softmax(-1);
        ({x} + torch.where({m}, {masked}, 0.0)).softmax(-1); ({x} + {m} * {finite}).argmax(-1)""",
    "functions": """
        {x}.exp(); {x}.log(); {x}.abs().log(); ({x}.relu() + 1e-8).log(); {x}.abs().log1p();
        {x}.sqrt(); {x}.relu().sqrt(); {x}.abs().rsqrt(); torch.where({x} > 0, {x}.sqrt(), 0);
        {x}.sigmoid(); {x}.tanh(); {x}.erf(); {x}.sin(); {x}.cos(); F.gelu({x}); F.silu({x});
        F.softplus({x}); {x}.softmax(-1); {x}.log_softmax(-1); {x}.logsumexp(-1)""",
    "integers": """
        {i} + {k}; {k} - {i}; {i} * {k}; {i} // {k}; {i} % {k}; {i} ** 2; {i}.sum(); {i}.abs();
        {i} < {k}; {i} == {j}; {i}.amax(-1); {i}.sort().values; {i} @ {j}.transpose(0, -1);
        {i} / {k}; {i} * {c}; {i}.double(); {x} + {i}; {x}.long()""",
}
TEMPLATES = [[each.strip() for each in text.split(";")] for text in FAMILIES.values()]
SHAPES = [(2, 3), (2, 3), (3, 3), (3,), (2, 1), (1, 3)]
FINITE_MASKS = ["-1e9", "-1e30", "torch.finfo(torch.float32).min"]


class Verdict(enum.IntEnum):
    """A program's is the highest of its results'."""

    RIGHT, WARNING, ERROR, FALSE_ALARM, WRONG = range(5)


def generate(seed):
    """Two programs in three stay well inside the limits, so that they must raise nothing."""
    rng = random.Random(seed)
    is_careful, has_backward, lines = rng.random() < 2 / 3, rng.random() < 0.4, []
    draws = Draws(rng, has_backward)

    def try_to_add(line):
        with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
            variables, intervals = reference([*lines, line])
            is_small = all(0 < each.numel() <= 48 for each in variables.values())
            if is_small and not (is_careful and intervals.may_alarm):
                lines.append(line)
                draws.variables = variables
                return True
        return False

    for name in "abc":
        try_to_add(f"{name} = {draws.secret(rng.choice(SHAPES), is_real=name != 'c')}")
    for name in string.ascii_lowercase[3 : rng.randint(6, 11)]:
        family = rng.choice(TEMPLATES)
        for _ in range(6):
            template = rng.choice(family)
            is_write = family is TEMPLATES[1]
            if try_to_add(draws.fill(template if is_write else f"{name} = {template}")):
                break
    for _ in range(4 * has_backward):
        if try_to_add(draws.fill(rng.choice(["{x}.sum()", "({x} * {z}).mean()"]) + ".backward()")):
            break
    return lines


class Draws(string.Formatter):
    """Fills a template's fields at random."""

    def __init__(self, rng, has_backward):
        self.rng, self.has_backward, self.variables = rng, has_backward, {}
        # Some programs have values of one size, as most real ones do.
        self.exponents = rng.choice([(-8, 12), (-8, 12), (-8, 0), (-2, 2), (0, 6), (5, 12)])

    def fill(self, template):
        self.chosen = {name: self.variable(torch.float64) for name in "xy"}
        self.chosen |= {name: self.variable(torch.int64) for name in "ij"}
        return self.format(template)

    def get_value(self, key, args, kwargs):
        return key

    def format_field(self, field, spec):
        rng, shape = (
            self.rng,
            (*getattr(self.variables.get(self.chosen["x"]), "shape", ()),) or (1,),
        )
        match field:
            case "v":
                return rng.choice(VIEWS)
            case "c":
                return f"({self.numbers((), True)})"
            case "z" | "k":
                is_real = field == "z"
                secret = self.chosen["y" if is_real else "j"]
                public = f"torch.tensor({self.numbers(rng.choice([(3,), (2, 1)]), is_real)})"
                return rng.choice([secret, secret, public, f"({self.numbers((), is_real)})"])
            case "b":
                compared = f"({self.chosen['y']} > {self.numbers((), True)})"
                return rng.choice([self.variable(torch.bool) or compared, compared])
            case "m":
                mask = [False, *(rng.random() < 0.6 for _ in range(shape[-1] - 1))]
                return f"{rng.choice(['secret', 'torch.tensor'])}({mask})"
            case "masked":
                return rng.choice([*FINITE_MASKS, "-torch.inf", "-torch.inf"])
            case "finite":
                return rng.choice(FINITE_MASKS)
            case "p":  # A size below 1 is that of a dimension of x.
                sizes = [size if size > 0 else shape[size] for size in map(int, spec.split(","))]
                return rng.choice(
                    [self.secret(sizes), f"torch.tensor({self.numbers(sizes, True)})"]
                )
        return str(self.chosen[field])

    def variable(self, dtype):
        """The latest is the likeliest, so that results build on each other."""
        found = [n for n, each in self.variables.items() if each.dtype is dtype and "." not in n]
        return self.rng.choice(found + found[-1:] * 2) if found else None

    def secret(self, shape, is_real=True):
        wants_grad = is_real and self.has_backward
        return f"secret({self.numbers(shape, is_real)})" + ".requires_grad_()" * wants_grad

    def numbers(self, shape, is_real):
        rng = self.rng
        exponent, spread = rng.uniform(*self.exponents), rng.choice([0.5, 0.5, 2, 10])
        signs = rng.choice([[1], [1, -1], [1, -1], [1, 1, -1, -1, 0]])

        def draw(shape):
            if shape:
                return f"[{', '.join(draw(shape[1:]) for _ in range(shape[0]))}]"
            own = min(max(exponent + rng.uniform(-spread, spread), -8), 12)
            if is_real:
                return repr(float(f"{rng.choice(signs) * 10**own:.3g}"))
            return str(rng.choice(signs) * round(10 ** abs(own)))

        return draw(shape)


def run(lines, secret):
    """The program's tensors by name, and their gradients."""
    variables = {}
    scope = {"torch": torch, "F": functional, "secret": lambda data: secret(torch.tensor(data))}
    torch.set_default_dtype(torch.float64)
    try:
        exec("\n".join(lines), scope, variables)
    finally:
        torch.set_default_dtype(torch.float32)
    leaves = {name: each for name, each in variables.items() if each.is_leaf}
    return variables | {f"{n}.grad": x.grad for n, x in leaves.items() if x.grad is not None}


def reference(lines):
    with Intervals() as intervals:
        try:
            return run(lines, intervals.secret), intervals
        except NotImplementedError as error:  # It must not pass for a program that torch refuses.
            if "interval rule" in str(error):
                raise AssertionError(error) from error
            raise
        except (NameError, AttributeError) as error:  # A variable is missing.
            raise ValueError(error) from error


def judge(lines, share):
    """The program's verdict, and the reason for it."""
    expected, intervals = reference(lines)
    try:
        results = run(lines, share)
    except (sy.RangeError, sy.RangeWarning) as error:
        return Verdict.ERROR if intervals.may_alarm else Verdict.FALSE_ALARM, repr(error)
    verdicts = [(name, *_judge(results[name], each, intervals)) for name, each in expected.items()]
    name, verdict, reason = max(verdicts, key=lambda each: each[1])
    return verdict, f"{name}: {reason}"


def _judge(result, expected, intervals):
    expected, shadow = expected.detach(), intervals.shadow(expected)
    may_alarm = shadow.may_alarm or shadow.may_defeat_mask
    with warnings.catch_warnings(record=True, action="always", category=sy.RangeWarning) as warned:
        try:
            got = plain(result)
        except sy.RangeError as error:
            return Verdict.ERROR if may_alarm else Verdict.FALSE_ALARM, repr(error)
    bounds = intervals.interval(expected)
    is_right = (bounds.low <= got.double()) & (got.double() <= bounds.high)
    if not expected.is_floating_point():  # Float64 cannot tell large integers apart.
        is_right &= (bounds.low < bounds.high) | (got == expected)
    # Even with a warning, the elements that did not come of the bad argument must be right.
    if got.shape != expected.shape or got.dtype != expected.dtype or not is_right.all():
        allowed = torch.stack([bounds.low, bounds.high], -1)[~is_right][:3].tolist()
        is_told = shadow.may_defeat_mask and any("its mask" in str(x.message) for x in warned)
        verdict = Verdict.WARNING if is_told else Verdict.WRONG
        return verdict, f"got {got[~is_right][:3].tolist()}, which must be within {allowed}"
    if warned:
        return Verdict.WARNING if may_alarm else Verdict.FALSE_ALARM, repr(warned[0].message)
    if shadow.must_alarm and not (expected.abs() < LIMIT).all():
        return Verdict.WRONG, f"got {got.tolist()} with no warning, for {expected.tolist()}"
    return Verdict.RIGHT, ""


def shortened(lines, share, verdict):
    """The program without the lines that its verdict does not need."""
    for place in reversed(range(len(lines))):
        fewer = lines[:place] + lines[place + 1 :]
        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            lines = fewer if judge(fewer, share)[0] == verdict else lines
    return lines


def tightness(lines):
    """How many of its results' elements are pinned down to 0.1%, or to 0.001, and of how many."""
    variables, intervals = reference(lines)
    found = [(intervals.interval(x), x.detach().double().abs()) for x in variables.values()]
    tight = [(each.high - each.low <= 1e-3 * size.clamp(1, math.inf)) for each, size in found[3:]]
    return sum(int(each.sum()) for each in tight), sum(each.numel() for each in tight)
