"""The steps behind a value, of which only up to 80 are kept, and their listing for a person."""

import itertools
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from hushtorch.policy.provenance import step_text
from hushtorch.policy.provenance.id_maps import StridedView

StepKind: TypeAlias = Literal["data", "leaf", "choice", "op"]
"""A data set, another input, an op that chooses or weights rows, and any other op."""
_MOST_KEPT, _MOST_LINES, _LAST_KEPT, _LAST_LINES = 80, 14, 16, 4
_FIRST_KEPT, _LONGEST_LINE = 6, 160
_MOST_SHIFT = 1 << 20
_OMITTED = "_"
"""The name of a step that is not shown."""
_READS_OMITTED = re.compile(r"(?<![\w.])_(?!\w)")


class StepOperand(NamedTuple):
    step: bytes
    stored: StridedView
    view: StridedView


class ListedStep(NamedTuple):
    text: str
    """With $0 for an operand, and #0 for a constant. That of a data set is owner:name."""
    operands: tuple[StepOperand, ...] = ()
    kind: StepKind = "op"
    constants: tuple[str, ...] = ()
    """Those of an op on a pointer. They stay with its worker, as no other has seen them."""


class StepHistory(NamedTuple):
    last: bytes
    steps: dict[bytes, ListedStep]
    """By id, each after its operands. It is never changed in place."""
    omitted: int = 0
    """At least so many were dropped."""
    shift: int = 0
    """The power of two that the unlisted rescaling behind it comes to."""

    def shifted(self, bits: int) -> "StepHistory":
        return self._replace(shift=max(-_MOST_SHIFT, min(self.shift + bits, _MOST_SHIFT)))


def first_step(step_id: bytes, text: str, kind: StepKind = "leaf") -> StepHistory:
    return StepHistory(step_id, {step_id: ListedStep(text, kind=kind)})


def extended(histories: Sequence[StepHistory], step_id: bytes, step: ListedStep) -> StepHistory:
    steps: dict[bytes, ListedStep] = {}
    at_least = 0
    for each in histories:
        steps |= each.steps
        at_least = max(at_least, each.omitted and each.omitted + len(each.steps))
    steps[step_id] = step
    at_least = max(at_least + 1, len(steps))
    if len(steps) > _MOST_KEPT:
        steps = _shortened(steps, step_id)
    shift = max((each.shift for each in histories), key=abs, default=0)
    return StepHistory(step_id, steps, at_least - len(steps), shift)


def _shortened(steps: dict[bytes, ListedStep], last: bytes) -> dict[bytes, ListedStep]:
    """Keeps the data, its first uses, the first and last choices of rows, and the end."""
    data = [each for each, step in steps.items() if step.kind == "data"]
    choices = [each for each, step in steps.items() if step.kind == "choice"]
    early = choices[:4]
    for each in early:
        if len(early) < 12:
            early += [operand.step for operand in steps[each].operands[:4] if operand.step in steps]
    kept = {
        *data[:6],
        *_first_uses(steps, data[:6]),
        *early,
        *choices[-2:],
        *[*steps][-_LAST_KEPT:],
        last,
    }
    return {each: step for each, step in steps.items() if each in kept}


def _first_uses(steps: dict[bytes, ListedStep], data: Sequence[bytes]) -> set[bytes]:
    """With their other inputs. They show which data a long program starts from."""
    reached, inputs = {*data}, set[bytes]()
    for each, step in steps.items():
        if len(reached) == len(data) + _FIRST_KEPT:
            break
        operands = {operand.step for operand in step.operands}
        others = operands - reached
        if others != operands and all(x in steps and steps[x].kind == "leaf" for x in others):
            reached.add(each)
            inputs |= others
    return reached | {*sorted(inputs)[:_FIRST_KEPT]}


def listing(
    history: StepHistory, owner: str, constants: Mapping[bytes, tuple[str, ...]]
) -> list[str]:
    """A dozen lines or so. Of a longer program, the first, those that choose rows and the last."""
    lines = [*_lines(history, owner, constants)]
    shown = range(len(lines))
    if len(lines) > _MOST_LINES or history.omitted:
        choices = [place for place in shown[:-_LAST_LINES] if lines[place].is_choice]
        early = [*choices[:3], *choices[-2:]]
        for place in early:  # A line's name is its place.
            early += lines[place].reads - {*early} - {*shown[-_LAST_LINES:]}
        opening: list[int] = []
        for place in shown[:-_LAST_LINES]:  # A line that reads an omitted step would say nothing.
            if not _READS_OMITTED.search(lines[place].text) and lines[place].reads <= {*opening}:
                opening.append(place)
        early = [*dict.fromkeys([*early, *choices, *opening])]
        early = early[: _MOST_LINES - _LAST_LINES - 1]
        lines = [lines[place] for place in [*sorted(early), *shown[-_LAST_LINES:]]]
    names = dict(zip((line.name for line in lines), string.ascii_lowercase, strict=False))
    texts = [
        f"{names[line.name]} = " * (line is not lines[-1])
        + re.sub(r"\0(\d+)\0", lambda found: names.get(int(found[1]), _OMITTED), line.text)
        for line in lines
    ]
    if omitted := len(shown) - len(lines) + history.omitted:
        note = f"({'at least ' * bool(history.omitted)}{omitted:,} more steps, each named _)"
        texts.insert(max(0, len(texts) - _LAST_LINES), note)
    return [each if len(each) <= _LONGEST_LINE else f"{each[:_LONGEST_LINE]} ..." for each in texts]


class _Line(NamedTuple):
    name: int
    text: str
    """With each earlier line's name between NULs."""
    is_choice: bool

    @property
    def reads(self) -> set[int]:
        return {*map(int, re.findall(r"\0(\d+)\0", self.text))}


def _lines(
    history: StepHistory, owner: str, constants: Mapping[bytes, tuple[str, ...]]
) -> Iterator[_Line]:
    terms: dict[bytes, str] = {}
    slices: dict[str, str] = {}
    numbers = itertools.count()
    for step_id, step in history.steps.items():
        operands = []
        for operand in step.operands:
            term = terms.get(operand.step, _OMITTED)
            is_leaf = operand.step in terms and history.steps[operand.step].kind == "leaf"
            suffix = step_text.of_view(operand.stored, operand.view)
            is_slice = suffix.startswith("[") and suffix != "[:0]"
            is_slice &= step.kind == "choice" or "\0" not in term
            if is_slice and term != _OMITTED and not is_leaf and step.text != "$0":
                if term + suffix not in slices:
                    yield _Line(name := next(numbers), term + suffix, step.kind == "choice")
                    slices[term + suffix] = f"\0{name}\0"
                operands.append(slices[term + suffix])
            else:
                operands.append(term + suffix)
        if step.kind == "data":
            text = step.text.replace("\0", "").removeprefix(f"{owner}:")
        else:
            text = _filled(step.text, operands, step.constants or constants.get(step_id, ()))
        is_slice = step.text == "$0" and "[" in text
        has_line = step.kind in ("choice", "op") and step.text != "$0"
        is_result = step_id == history.last and not re.fullmatch(r"\0\d+\0", text)
        if has_line or is_slice or is_result:
            yield _Line(name := next(numbers), text, step.kind == "choice")
            text = f"\0{name}\0"
        terms[step_id] = text


def _filled(text: str, operands: Sequence[str], constants: Sequence[str]) -> str:
    def fill(found: re.Match[str]) -> str:
        known, place = operands if found[1] == "$" else constants, int(found[2])
        return known[place] if place < len(known) else "?"

    return re.sub(r"([$#])(\d+)", fill, text)
