import subprocess
import sys
import textwrap

import torch
from torch import nn

import hushtorch as sy


def test_importing_changes_nothing_and_hooking_only_adds():
    program = """
        import torch
        from torch.optim import optimizer
        owners = [torch, torch.Tensor, torch.nn.Module, torch.optim.Optimizer, torch.nn.functional]
        before = [dict(vars(owner)) for owner in owners]
        import hushtorch as sy
        assert [set(vars(owner)) for owner in owners] == [set(names) for names in before]
        assert not optimizer._global_optimizer_pre_hooks

        sy.TorchHook(torch), sy.TorchHook()
        assert hasattr(torch.Tensor, "share") and hasattr(torch.nn.Module, "share")
        for owner, names in zip(owners, before):
            assert all(vars(owner)[name] is member for name, member in names.items())
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)


def test_the_functions_work_without_the_hook():
    program = """
        import torch, hushtorch as sy
        x = sy.share(torch.tensor([2.0]), sy.VirtualWorker(id=1), sy.VirtualWorker(id=2))
        assert sy.float_precision(sy.get(x * x)).item() == 4
        assert not hasattr(torch.Tensor, "share")
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)


def test_a_modules_own_names_win():
    module, child, weight = nn.Module(), nn.Linear(1, 1), nn.Parameter(torch.ones(1))
    module.share, module.get, module.decrypt = child, weight, 3
    module.register_buffer("copy", torch.zeros(1))
    assert module.share is child
    assert module.get is weight
    assert (module.decrypt, module.copy.item()) == (3, 0)
    assert nn.ModuleDict({"encrypt": child}).encrypt is child
    assert nn.ParameterDict({"w": weight}).copy().get("w") is weight


def test_the_local_worker_is_me():
    assert sy.TorchHook().local_worker is sy.local_worker
    assert sy.local_worker.id == "me"


def test_reusing_an_id_finds_the_same_worker(trio):
    alice, bob, dealer = trio
    x = torch.tensor([5]).share(alice, sy.local_worker, bob, crypto_provider=dealer)
    again = sy.VirtualWorker(sy.TorchHook(torch), id="alice")
    assert again == alice
    assert len(again._objects) == 1
    assert (x * x).get().item() == 25
