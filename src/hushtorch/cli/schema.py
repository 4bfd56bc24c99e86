"""`hushtorch schema`: a draft of a table's schema on standard output, and what to check in it."""

import argparse
import json
import warnings

from hushtorch.cli.printing import note
from hushtorch.data.table import require_pandas
from hushtorch.data.table_options import TableOptions

_ADVICE = (
    "This is a draft, and other parties will see it. Ranges are rounded outwards from your values, "
    'and categories and "required" are as found in them. Replace these with what is possible, '
    "and use one schema at all the owners of this table."
)


def run(options: argparse.Namespace) -> None:
    require_pandas()
    from hushtorch.data.drafting import draft_schema

    names = ("label", "decimal", "drop", "encoding", "sheet")
    reading = TableOptions.of(**{name: getattr(options, name) for name in names})
    with warnings.catch_warnings(record=True) as caught:
        draft = draft_schema(options.file, reading)
    # One field to a line is easy to edit.
    lines = ",\n".join(f"    {json.dumps(field, ensure_ascii=False)}" for field in draft.fields)
    print(f'{{\n  "fields": [\n{lines}\n  ]\n}}')
    for text in [*(str(each.message) for each in caught), *draft.notes, _ADVICE]:
        note(text)
