"""Numbers as people write them: 1234.5, 1234,5, 1,234.5, 1.234,5 or 1 234,5."""

import re

_BOOLEANS = {"true": "1", "false": "0"}
_TO_ASCII = str.maketrans(
    "\N{MINUS SIGN}\N{RIGHT SINGLE QUOTATION MARK}\N{FULLWIDTH FULL STOP}"
    "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}",
    "-'.   ",
)
_OTHER = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} '])(\d{{2,3}}\2)*\d{{3}})"
        rf"([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in _OTHER.items()
}


def plainly(cell: str, mark: str) -> str | None:
    """The number as Python writes it, given the decimal mark. None if it is not a number."""
    text = cell.translate(_TO_ASCII).strip()
    if not _NUMBER[mark].fullmatch(text):
        return _BOOLEANS.get(text.lower())
    return re.sub(f"[{_OTHER[mark]} ']", "", text).replace(",", ".")


def parse(cell: str, mark: str) -> float | None:
    text = plainly(cell, mark)
    return None if text is None else float(text)


def is_number(cell: str) -> bool:
    return any(plainly(cell, mark) is not None for mark in _OTHER)
