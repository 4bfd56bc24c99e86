"""What marks a missing value, where no schema lists the marks."""

GAPS = frozenset(["", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null"])

NUMBER_GAPS = GAPS | {
    *("-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", "\\N", "None", "none", "na", "n.a.", "NAN"),
    *("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"),
}
"""Among numbers, booleans and dates. Elsewhere "None" or "-" may well be a category."""
