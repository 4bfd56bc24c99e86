"""A table's columns as a model's inputs, in the order of their `Encoding`."""

from hushtorch.data.encoding import Encoding, Feature
from hushtorch.tables import scores
from hushtorch.tables.cells import Cells
from hushtorch.tables.rows import REAL, Rows, side_by_side
from hushtorch.tensors.functions.elementary import product_in
from hushtorch.tensors.functions.reduction import Normalised
from hushtorch.tensors.values import logic
from hushtorch.tensors.values.arithmetic import add
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Value


def inputs(rows: Rows, encoding: Encoding, standardise: bool) -> Value:
    """[rows, features]. A gap, and a row that is not kept, has the mean of the other rows."""
    features = _as_rows(rows, encoding)
    names = [*features.columns]
    if standardise:
        x, is_present = features.numbers(names)
        z = scores.scores(x, is_present, scores.mean(x, is_present)).values
        root = Normalised(scores.count(rows.bits(rows.kept))).power(0.5, scores.SCORE)
        return product_in(REAL, z, root)
    columns = {name: features.cells(name).fixed(REAL) for name in names}
    if gapped := [name for name in names if rows.kept or features.columns[name].is_present]:
        x, is_present = features.numbers(gapped)
        fills = multiply(logic.invert(is_present), scores.mean(x, is_present).fixed(REAL))
        columns |= {name: add(columns[name], fills[:, at]) for at, name in enumerate(gapped)}
    return side_by_side([*columns.values()])


def _as_rows(rows: Rows, encoding: Encoding) -> Rows:
    """A column for each feature."""
    columns = [rows.columns[name] for name in encoding.columns]
    hits = [each.one_hot(each.field.levels) if each.field.levels else None for each in columns]

    def cells(feature: Feature) -> Cells:
        own, one_hot = columns[feature.column], hits[feature.column]
        if feature.is_flag:
            return Cells(own.field, logic.invert(rows.bits(own.is_present)), None, None)
        return Cells(own.field, one_hot[:, feature.level], None, None) if one_hot else own

    return Rows(
        {str(at): cells(each) for at, each in enumerate(encoding.features)},
        rows.count,
        rows.backend,
        rows.kept,
    )
