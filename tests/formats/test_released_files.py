"""Files that the release bb06db7 wrote, by `write_fixtures.py`, must open whole."""

import contextlib
import json
import re
import shutil
import sqlite3
from pathlib import Path

import msgspec
import pytest
import torch
from formats import programs
from formats.programs import HOLDERS, INPUTS, LABELS, OWNERS
from parties import Parties, free_ports
from torch.testing import assert_close

import hushtorch as sy
from hushtorch import zoo
from hushtorch.cli.main import main
from hushtorch.policy.federation.ledger import Ledger
from hushtorch.policy.state_folder import LogEntry, StateFolder
from hushtorch.runtime.coordinator.directory import known_workers

RELEASED = Path(__file__).with_name("bb06db7")
PLANS = programs.plans()
# A run that finds nothing to resume only warns, and starts again.
pytestmark = pytest.mark.filterwarnings("error::hushtorch.DataWarning")


class StoredParties(Parties):
    """Workers that run from the stored configs, keys and state folders, on free ports."""

    def __init__(self, root):
        self.root, self.names, self.pids = root, OWNERS, {}
        cluster_file = self.cluster_file().read_text()
        old = re.findall(r"127\.0\.0\.1:\d+", cluster_file)
        new = dict(zip(old, free_ports(len(old)), strict=True))
        for path in root.glob("*/*.toml"):
            text = re.sub("|".join(old), lambda at: f"127.0.0.1:{new[at[0]]}", path.read_text())
            path.write_text(text)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return shutil.copytree(RELEASED, tmp_path_factory.mktemp("released") / "files")


@pytest.fixture(scope="module")
def parties(files):
    with StoredParties(files) as started:
        yield started


@pytest.fixture(scope="module")
def study(parties):
    with sy.connect(parties.cluster_file()) as cluster:
        yield cluster


def assert_same_weights(model, expected, atol=1e-5):
    assert_close(model.state_dict(), expected.state_dict(), atol=atol, rtol=0, check_dtype=False)


@pytest.mark.parametrize("name", PLANS)
def test_an_approved_plan_still_releases_without_asking(parties, study, name):
    """If this fails, a plan's digest has moved: the ops, tags or fields that go into it changed."""
    work, expected = PLANS[name]
    with parties.answering(approves=False):
        assert_close(work(study), expected.detach(), atol=1e-3, rtol=0)
    assert parties.releases("north")[-1]["event"] == "released, by an approved plan"


def test_the_log_and_the_plans_keep_every_field_and_the_log_goes_on(files, parties, study):
    stored = StateFolder(RELEASED / "north" / "north-state")
    log = stored.log_file.read_bytes()
    for line in log.splitlines():
        assert msgspec.json.encode(msgspec.json.decode(line, type=LogEntry)) == line
    plan_files = {path.stem: path.read_bytes() for path in (stored.folder / "plans").iterdir()}
    assert {plan.plan_id: msgspec.json.encode(plan) for plan in stored.plans()} == plan_files
    with parties.answering(approves=False), pytest.raises(sy.PrivacyError, match="denied"):
        programs.hosted(study).get()
    continued = (files / stored.log_file.relative_to(RELEASED)).read_bytes()
    assert continued.startswith(log) and len(continued) > len(log)


def test_saved_shares_keep_their_owner_and_its_notes(parties, study):
    sound, large, faulty = (sy.load(n, workers=study.holders) for n in ("sound", "large", "faulty"))
    with parties.answering() as asked:
        assert torch.equal(sound.decrypt(), INPUTS["north"])
        assert torch.equal(large.decrypt(), INPUTS["north"] * 1000)
        with pytest.raises(sy.WorkerError, match="failed on private data"):
            faulty.decrypt()
    assert [(owner, each.release.data) for owner, each in asked] == [("north", ["patients"])] * 3
    warnings = [" ".join(each.release.warnings) for _, each in asked]
    (unknown,) = asked[0][1].release.warnings
    assert "older save, so its rows are unknown" in unknown
    assert not any(each.release.rows or each.release.open_plan for _, each in asked)
    assert "squares overflow" in warnings[1] and "no value" in warnings[2]


