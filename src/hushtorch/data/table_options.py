"""The options that every reader of tables takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hushtorch.data.encoding import Encoding
from hushtorch.data.schema import Schema, SchemaLike
from hushtorch.errors import UsageError

Dropped = str | int | Sequence[str | int] | None


@dataclass(frozen=True)
class TableOptions:
    """The options of `load` that concern a table."""

    label: str | int | None = None
    labelled: bool = True
    decimal: str | None = None
    columns: Sequence[str] | None = None
    classes: tuple[str, ...] | None = None
    drop: tuple[str | int, ...] = ()
    schema: Schema | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    task: str = "classification"
    encoded_as: Encoding | None = None
    trusted: bool = False
    """Whether the labels will be checked against known classes."""

    @staticmethod
    def of(
        *,
        drop: Dropped = None,
        schema: "SchemaLike | None" = None,
        task: str | None = None,
        **others: Any,
    ) -> "TableOptions":
        """Checks them as a user gave them."""
        options = TableOptions(
            drop=(drop,) if isinstance(drop, str | int) else () if drop is None else tuple(drop),
            schema=None if schema is None else Schema.of(schema),
            task=task or "classification",
            trusted=others.get("classes") is not None,
            **others,
        )
        if options.decimal not in (None, ".", ","):
            raise UsageError(f'decimal must be "." or ",", not {options.decimal!r}')
        if options.task not in ("classification", "regression"):
            raise UsageError(f'task must be "classification" or "regression", not {task!r}')
        if options.task == "regression" and options.classes is not None:
            raise UsageError('task="regression" has no classes. Leave out one of the two options.')
        if isinstance(options.encoding, Encoding):
            raise UsageError('encoding= is for text, such as "cp1252". Pass this as encoded_as=.')
        if not isinstance(options.encoded_as, Encoding | None):
            raise UsageError(
                "encoded_as must be the .encoding of the examples that were trained on"
            )
        return options

    @property
    def known_names(self) -> tuple[str, ...]:
        """The columns that the schema has, and the table must have."""
        names = self.schema.names if self.schema else ()
        return tuple(name for name in names if name not in self.drop)
