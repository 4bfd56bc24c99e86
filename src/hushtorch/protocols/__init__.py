"""The protocols on shares, one to a file: what holders and the dealer do. There is no I/O here.

To add one, write a `Primitive` with `@register` in a new file, and import that file below.
"""

import functools
import operator
from typing import TYPE_CHECKING, TypeAlias

from hushtorch.protocols.alarm_checks import Blind, Flag, InRange
from hushtorch.protocols.b2a import B2A
from hushtorch.protocols.bitwise import Bitwise
from hushtorch.protocols.checked import CheckedMap, CheckedMultiply
from hushtorch.protocols.compare import Compare, comparison, comparisons
from hushtorch.protocols.draws import Bernoulli, Uniform
from hushtorch.protocols.fss import FssCompare
from hushtorch.protocols.gaussian import DiscreteGaussian
from hushtorch.protocols.leading_digit import LeadingDigit
from hushtorch.protocols.linear import (
    Combine,
    Concatenate,
    Place,
    PublicProduct,
    PublicValues,
    Put,
    Sum,
    Take,
)
from hushtorch.protocols.lookup import Lookup
from hushtorch.protocols.maximum import Maximum, MaximumAndWinner
from hushtorch.protocols.multiply import Multiply
from hushtorch.protocols.primitive import Cost, Primitive
from hushtorch.protocols.ranks import Ranks
from hushtorch.protocols.registry import PRIMITIVES, register
from hushtorch.protocols.select import Select
from hushtorch.protocols.sharing import Refresh, Reveal, Share
from hushtorch.protocols.shuffle import Shuffle
from hushtorch.protocols.sort import FindRows, PrefixSum, Sort
from hushtorch.protocols.tree import NarrowCompare, TreeCompare
from hushtorch.protocols.truncate import Truncate
from hushtorch.protocols.wide_multiply import WideMultiply

# The type of a message's field that holds a primitive. It is the union of the classes that the
# imports above registered, so a worker decodes those and no others.
if TYPE_CHECKING:
    Operation: TypeAlias = Primitive
else:
    Operation = functools.reduce(operator.or_, PRIMITIVES.values())

__all__ = [
    "B2A",
    "PRIMITIVES",
    "Bernoulli",
    "Bitwise",
    "Blind",
    "CheckedMap",
    "CheckedMultiply",
    "Combine",
    "Compare",
    "Concatenate",
    "Cost",
    "DiscreteGaussian",
    "FindRows",
    "Flag",
    "FssCompare",
    "InRange",
    "LeadingDigit",
    "Lookup",
    "Maximum",
    "MaximumAndWinner",
    "Multiply",
    "NarrowCompare",
    "Operation",
    "Place",
    "PrefixSum",
    "Primitive",
    "PublicProduct",
    "PublicValues",
    "Put",
    "Ranks",
    "Refresh",
    "Reveal",
    "Select",
    "Share",
    "Shuffle",
    "Sort",
    "Sum",
    "Take",
    "TreeCompare",
    "Truncate",
    "Uniform",
    "WideMultiply",
    "comparison",
    "comparisons",
    "register",
]