def test_sums_from_before_still_guard_against_differencing(study):
    pair = [study[name] for name in HOLDERS]
    with pytest.raises(sy.PrivacyError, match="give away the difference"):
        sy.aggregate("totals", pair, data="pooled")
    with pytest.warns(sy.DataWarning):
        (record,) = programs.train(pair, rounds=1).history
    assert "give away the difference" in record.skipped
    assert_close(sy.aggregate("totals", study, data="pooled"), sum(INPUTS.values()).sum(0))


def test_an_owner_remembers_the_rounds_that_it_reported_in(files):
    path = files / "south" / "south-state" / "federated.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as database:
        turns = [turn for (turn,) in database.execute("SELECT turn FROM turns")]
    assert turns and not any(map(Ledger(path).record_report, turns))


def test_a_run_over_workers_resumes_with_the_owners_state(files, study):
    result = programs.train(study, rounds=4, checkpoint=files / "workers.checkpoint", resume=True)
    assert_same_weights(result.model, programs.simulate(rounds=4).model)


def test_a_simulated_run_resumes(files):
    options = {"checkpoint": files / "simulator.checkpoint", "resume": True}
    result = programs.simulate(rounds=4, **options)
    assert_same_weights(result.model, programs.simulate(rounds=4).model)


@pytest.mark.parametrize(
    ("protocol", "make_optimizer"), [("tree", programs.sgd), ("fss", programs.adam)]
)
def test_a_save_has_every_item_and_training_goes_on(files, trio, protocol, make_optimizer):
    net, expected = programs.model(), programs.model().double()
    optimizer, plain_optimizer = make_optimizer(net), make_optimizer(expected)
    into = {"model": net, "optimizer": optimizer}
    state = sy.load(protocol, into, workers=trio[:2], folder=files / "saves")
    assert state["notes"] == programs.NOTES
    tensors, x = state["tensors"], INPUTS["north"]
    assert torch.equal(tensors.pop("plain"), LABELS)
    wanted = {"x": x, "y": LABELS, "mask": x > 1, "constant": torch.ones_like(x)}
    assert_close({name: each.decrypt() for name, each in tensors.items()}, wanted, atol=0, rtol=0)
    with sy.traffic() as loaded:
        (tensors["x"] > 0).decrypt()
    fresh = sy.share(x, *trio[:2], crypto_provider=trio[2], protocol=protocol)
    with sy.traffic() as same_protocol:
        (fresh > 0).decrypt()
    assert loaded.rounds == same_protocol.rounds
    # A second step on other samples, so that lost optimizer state would show.
    programs.step(net, optimizer, tensors["x"][2:], tensors["y"][2:])
    for rows in (slice(None), slice(2, None)):
        programs.step(expected, plain_optimizer, x[rows].double(), LABELS[rows])
    assert_same_weights(net.decrypt(), expected, atol=2e-4)


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_weights_keep_their_values_and_names(name):
    weights = zoo.read_weights(RELEASED / name)
    assert (weights.classes, weights.columns) == (programs.CLASSES, programs.COLUMNS)
    assert_close(dict(weights.tensors), dict(programs.model().state_dict()), atol=0, rtol=0)


def test_json_results_keep_every_key_and_its_type(files, monkeypatch, request):
    workers = [*known_workers]
    request.addfinalizer(lambda: known_workers.__setitem__(slice(None), workers))
    monkeypatch.chdir(files)
    assert main(f"{programs.TRAIN_COMMAND} --json today.json".split()) == 0
    old, new = (json.loads(Path(name).read_text()) for name in ("results.json", "today.json"))

    def require_kept(old, new):
        assert type(new) is type(old)
        for key in old if isinstance(old, dict) else ():
            require_kept(old[key], new[key])

    require_kept(old, new)
    assert old["settings"].items() <= new["settings"].items()
    for key in ("format_version", "command", "classes", "train_items", "test_items"):
        assert new[key] == old[key]
