import pytest
import torch
from hypothesis import settings
from support import sharer

import hushtorch as sy

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
sy.TorchHook(torch)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["fixed", 2, 3], ids=["fixed", "2-holders", "3-holders"])
def hide(request):
    """Takes a tensor or a module to each back end in turn."""
    return sy.fix_precision if request.param == "fixed" else sharer(request.param)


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
