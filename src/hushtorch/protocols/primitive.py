"""What a primitive declares: its preprocessing, its online phase, its meaning and its cost."""

import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec
from torch import Tensor

from hushtorch.protocols.dealing import Correlation
from hushtorch.protocols.holder import Holder, Rounds
from hushtorch.protocols.openings import OpenedOperand, unopened
from hushtorch.ring.words import Shape


class Cost(NamedTuple):
    """The communication of a run, without the frames' headers."""

    rounds: int = 0
    opened_bytes: float = 0
    """From each holder to each other one."""
    dealer_bytes: float = 0

    def then(self, later: "Cost") -> "Cost":
        return Cost(*map(operator.add, self, later))


class Planned(NamedTuple):
    """One op as an approved plan records it."""

    primitive: "Primitive"
    operand: Shape | None = None
    """Set if its operand is the result of the one before, which has this shape."""


class Primitive(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """One protocol on shares. Its fields are public, and cross the wire.

    Its inputs are shares, then public tensors. It leaves them as they are, and its results are
    contiguous. Its tag, its fields and their order are in the digests of approved plans.
    """

    citation: ClassVar[str]
    """The work that it follows. Its file's docstring says where it departs from that."""
    needs_dealer: ClassVar[bool] = True
    """Whether it uses correlated randomness."""
    caches_openings: ClassVar[bool] = False
    """Whether it keeps and reuses its operands' openings. See Note [Cached openings]."""
    opens_outcomes: ClassVar[bool] = False
    """Whether it opens values with no mask. See Note [Opened comparisons]."""
    reads_operands: ClassVar[bool] = True
    """False for a random draw, whose result therefore does not get their alarms."""
    runs_on_cpu: ClassVar[bool] = False
    """Set where the work is mostly AES, so that moving it to a GPU would gain nothing."""

    @classmethod
    def tag(cls) -> str:
        """Its name on the wire and in approved plans, which stays if the class is renamed."""
        return str(cls.__struct_config__.tag)

    @property
    def results(self) -> int:
        """How many tensors it gives."""
        return 1

    @property
    def public_operands(self) -> int:
        """How many public tensors follow its shares. One with a dealer must check their shapes."""
        return 0

    @property
    def is_checked(self) -> bool:
        """Whether it sets the alarm on an overflow. See Note [Alarms]."""
        return False

    def planned(self, shapes: Sequence[Shape]) -> Sequence[Planned]:
        """The ops that it stands for in an approved plan: those that give the same value in range.

        With none, it must give a whole share back as it is.
        """
        return [Planned(self)]

    def dealt_for(self, shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        """The shapes on which its correlations depend."""
        return tuple(shapes)

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        """The correlated randomness that it consumes, in order, for shares of these shapes."""
        return []

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        """What each holder does with its shares."""
        raise NotImplementedError

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The same results, computed in the clear from whole ring values."""
        raise NotImplementedError

    def unwrapped(self, inputs: Sequence[Tensor]) -> Tensor | None:
        """The result with no wraparound, to detect overflow. None if it cannot overflow."""
        return None

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        """A public bound on the magnitude of its results' ring values, up to float64 rounding.

        `bounds` and `shapes` are those of the shared inputs, then of the public ones.
        """
        return math.inf

    def words_opened(self, shapes: Sequence[Shape]) -> Sequence[float]:
        """The ring elements that it opens in each round, for shares of these shapes.

        Where only some holders send, it is the mean over all pairs of sender and recipient.
        """
        return []

    def cost(self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()) -> Cost:
        """Those of the `operands` whose openings have values cost nothing to open."""
        rounds = [*self.words_opened(shapes)]
        if self.caches_openings:
            saved = sum(math.prod(each.shape) for each in operands)
            first = rounds[0] - saved + sum(opening.length for opening in unopened(operands))
            rounds[:1] = [first] if first else []
        sent = sum(each.words_sent() for each in self.correlations(shapes, operands))
        return Cost(len(rounds), 8 * sum(rounds), 8 * sent)


def product_bound(*factors: float) -> float:
    """The product of bounds, in which 0 times infinity is 0."""
    return math.prod(map(float, factors)) if all(factors) else 0.0
