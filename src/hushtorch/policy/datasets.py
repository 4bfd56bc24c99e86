"""A hosted data set's policy, and what a coordinator may know of the data set without asking."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, TypeAlias

import msgspec

from hushtorch.accounting import LEAST_DELTA, MOST_EPSILON
from hushtorch.data.schema import Schema
from hushtorch.data.table import Table
from hushtorch.errors import WorkerError
from hushtorch.federated.remote.wire import Names
from hushtorch.policy.item_sets import ItemSet
from hushtorch.policy.lazy_rows import HostedPair
from hushtorch.policy.lineage import DataSource
from hushtorch.ring.words import Shape
from hushtorch.tables.forms import DEFAULT_MIN_ROWS as DEFAULT_MIN_ROWS

log = logging.getLogger("hushtorch")
SplitName: TypeAlias = Literal["train", "test"]
AnalysisName: TypeAlias = Literal[
    "describe", "crosstab", "histogram", "groupby", "corr", "glm", "fit"
]


class PrivacyBudget(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How much all the noisy releases of a data set together may tell about one row."""

    epsilon: Annotated[float, msgspec.Meta(ge=0.001, le=MOST_EPSILON)]
    delta: Annotated[float, msgspec.Meta(ge=LEAST_DELTA, le=0.1)] = 1e-5


class DataPolicy(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The keys of a config's `[data.NAME]` table that limit what may leave."""

    policy: Literal["ask", "aggregate", "open"] = "ask"
    holders: list[str] = []
    """The only workers that may hold its shares, or aggregate its reports."""
    dealer: str | None = None
    owners: list[str] = []
    at_least: Annotated[int, msgspec.Meta(ge=2)] | None = None
    """Under `aggregate`, a sum must be over at least this many of the `owners`."""
    columns: list[str] | None = None
    """If they are listed, a plan runs only on this order of the columns."""
    models: dict[str, str] = {}
    """With `algorithms` and `plans`, the code that a coordinator may have run, by name."""
    algorithms: dict[str, str] = {}
    plans: dict[str, str] = {}
    key: str | list[str] | None = None
    """The columns on which a table may be joined. They are in no tensor."""
    join_with: list[str] | None = None
    """The only owners whose tables it may be joined with."""
    coordinators: list[str] | None = None
    """The only ones who may use it. By default all in the config."""
    min_rows: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """The fewest rows that anything may rest on. It is None only in a config of version 1."""
    allow: list[AnalysisName] = []
    """The built-in analyses that leave unasked."""
    privacy: PrivacyBudget | None = None
    pointers: bool = True
    """False refuses every op on its plain values, as an op's time can tell them."""

    @property
    def is_strict(self) -> bool:
        """Whether the limits hold that would change the meaning of a config of version 1."""
        return self.min_rows is not None

    @property
    def limits_rows(self) -> bool:
        """Whether `min_rows` holds for federated reports."""
        return self.is_strict and self.policy != "open"

    @property
    def least_rows(self) -> int:
        """What analyses and warnings go by, also where `min_rows` is not set."""
        return self.min_rows or DEFAULT_MIN_ROWS

    @property
    def key_names(self) -> tuple[str, ...]:
        return (self.key,) if isinstance(self.key, str) else tuple(self.key or ())


class Listing(msgspec.Struct, frozen=True):
    """What a coordinator may know of a data set without asking, beside its tensors' shapes."""

    name: str
    policy: str
    description: str | None
    classes: tuple[str, ...] | None
    columns: tuple[str, ...] | None
    shape: Shape | None
    """The shape of one input. It is () for tokens and an owner's items, and None for weights."""
    holders: tuple[str, ...]
    dealer: str | None
    schema: Schema | None = None
    """For a table with a header, every column that is hosted, with its label and its key."""
    label: str | None = None
    key: tuple[str, ...] = ()
    has_test: bool = False
    has_own_schema: bool = False
    """False if the owner wrote none. The table then has only numbers, its label and its key."""
    allow: tuple[str, ...] = ()
    min_rows: int | None = None
    privacy: PrivacyBudget | None = None
    pointers: bool = True

    @property
    def names(self) -> Names:
        return Names(tuple(self.columns or ()), tuple(self.classes or ()))


class GuardedDataset(ABC):
    """A data set under a policy. `deployment/hosting.py` reads one from the owner's files."""

    def __init__(self, owner: str, name: str, tags: Iterable[str], rules: DataPolicy) -> None:
        self.owner, self.name, self.tags, self.rules = owner, name, {name, *tags}, rules
        is_open = rules.policy == "open"
        holders = None if is_open and not rules.holders else tuple(sorted(rules.holders))
        self.source = DataSource(owner, name, is_open, holders, rules.dealer)

    @abstractmethod
    def listing(self) -> Listing: ...

    @abstractmethod
    def samples(self, split: SplitName) -> HostedPair | None:
        """The inputs and labels for federated jobs. No pointer reaches them. Do not change them."""

    def items(self, split: SplitName) -> ItemSet | None:
        """What federated jobs get in place of `samples`, for tokens or an owner's own data set."""
        return None

    @abstractmethod
    def table(self, split: SplitName = "train") -> Table:
        """The rows, with every column of the listing's schema. Do not change them."""

    @contextlib.contextmanager
    def hiding_read_errors(self) -> Iterator[None]:
        """An error from reading a file may quote a cell, so only the owner's log gets its text."""
        try:
            yield
        except Exception as error:
            log.error("cannot read the data %r: %s", self.name, str(error) or repr(error))
            raise WorkerError(
                f"worker {self.owner!r} cannot read its data {self.name!r}. Its log says why."
            ) from None
