import gc
import os

import pytest
import torch
from hypothesis import settings
from support import sharer

import hushtorch as sy
from hushtorch.runtime.coordinator.directory import known_workers
from hushtorch.runtime.coordinator.network import open_networks

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
sy.TorchHook(torch)

FIRST_HALF = {"devices", "encrypted", "remote", "ring", "runtime", "tables", "tensors", "training"}


def pytest_addoption(parser):
    parser.addoption("--everything", action="store_true", help="all of op_db and module_db")
    parser.addoption("--trials", type=int, default=4, help="how many faults to strike a run with")
    parser.addoption("--programs", type=int, default=80, help="how many random programs to run")
    parser.addoption("--table", help="write the table of supported modules to this file")
    parser.addoption("--namespaces", action="store_true", help="a network for each party; as root")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # Two runners, and all that they start, share the cores.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two fixed halves, so that each test follows the same others in every run."""
    for item in items:
        is_first = item.path.parent.name in FIRST_HALF
        item.add_marker(pytest.mark.xdist_group("first" if is_first else "second"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_left_dealt_ahead():
    """Workers outlive a test, and would use what it had dealt ahead in the next."""
    yield
    for network in open_networks:
        network.drop_preprocessed(lambda roles: True)


@pytest.fixture(params=[(), (2,), (3,), (2, "fss")], ids=["fixed", "2-holders", "3-holders", "fss"])
def hide(request):
    """Takes a tensor or a module to each back end in turn."""
    return sharer(*request.param) if request.param else sy.fix_precision


@pytest.fixture
def share():
    return sharer(2)


@pytest.fixture
def trio():
    """Two holders and a dealer, holding nothing."""
    return [sy.VirtualWorker(id=name).clear_objects() for name in ("alice", "bob", "carol")]


@pytest.fixture(scope="session")
def cluster():
    with sy.local_cluster("ann", "ben", 3, "dee") as workers:
        yield workers


@pytest.fixture(params=["virtual", "processes"])
def workers(request):
    """Three workers of each kind in turn, holding nothing."""
    if request.param == "virtual":
        three = [sy.VirtualWorker(id=name) for name in ("ann", "ben", "dee")]
    else:
        three = [each for each in request.getfixturevalue("cluster") if each.id != 3]
    yield [worker.clear_objects() for worker in three]
    if request.param == "virtual":  # Or their ids would hide the cluster's.
        known_workers[:] = [worker for worker in known_workers if worker not in three]


@pytest.fixture
def ann(workers):
    return workers[0]


@pytest.fixture
def ben(workers):
    return workers[1]


@pytest.fixture
def dee(workers):
    return workers[2]


@pytest.fixture
def no_collector():
    """So that a reference cycle shows as a leak."""
    gc.disable()
    yield
    gc.enable()
