"""Ctrl-C is lost if it lands in a finalizer, so freeing a tensor must run no Python code."""

import gc
import sys

import pytest
import torch

import hushtorch as sy
from hushtorch.workers.weak import WeakSet, WeakValues


def functions_run_by(action):
    called = []
    sys.setprofile(
        lambda frame, event, _: called.append(frame.f_code.co_qualname) if event == "call" else None
    )
    try:
        action()
    finally:
        sys.setprofile(None)
    return called


@pytest.mark.parametrize("kind", ["pointer", "tagged", "share", "unrounded product"])
def test_dropping_a_tensor_runs_no_python_and_frees_it(ann, ben, dee, kind, no_collector):
    def shared():
        return sy.share(torch.ones(3), ann, ben, crypto_provider=dee)

    make = {
        "pointer": lambda: torch.ones(3).send(ann) + 1,
        "tagged": lambda: torch.ones(3).tag("#x").send(ann),
        "share": shared,
        "unrounded product": lambda: shared() * shared(),
    }[kind]
    make()
    gc.collect()
    before = ann.object_count()
    held = [make()]
    assert functions_run_by(held.clear) == []
    assert ann.object_count() == before


class Thing:
    pass


def test_weak_containers_forget_what_dies_and_run_no_python():
    things, members, by_key = [Thing() for _ in range(3)], WeakSet(), WeakValues()
    for key in range(3):
        members.add(things[key])
        by_key[key] = things[key]
    by_key[2] = things[0]  # The death of its former value must not remove this entry.
    assert functions_run_by(things.pop) == functions_run_by(things.pop) == []
    assert [*members] == things and by_key.values() == things * 2 and by_key.get(1) is None
    assert (members.pop(), members.pop()) == (things[0], None)
