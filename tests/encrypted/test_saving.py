import copy
import io
import itertools
import os
import shutil
import signal
import struct
from pathlib import Path
from unittest import mock

import msgspec
import pytest
import torch
from support import assert_matches, counting_reveals, plain, reals, relative_error, sharer
from torch import nn

import hushtorch as sy
from hushtorch import protocols
from hushtorch.protocols.alarm import Alarm, with_alarm
from hushtorch.runtime.coordinator.alarms import Cause
from hushtorch.runtime.saves import SERVICE, Saves
from hushtorch.tensors.saving import manifest

FIXTURE = Path(__file__).with_name("save_1")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HUSHTORCH_SAVES", str(tmp_path))
    return tmp_path


@pytest.fixture
def holders(trio):
    return trio[:2]


@pytest.fixture
def hidden(trio):
    return lambda target: sy.share(target, *trio[:2], crypto_provider=trio[2])


def file_of(folder, holder, name="run"):
    (path,) = (folder / f"holder-{holder}" / name).iterdir()
    return path


def network():
    layers = nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2)
    return nn.Sequential(*layers).double()


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda p: torch.optim.SGD(p, 0.05, momentum=0.9), id="SGD"),
        pytest.param(lambda p: torch.optim.Adam(p, 0.01), id="Adam", marks=pytest.mark.slow),
    ],
)
def test_training_goes_on_as_torchs_does_without_a_break(ann, ben, dee, build, folder):
    model, x, y = network(), reals(16, 4), reals(16, 2)
    reference = copy.deepcopy(model)
    theirs, ours = build(reference.parameters()), build(model.parameters())
    model, *batch = (sy.share(each, ann, ben, crypto_provider=dee) for each in (model, x, y))
    for _ in range(2):
        step(model, ours, *batch)
    sy.save({"model": model, "optimizer": ours, "epoch": 2}, "run", folder=folder)

    model = network()
    ours = build(model.parameters())
    ours.param_groups[0]["lr"] = 9.0
    into = {"model": model, "optimizer": ours}
    assert sy.load("run", into, workers=[ben, ann], folder=folder) == {**into, "epoch": 2}
    for _ in range(2):
        step(model, ours, *batch)
    for _ in range(4):
        step(reference, theirs, x, y)
    for name, expected in reference.state_dict().items():
        assert relative_error(plain(model.state_dict()[name]), expected.double()) < 1e-3, name


def test_values_come_back_exactly_and_no_share_reaches_the_script(hidden, holders):
    x = hidden(reals(3, 4))
    secrets = [x.t()[1:], x[0, 0], x * 1e-7, x > 0, hidden(torch.arange(3)), x[:0]]
    secrets += [torch.ones_like(x), x[:1].expand(5, 4), hidden(torch.ones(2, requires_grad=True))]
    public = {1: (0.9, float("inf")), "é": [None, True, -(2**63)], "empty": {}}
    tensors = [
        torch.get_rng_state(),
        torch.tensor(1.5).bfloat16(),
        torch.eye(3)[:, 0],
        torch.ones(0),
    ]
    with counting_reveals() as reveals:
        sy.save([secrets, public, tensors], "run")
        loaded = sy.load("run", workers=holders)
    assert reveals == [] and loaded[1] == public
    torch.testing.assert_close(loaded[2], tensors, rtol=0, atol=0)
    torch.testing.assert_close([*map(plain, loaded[0])], [*map(plain, secrets)], rtol=0, atol=0)
    assert [each.requires_grad for each in loaded[0]] == [False] * 8 + [True]
    assert_matches(loaded[0][0] * x.t()[1:], plain(x).t()[1:] ** 2)  # The same dealer, then.


