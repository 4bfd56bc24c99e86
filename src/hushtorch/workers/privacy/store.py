"""Plain tensors under a policy: whatever is made from private data is private.

Note [Hidden faults]
Whether an op fails can depend on the values, as an index out of range does. So an op that fails on
private data gives zeros, as if it had worked, and only the owner hears why. From then on, each
release of private data that this worker grants is an error instead, until the session ends.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hushtorch.errors import WorkerError
from hushtorch.workers.aten import execution, forms
from hushtorch.workers.aten.allowed import is_view
from hushtorch.workers.aten.execution import Prepared
from hushtorch.workers.aten.forms import Scalar
from hushtorch.workers.aten.specs import Spec
from hushtorch.workers.messages import (
    COORDINATOR,
    Ask,
    Call,
    Entry,
    Frame,
    Label,
    Results,
    WorkerId,
)
from hushtorch.workers.privacy import marks
from hushtorch.workers.privacy.lineage import (
    Item,
    Lineage,
    Source,
    derive,
    digest,
    require_permits,
)
from hushtorch.workers.privacy.release import Wish
from hushtorch.workers.store import TensorStore

log = logging.getLogger("hushtorch")


class Hosted(Protocol):
    @property
    def source(self) -> Source: ...

    def may_match(self, tags: Sequence[str]) -> bool: ...

    def tensors(self) -> list[tuple[Tensor, Label]]:
        """Copies, which the session may write to."""


class GuardedStore(TensorStore):
    def __init__(self, name: str, hosted: Iterable[Hosted] = ()) -> None:
        super().__init__(name)
        self.fault: str | None = None
        """See Note [Hidden faults]."""
        self._unread = list(hosted)

    def search(self, tags: Sequence[str]) -> list[Entry]:
        for hosted in [each for each in self._unread if each.may_match(tags)]:
            for tensor, label in hosted.tensors():
                marks.set_mark(tensor, Lineage.of(hosted.source, label.tags))
                self._host_one(tensor, label)
            self._unread.remove(hosted)
        return super().search(tags)

    def items(self, wish: Wish) -> list[Item]:
        """The marked values among what would leave."""
        tensors = self.look_up(wish.tensors)
        found = [(each, mark) for each in tensors if (mark := marks.mark_of(each))]
        if wish.form is None:
            parts = [digest(Spec.of(tensor)) for tensor, _ in found]
            return [
                Item(mark, mark.lineage, tuple(tensor.shape), digest(wish.recipient, part), part)
                for (tensor, mark), part in zip(found, parts, strict=True)
                if mark.lineage
            ]
        if not found:
            return []
        tensor, first = found[0]
        lineage = _derive(execution.prepare(wish.form), wish.form, tensors, wish.numbers)
        permit = digest(wish.recipient, [*lineage.recipes.values()], [m.seal for _, m in found])
        return [Item(first, lineage, tuple(tensor.shape), permit, b"")]

    def export(self, step: int, ids: Sequence[int], recipient: WorkerId) -> Frame:
        require_permits(self.items(Wish(recipient, tensors=ids)), recipient)
        return super().export(step, ids, recipient)

    def ask(self, ask: Ask) -> Results:
        items = self.items(Wish(COORDINATOR, (), ask.inputs, ask.form, ask.numbers))
        require_permits(items, COORDINATOR)
        for item in items:
            item.mark.permits.remove(item.permit)  # With another seed, the answer could differ.
        return super().ask(ask)

    def require_runnable(self, wish: Wish) -> None:
        """Raises the error of an op that is wrong whatever the values, so nobody is asked."""
        assert wish.form is not None
        operands, errors = self.look_up(wish.tensors), []
        if any(each.is_sparse for each in operands):
            return
        for filling in (0, 1):
            stand_ins = [_stand_in(each, filling) for each in operands]
            try:
                with execution.seeded(0):
                    execution.prepare(wish.form).run(stand_ins, wish.numbers)
                return
            except Exception as error:
                errors.append(error)
        raise WorkerError(self.explain(execution.name_of(wish.form), errors[0]))

    def _run(self, call: Call, operands: list[Tensor], destination: dict[int, Tensor]) -> None:
        if not any(map(marks.mark_of, operands)):
            return super()._run(call, operands, destination)
        prepared = execution.prepare(call.form)
        expected = [spec for spec in prepared.form.results or () if spec]
        if len(expected) != len(call.outputs):
            raise ValueError("the results and their ids differ in number")
        lineage = _derive(prepared, call.form, operands, call.numbers)
        only_views = len(operands) == 1 and is_view(prepared.op) and not operands[0].is_sparse
        written = [] if only_views else _written(prepared, operands)
        try:
            with execution.seeded(_own_seed(prepared, call.seed)):
                prepared.run_into(destination, call.outputs, _aliases(operands), call.numbers)
        except Exception as error:
            if not lineage.is_private:
                raise
            self._note_fault(call.form, error)
            destination.update(zip(call.outputs, map(marks.zeros_like_spec, expected), strict=True))
        finally:
            _mark_all(written, lineage)
        results = [destination[each] for each in call.outputs]
        if only_views:
            for result in results:
                marks.tie(result, operands[0])
        else:
            _mark_all([*written, *results], lineage)
        return None

    def _run_asked(self, ask: Ask, operands: list[Tensor]) -> list[Any]:
        if not any(map(marks.mark_of, operands)):
            return super()._run_asked(ask, operands)
        prepared = execution.prepare(ask.form)
        lineage = _derive(prepared, ask.form, operands, ask.numbers)
        written, made = _written(prepared, operands), []
        try:
            with execution.seeded(_own_seed(prepared, ask.seed)):
                made = prepared.run(_aliases(operands), ask.numbers)
        except Exception as error:
            if not lineage.is_private:
                raise
            log.warning("%s failed on private data: %s", execution.name_of(ask.form), error)
            raise RuntimeError("it ran on private data, so the reason is in its log") from None
        finally:
            _mark_all([*written, *forms.tensors_in(made)], lineage)
        return made

    def _at_offset_zero(self, tensor: Tensor) -> Tensor:
        alias = super()._at_offset_zero(tensor)
        if alias is not tensor:
            marks.tie(alias, tensor)
        return alias

    def _note_fault(self, form: bytes, error: Exception) -> None:
        if self.fault is None:
            self.fault = f"{execution.name_of(form)} failed on private data: {error}"
            log.warning("%s", self.fault)


def _derive(
    prepared: Prepared, form: bytes, operands: Sequence[Tensor], numbers: Sequence[Scalar]
) -> Lineage:
    detail = digest(form, numbers, [*map(Spec.of, operands)])
    return derive(f"aten.{prepared.form.name}", detail, [*map(marks.lineage_of, operands)])


def _written(prepared: Prepared, operands: list[Tensor]) -> list[Tensor]:
    if is_view(prepared.op):  # Which of them it aliases could depend on the others' values.
        return operands
    return [operands[each] for each in marks.written_operands(prepared.op, prepared.form)]


def _aliases(operands: list[Tensor]) -> list[Tensor]:
    """With out=, an op could give a stored tensor a shape that depends on the values."""
    return [each if each.is_sparse else each.detach() for each in operands]


def _mark_all(tensors: Sequence[Tensor], lineage: Lineage) -> None:
    for place, tensor in enumerate(tensors):
        recipes = {owner: digest(recipe, place) for owner, recipe in lineage.recipes.items()}
        own = Lineage(lineage.sources, recipes, lineage.ops, lineage.op_names, lineage.depth)
        marks.set_mark(tensor, own)


def _own_seed(prepared: Prepared, seed: int | None) -> int | None:
    """How much of a generator an op uses up can depend on the values, and later ops would tell."""
    if seed is None and torch.Tag.nondeterministic_seeded in prepared.op.tags:
        return int(torch.randint(2**62, ()))
    return seed


def _stand_in(tensor: Tensor, filling: int) -> Tensor:
    if marks.mark_of(tensor) is None:
        return tensor.clone()
    return torch.full(tensor.shape, filling, dtype=tensor.dtype)
