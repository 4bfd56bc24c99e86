"""Parties that are killed, frozen or cut off. `make faults` runs a hundred trials."""

import collections
import os
import signal
import statistics
import time

import pytest
import torch
from trials import OWNERS, TIMEOUT, Stage, faults, trial

import hushtorch as sy


def pytest_generate_tests(metafunc):
    if "fault" in metafunc.fixturenames:
        chosen = faults(metafunc.config.getoption("--trials"))
        metafunc.parametrize("fault", chosen, ids=["-".join(each[:3]) for each in chosen])


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Stage(tmp_path_factory.mktemp("faults")) as stage:
        yield stage


@pytest.fixture(scope="module")
def reference(stage):
    return stage.finish("undisturbed")


@pytest.fixture(scope="module")
def timings(stage):
    by_blow = collections.defaultdict(list)
    yield by_blow
    print(f"\nSeconds until all the others had named the party, with a timeout of {TIMEOUT}:")
    for blow, seconds in by_blow.items():
        median = statistics.median(seconds)
        print(f"  {blow}: {len(seconds)} trials, median {median:.2f}, worst {max(seconds):.2f}")
    print(f"Masks compared: {sum(stage.masks(name)[0] for name in stage.names):,}")


def test_the_undisturbed_run_learns(stage, reference):
    assert reference["right"] == 20  # All but the four wrong labels.
    assert min(map(abs, reference["scores"])) > 0.01  # So rounding cannot change that.
    assert not any("WARNING worker" in stage.log(name) for name in stage.names)


def test_the_others_name_who_failed_and_the_run_resumes(stage, reference, timings, fault):
    timings[fault.blow].append(trial(stage, fault, reference))


def test_the_check_on_masks_catches_keys_that_repeat(tmp_path):
    stage = Stage(tmp_path)
    (tmp_path / "dealer" / "repeat-keys").touch()
    with stage:
        stage.finish("run")
        assert not any(stage.masks(name)[1] for name in stage.names)
        stage.finish("another")
        assert all(stage.masks(name)[1] for name in OWNERS)


def test_a_local_worker_may_be_busy_past_the_timeout_but_not_frozen():
    with sy.local_cluster("slow", timeout=1) as (worker,):
        size = 1000
        while True:  # Until one op has taken well over the timeout, on any machine.
            ones = torch.ones(1, dtype=torch.int64).send(worker).expand(size, size)
            start = time.monotonic()
            assert (ones @ ones)[0, 0].get() == size
            if time.monotonic() - start > 1.6:
                break
            size = size * 4 // 3
        os.kill(worker.pid, signal.SIGSTOP)
        with pytest.raises(sy.WorkerError, match=r"'slow' is gone: .*no sign of life for 1 s"):
            ones.sum().get()