@pytest.mark.parametrize("how", [(3,), (2, "fss")])
def test_a_shared_model_is_filled_in_place_and_keeps_its_ties(how):
    def tied():
        model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3)).double()
        model[2].weight = model[0].weight
        return model

    hide, reference, x = sharer(*how), tied(), reals(2, 3)
    sy.save(hide(copy.deepcopy(reference)), "run")
    model = hide(tied())
    weight = model[0].weight
    assert sy.load("run", model) is model
    assert model[0].weight is model[2].weight is weight and weight.requires_grad
    assert_matches(model(hide(x)), reference(x), units=8)
    state = sy.load("run", workers=weight.holders)
    assert state.keys() == reference.state_dict().keys()
    assert_matches(state["2.bias"] + hide(x), reference[2].bias + x)


class Renamed(protocols.TreeCompare, frozen=True, tag="Renamed"):
    name, aliases = "renamed", ()


def test_a_save_names_any_registered_comparison():
    x = reals(5)
    with mock.patch.dict(protocols.PRIMITIVES):
        protocols.register(Renamed)
        saved = sharer(2, "renamed")(nn.Linear(2, 2))
        sy.save(saved, "model")
        sy.save(sharer(2, "renamed")(x), "run")
        loaded = sy.load("run", workers=saved.weight.holders)
        assert 'protocol "renamed"' in repr(loaded)
        assert_matches(loaded.relu() + sharer(2, "renamed")(x), x.relu() + x)

    unshared = nn.Linear(2, 2)
    with pytest.raises(sy.DataError, match=r'"renamed" protocol.*Upgrade'):
        sy.load("model", unshared, workers=saved.weight.holders)
    assert type(unshared.weight) is nn.Parameter
    shared = sy.load("model", sharer(2)(unshared))
    assert torch.equal(plain(shared.weight), plain(saved.weight))
    assert "renamed" not in repr(shared.weight)


def test_only_what_a_reader_must_not_ignore_needs_a_second_version_of_the_manifest():
    for name in ("tree", "fss"):
        first = {"version": 1, "root": 7, "dealer": "me", "compares_by_fss": name == "fss"}
        assert manifest.encode(7, "me", name, {}, {}) == msgspec.msgpack.encode(first)
        assert manifest.decode(msgspec.msgpack.encode(first), "run").comparison == name
    second = msgspec.msgpack.decode(manifest.encode(7, "me", "other", {}, {}))
    assert second["version"] == 2
    for more in ({0: frozenset([Cause("aten.mm")])}, {}), ({}, {0: 2.0**63}):
        assert manifest.decode(manifest.encode(7, "me", "tree", *more), "run").version == 2
    with pytest.raises(sy.DataError, match="newer hushtorch"):
        manifest.decode(msgspec.msgpack.encode(second | {"version": 4}), "run")


def test_a_files_size_tells_nothing_of_an_alarms_share(hidden, holders, folder):
    x, sizes = hidden(torch.arange(4)), set()
    (share,) = holders[0]._objects.values()
    for residue in 0, -1, 200, 70_000, 2**31 - 3:
        with_alarm(share, Alarm(*[residue] * 4))
        sy.save(x, "run")
        sizes.add(file_of(folder, holders[0].id).stat().st_size)
    with_alarm(share, None)
    sy.save(x, "run")
    (size,) = sizes
    assert size > file_of(folder, holders[0].id).stat().st_size


def test_a_file_is_private_and_has_only_its_holders_share(hidden, holders, folder):
    x = hidden(torch.arange(64))
    sy.save(x, "run")
    for holder in holders:
        path = file_of(folder, holder.id)
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        (share,) = holder._objects.values()
        assert path.read_bytes()[-32 - 512 : -32] == share.numpy().tobytes()
        assert path.stat().st_size < 2 * 512
    assert sorted(each.name for each in folder.iterdir()) == ["holder-alice", "holder-bob"]


