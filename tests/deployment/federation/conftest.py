import pytest
import torch
from hospitals import connect, running


@pytest.fixture(scope="session")
def hospitals(tmp_path_factory):
    with running(tmp_path_factory.mktemp("hospitals")) as parties:
        yield parties


@pytest.fixture(scope="module")
def session(hospitals):
    with connect(hospitals) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def one_thread():
    """As the workers have, so that the simulator adds in the same order."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
