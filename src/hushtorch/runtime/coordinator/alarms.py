"""What the script is told of an alarm that is set. See Note [Alarms]."""

from typing import NamedTuple, TypeAlias

from hushtorch.errors import RangeError, warn_of_range

_MOST_NAMED = 12


class Cause(NamedTuple):
    """A check that a value depends on. It follows from the program alone, and is saved with it."""

    op_name: str
    problem: str = ""
    """Empty for an overflow."""
    is_error: bool = True


Causes: TypeAlias = frozenset[Cause]
NO_CAUSES: Causes = frozenset()


def report(causes: Causes, is_error: bool, is_warning: bool) -> None:
    """The alarm does not tell which check failed, so this names all that could have."""
    if is_error:
        errors = [each for each in causes if each.is_error]
        overflowing = sorted({each.op_name for each in errors if not each.problem})
        listed = [f"{_some(overflowing, ', ')}: a result was too large"] if overflowing else []
        raise RangeError(
            "overflow: this value came of a result that fixed point could not hold, so it is "
            f"wrong. {_suspects(listed + _problems(errors))}\n"
            "At 20 bits, a dot product or a convolution must stay below 4e6, and any other result "
            "below 4e12. Standardise the data, lower the learning rate, or pass fewer "
            "precision_bits. To find the op, call sy.check on earlier values."
        )
    if is_warning:
        problems = _problems([each for each in causes if not each.is_error])
        warn_of_range(
            "this value came of an argument that was out of bounds. It is wrong wherever that was "
            f"used, and not masked out by torch.where. {_suspects(problems)}"
        )


def _problems(causes: list[Cause]) -> list[str]:
    return sorted(f"{each.op_name}: {each.problem}" for each in causes if each.problem)


def _suspects(lines: list[str]) -> str:
    start = "The cause is" if len(lines) == 1 else "The cause is one of these"
    return f"{start}:\n  " + _some(lines, "\n  ")


def _some(names: list[str], separator: str) -> str:
    more = [f"and {len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return separator.join(names[:_MOST_NAMED] + more)