def test_momentum_from_before_the_sharing_is_not_saved_in_the_clear(hidden, folder):
    model = nn.Linear(4, 2).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    step(model, optimizer, reals(8, 4), reals(8, 2))
    momentum = optimizer.state[model.weight]["momentum_buffer"]
    hidden(model)
    sy.save(optimizer, "run")
    assert momentum.numpy().tobytes() not in file_of(folder, "alice").read_bytes()
    sy.load("run", fresh := torch.optim.SGD(model.parameters(), 1))
    assert_matches(fresh.state[model.weight]["momentum_buffer"], momentum)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_save_that_is_cut_off_anywhere_leaves_the_old_state_or_the_new(
    hidden, holders, folder, is_first
):
    class Killed(BaseException):
        pass

    outcomes, real = [], Saves._do
    for survived in itertools.count():
        sy.delete_save("run", workers=holders)
        if not is_first:
            sy.save((hidden(torch.tensor(1)), 1), "run")
        done = itertools.count()

        def dying(*arguments, done=done, survived=survived):
            if next(done) >= survived:
                raise Killed
            return real(*arguments)

        try:
            with mock.patch.object(Saves, "_do", dying):
                sy.save((hidden(torch.tensor(2)), 2), "run")
            break
        except Killed:
            pass
        if sy.has_save("run", workers=holders):
            secret, public = sy.load("run", workers=holders)
            assert plain(secret) == public
        outcomes.append(public if sy.has_save("run", workers=holders) else None)
        sy.save(hidden(torch.tensor(3)), "run")
        assert len([*folder.glob("*/run/*")]) == 2
    # Two holders each survey, write, commit and prune.
    assert outcomes == [None if is_first else 1] * 6 + [2] * 2


@pytest.mark.slow
def test_a_save_outlives_its_processes_even_if_one_dies_in_the_next(folder):
    with sy.local_cluster("one", 2) as workers:
        x = sy.share(torch.arange(3), *workers)
        sy.save(x, "run")
        os.kill(workers[1].pid, signal.SIGKILL)
        with pytest.raises(sy.WorkerError, match="worker 2 is gone"):
            sy.save(x, "run")
    again = [sy.VirtualWorker(id="one"), sy.VirtualWorker(id=2)]
    assert plain(sy.load("run", workers=again)).tolist() == [0, 1, 2]


