"""What an owner is shown of a release. `approve` reads it, so this imports no torch."""

from collections.abc import Sequence

import msgspec


class DataIssue(msgspec.Struct, frozen=True):
    """A problem with a value. It depends on the data, so only the owner may know of it."""

    text: str
    is_fault: bool = False
    """Whether the value is certainly wrong. See Note [Hidden faults] in store.py."""


class Release(msgspec.Struct, frozen=True, omit_defaults=True):
    """It is stored in the log and in approved plans, so its fields keep their names on disk."""

    what: str
    recipient: str
    data: Sequence[str]
    """The names of this owner's data sets that are in it."""
    shapes: Sequence[tuple[int, ...]]
    ops: Sequence[str]
    """Each op once, in the order in which the workers first ran them."""
    depth: int = 0
    """The longest chain of ops from the data to the result."""
    op_names: Sequence[str] = ()
    """What the coordinator called the ops on shares. Nothing checks these."""
    other_owners: Sequence[str] = ()
    plan_digest: str | None = msgspec.field(default=None, name="recipe")
    """Equal for the same ops on this owner's same data, whatever the other inputs are."""
    warnings: Sequence[str] = ()
    rows: dict[str, tuple[int, int]] = {}
    """For each of this owner's data sets: how many of its rows it rests on, and of how many."""
    rows_are_a_bound: bool = False
    """Whether it may rest on fewer rows than `rows` says. It never rests on more."""
    columns: Sequence[str] = ()
    """Those of this owner that it rests on."""
    numbers_in: int | None = None
    """How many of this owner's numbers it rests on."""
    listing: Sequence[str] = ()
    """The ops that the workers ran, as short lines for a person."""
    purpose: str | None = None
    """What the coordinator says that it is for."""
    analysis: str | None = None
    """The built-in analysis that this owner's worker has verified it to be."""
    epsilon_spent: float | None = None
    """Of the data's privacy budget, with this release."""
    pinned_plan: str | None = None
    """Equal for the same ops, public operands and data of all owners, with no secret input free.

    This owner's samples must be unchanged too. Both this and `open_plan` are None for what comes
    from an older save.
    """
    open_plan: str | None = None
    """The same, but whatever the coordinator's secret inputs are."""
    has_secret_inputs: bool = False
    """Whether it depends on values that the coordinator shared, which no worker can see."""
    is_of_samples: bool = True
    """False if all of this owner's data in it is weights."""