def other_save(path):
    return next(path.parents[1].glob("other/*"))


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "missing on 'bob'.*backup"),
        (lambda path: path.write_bytes(b""), "on 'bob' is truncated or damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "truncated or damaged"),
        *((lambda path, at=at: flip(path, at), "damaged") for at in (0, 8, 19, 40, -40, -1)),
        (
            lambda path: path.write_bytes(b"HUSHSAVE" + struct.pack("<I", 2) + bytes(99)),
            "version 2.*Upgrade",
        ),
        (lambda path: shutil.copy(other_save(path), path), "different save"),
        (
            lambda path: (path.unlink(), shutil.copy(other_save(path), path.parent)),
            "different saves",
        ),
        (lambda path: shutil.copy(file_of(path.parents[2], "alice"), path), "shares of 'alice'"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(hidden, holders, folder, spoil, message):
    for name in ("run", "other"):
        sy.save(hidden(nn.Linear(2, 2)), name)
    spoil(file_of(folder, "bob"))
    model = nn.Linear(2, 2)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(sy.DataError, match=message):
        sy.load("run", model, workers=holders)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [holder.object_count() for holder in holders] == [0, 0]


def test_what_does_not_fit_is_refused_before_anything_is_filled(hidden, trio):
    saved = hidden(nn.Linear(2, 2))
    sy.save({"model": saved, "optimizer": torch.optim.SGD(saved.parameters())}, "run")
    model = nn.Linear(2, 2)
    for into, message in [
        ({"model": model, "optimizer": torch.optim.Adam(model.parameters())}, "state of SGD"),
        ({"model": model, "optimizer": torch.optim.SGD([model.bias])}, "Build the optimizer"),
        ({"model": model, "optimiser": model}, "has no 'optimiser'"),
        ({"model": nn.Linear(2, 3)}, r"weight is \[2, 2\], not \[3, 2\]"),
        ({"model": nn.Linear(2, 2, bias=False)}, "the model has no bias"),
        (model, "is a dict"),
    ]:
        with pytest.raises(sy.DataError, match=message):
            sy.load("run", into, workers=trio[:2])
    for name, workers, message in [
        ("rum", trio[:2], "no finished save named 'rum'"),
        ("run", trio, "saved by 'alice' and 'bob', not by"),
        ("run", trio[1:], "saved by 'alice' and 'bob', not by"),
    ]:
        with pytest.raises(sy.DataError, match=message):
            sy.load(name, {"model": model}, workers=workers)
    assert type(model.weight) is nn.Parameter


@pytest.mark.parametrize("name", ["", "..", "../run", "/run", "a/b", "a\n", "a" * 101, Path("a")])
def test_a_name_is_never_a_path(hidden, folder, name):
    with pytest.raises(sy.UsageError, match="cannot name a save"):
        sy.save(hidden(torch.ones(1)), name)
    assert not [*folder.iterdir()]


def test_what_cannot_be_saved_says_what_to_do(hidden, trio, folder):
    x, endless = hidden(torch.ones(2)), []
    endless.append(endless)
    for obj, message in [
        (torch.ones(2), "nothing in this is shared"),
        ([x, nn.Linear(1, 1)], "weight is not shared"),
        ([x, torch.ones(2).send(trio[0])], "not shared"),
        ([x, Path()], "nothing is pickled"),
        ([x, {(1, 2): 3}], "strings or integers"),
        ([x, 2**64], "plain value"),
        ([x, torch.ones(2**21 + 1)], "8 MiB"),
        ([x, endless], "contains itself"),
        ([x, sharer(2)(torch.ones(2))], "one set of holders"),
    ]:
        with pytest.raises(sy.HushError, match=message):
            sy.save(obj, "run")
    assert not [*folder.iterdir()]
    with pytest.raises(sy.UnsupportedError, match=r"sy\.save\(obj, name\)"):
        torch.save(hidden(nn.Linear(1, 1)).state_dict(), io.BytesIO())


def test_a_holder_with_its_own_folder_takes_no_path_and_keeps_to_its_limit(hidden, holders, folder):
    bob = holders[1]._node
    with mock.patch.dict(bob.services, {SERVICE: Saves(bob, folder / "own", most_bytes=30_000)}):
        x = hidden(torch.arange(1000))
        with pytest.raises(sy.WorkerError, match="leave folder= out"):
            sy.save(x, "run", folder=folder / "elsewhere")
        for _ in range(3):
            sy.save(x, "run")
        with pytest.raises(sy.WorkerError, match=r"'bob' has no room.*sy\.delete_save"):
            sy.save([x, x + 1, x + 2], "run")
        assert plain(sy.load("run", workers=holders)).tolist() == [*range(1000)]
        sy.delete_save("run", workers=holders)
        sy.save([x, x + 1, x + 2], "run")
    assert not (folder / "elsewhere").exists()


def test_private_shares_do_not_load_where_no_policy_is_kept(hidden, holders):
    with mock.patch.object(holders[1]._node, "label_to_save", return_value=b"the hospital's"):
        sy.save(hidden(torch.ones(2)), "run")
    with pytest.raises(sy.PrivacyError, match="private data"):
        sy.load("run", workers=holders)
    assert [holder.object_count() for holder in holders] == [0, 0]


def test_a_save_of_format_1_still_opens(holders):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    into = {"model": model, "optimizer": optimizer}
    state = sy.load("tiny", into, workers=holders, folder=FIXTURE)
    # One step of 0.25 from [[1, -2]] and [0.5], with a gradient of [[2, 4]] and [1].
    assert [plain(each).tolist() for each in model.parameters()] == [[[0.5, -3.0]], [0.25]]
    assert plain(optimizer.state[model.weight]["momentum_buffer"]).tolist() == [[2.0, 4.0]]
    assert (optimizer.param_groups[0]["momentum"], state["epoch"]) == (0.5, 1)
    assert state["order"].tolist() == [2, 0, 1]
