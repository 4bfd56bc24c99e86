"""Owners' limits on reports, on real workers. Where version 1 leaks, it shows the test can fail.

In the data sets of `_marked`, row i of the three owners together is the i-th unit vector. So the
columns of a linear model's update that are not zero show exactly which rows it rests on.
"""

import collections
import functools
import shutil
import warnings

import dp_accounting
import hospital_code
import msgspec
import pytest
import torch
from hospitals import HOLDERS, OWNERS, SECURE, connect
from parties import Parties
from torch import nn

import hushtorch as sy
from hushtorch import federated as fl
from hushtorch.cli.main import main
from hushtorch.federated.local.flat import FlatModel
from hushtorch.federated.remote import run_setup, wire
from hushtorch.federated.remote.dispatcher import Dispatcher
from hushtorch.federated.remote.round import RemoteServer
from hushtorch.policy.budget import BudgetLedger
from hushtorch.policy.datasets import PrivacyBudget

pytestmark = pytest.mark.slow
ROWS = {"north": range(61), "south": range(61, 93), "east": range(93, 136)}
WIDTH = 136
STRICT = {"min_rows": 10}
BUDGETS = {"spent": 1.0, "noisy": 100.0, "typed": 50.0, "asking": 50.0}
REQUIRED = {"required": True}
SCHEMA = {
    "fields": [
        {"name": "age", "type": "number", "constraints": {"minimum": 0, "maximum": 100} | REQUIRED},
        {"name": "pay", "type": "number", "constraints": {"minimum": 0, "maximum": 2e5} | REQUIRED},
        {"name": "y", "type": "string", "categories": ["no", "yes"]},
    ]
}


def _marked(path, rows, mark=1):
    lines = [",".join([*(f"c{i}" for i in range(WIDTH)), "y"])]
    for row in rows:
        cells = [str(mark * (i == row)) for i in range(WIDTH)]
        lines.append(",".join([*cells, "yes" if row % 15 == 1 else "no"]))
    path.write_text("\n".join(lines))


def _people(count, seed):
    x = torch.rand(count, 2, generator=torch.Generator().manual_seed(seed))
    return x * torch.tensor([100, 200_000]), (x[:, 0] > x[:, 1]).long()


@pytest.fixture(scope="module")
def owners(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    plain = {"label": "y", "classes": ["no", "yes"], "holders": HOLDERS, "owners": OWNERS}
    plain |= {"at_least": 2, "policy": "aggregate", "plans": {"totals": "hospital_code:totals"}}
    plain |= {"models": {name: f"hospital_code:{name}" for name in ["scaled", "rescaled"]}}
    plain["models"]["line"] = "log_reg"
    data = dict.fromkeys(["rows", "steps", "state", "grown", "tiny"], plain | STRICT)
    data |= {f"old_{name}": plain for name in ["rows", "steps", "grown"]}
    data |= {"asked": plain | STRICT | {"policy": "ask", "at_least": 3}}
    data |= {"old_asked": plain | {"policy": "ask", "at_least": 3}}
    for name, epsilon in BUDGETS.items():
        data[name] = plain | STRICT | {"privacy": {"epsilon": epsilon}}
    data["typed"] |= {"schema": "schema.json", "test": "typed.csv"}
    data["asking"] |= {"policy": "ask"}
    data["rows"] |= {"test": "tiny.csv"}
    data = {name: each | {"path": f"{name}.csv"} for name, each in data.items()}
    workers = {owner: {"data": data} for owner in OWNERS} | {"alice": {}}
    parties = Parties(root, workers, holders=HOLDERS)
    for seed, (owner, rows) in enumerate(ROWS.items()):
        shutil.copy(hospital_code.__file__, root / owner)
        for mark, name in enumerate(data, 1):  # No two data sets have a row in common.
            _marked(root / owner / f"{name}.csv", rows[:9] if name == "tiny" else rows, mark)
        (root / owner / "schema.json").write_bytes(msgspec.json.encode(SCHEMA))
        x, y = _people(400, seed)
        labels = ["", *(["no", "yes"][each] for each in y[1:])]  # One row has no label.
        lines = (f"{a},{b},{c}" for (a, b), c in zip(x.tolist(), labels, strict=True))
        (root / owner / "typed.csv").write_text("\n".join(["age,pay,y", *lines]))
    parties.marks = {name: mark for mark, name in enumerate(data, 1)}
    with parties:
        yield parties


@pytest.fixture(scope="module")
def cluster(owners):
    with connect(owners) as cluster:
        yield cluster


def line(bias=0.0):
    model = nn.Linear(WIDTH, 2)
    nn.init.zeros_(model.weight), nn.init.constant_(model.bias, bias)
    return model


def train(workers, data, algorithm=None, model=None, **options):
    usual = {"rounds": 1, "secure": SECURE, "model_name": "line", "eval_every": 0, "deadline": 60}
    return fl.train(model or line(), workers, algorithm, data=data, **usual | options)


def rows_in(result):
    used = {*result.model.weight[0].nonzero()[:, 0].tolist()}
    return {owner: used & {*rows} for owner, rows in ROWS.items()}


def test_version_1_keeps_its_meaning_and_sums_one_row_of_each_owner(cluster):
    assert [*map(len, rows_in(train(cluster, "old_rows", minibatch=0.002)).values())] == [1, 1, 1]


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"minibatch": 0.002}, r"raise minibatch to 0\.(164|3125|2326) or more"),
        ({"minibatch": 0.002, "privacy": sy.Privacy(100)}, "raise minibatch"),
        ({"batch_size": 10, "privacy": sy.Privacy(100)}, "lower epsilon"),
        ({"batch_size": 9}, "raise the batch size to 10"),
        ({"loss": functools.partial(nn.functional.cross_entropy, ignore_index=0)}, "ignore_index"),
        ({"loss": functools.partial(nn.functional.cross_entropy, reduction="sum")}, "reduction"),
    ],
)
def test_settings_that_pick_a_few_rows_are_refused(cluster, options, fix):
    with pytest.raises(sy.PrivacyError, match=fix):
        train(cluster, "rows", **options)


def test_a_rare_class_cannot_be_picked_by_its_weight(owners, cluster):
    loss = functools.partial(run_setup.LOSSES["weighted_cross_entropy"], weight=(0, 1))
    with pytest.warns(sy.DataWarning, match="no round counted"):
        train(cluster, "rows", loss=loss)
    assert "could single out a class of 4 rows" in owners.log("north")


def test_any_two_batches_differ_by_whole_groups_and_the_seed_has_no_say(owners, cluster):
    def used(bias, **options):
        return rows_in(train(cluster, "rows", model=line(bias), **options))

    batches = [used(bias, minibatch=part) for bias in range(4) for part in (0.32, 0.99, 1)]
    assert owners.releases("east")[-1]["release"]["rows"] == {"rows": [43, 43]}
    for owner in OWNERS:
        sets = [each[owner] for each in batches]
        # Rows that no batch tells apart are a group.
        groups = collections.Counter(tuple(row in each for each in sets) for row in ROWS[owner])
        assert len(groups) > 1 and min(groups.values()) >= 10
    assert used(0, minibatch=0.32, seed=5) == batches[0]
    assert owners.releases("east")[-1]["release"]["rows"]["rows"][0] == len(batches[0]["east"])


def test_a_short_last_batch_is_no_way_to_one_row(cluster):
    """With mu * lr = 1, FedProx forgets all but its last step. North has 61 rows."""

    def last_batch(data):
        weights = train(cluster, data, fl.FedProx(mu=2), lr=0.5, batch_size=10).model.weight
        return int((weights[0, : len(ROWS["north"])].abs() > 1e-4).sum())

    assert last_batch("old_rows") == 1
    assert last_batch("rows") in (10, 11)


def test_too_few_rows_give_no_report_plan_or_score(cluster):
    with pytest.raises(sy.PrivacyError, match="its train set has fewer"):
        train(cluster, "tiny")
    with pytest.raises(sy.PrivacyError, match="its train set has fewer"):
        sy.aggregate("totals", cluster, data="tiny")
    assert not train(cluster, "rows", eval_every=1).scores  # Its test set is the tiny one.
    setup = setup_of(line())
    for data, job in ("tiny", wire.CountJob()), ("rows", wire.EvaluateJob(setup, 0.1, "test")):
        with pytest.raises(sy.PrivacyError, match="set has fewer"):
            dispatcher_of(cluster, data).run_job(OWNERS, 1, job)


def setup_of(model, algorithm="FedAvg", **private):
    code = [wire.Code(algorithm, True)], wire.Code("cross_entropy", True), None, None
    layers = run_setup.layers_of(model)
    return wire.RunSetup("line", layers, [], b"", [], *code, 1, 10, None, 0, **private)


def dispatcher_of(cluster, data):
    dispatcher = Dispatcher(cluster, data, 60)
    dispatcher.aggregators, dispatcher.quorum = tuple(HOLDERS), 2
    return dispatcher


def test_two_batch_sizes_do_not_isolate_one_owner(cluster):
    """Only north has more than 50 rows. The second run's weights are other, but as good."""
    first, second = (train(cluster, "old_steps", batch_size=size).model for size in (None, 50))
    moved = (first.weight - second.weight)[0].abs() > 1e-6
    assert moved.any() and not moved[len(ROWS["north"]) :].any()
    train(cluster, "steps", fl.FedSGD())
    with pytest.warns(sy.DataWarning, match="same steps or batches as in an earlier sum"):
        assert not train(cluster, "steps", model=line(1), batch_size=50).model.weight.any()
    with pytest.warns(sy.DataWarning, match="same steps or batches"):  # One step at every owner.
        train(cluster, "steps", fl.FixedSteps(1), batch_size=50)
    assert train(cluster, "steps", batch_size=10).history[0].participants == 3


def test_another_seed_or_rate_does_not_open_a_sum_over_fewer_owners(cluster):
    train(cluster, "rows", model=line(7))
    with pytest.warns(sy.DataWarning, match="used in a sum over other owners"):
        train([cluster["north"], cluster["south"]], "rows", model=line(7), seed=1, lr=0.02)


def test_one_owners_state_cannot_be_swapped(cluster):
    job = wire.TrainJob(setup_of(model := line(), "Scaffold"), 0.1, 0, "report", ["control"])
    dispatcher, zeros = dispatcher_of(cluster, "state"), FlatModel(model).start().weights
    fresh = dict.fromkeys(OWNERS, (1, 0))
    assert dispatcher.run_job(OWNERS, 1, job, [zeros, zeros], fresh).sums
    swapped = dispatcher.run_job(OWNERS, 2, job, [zeros, zeros], fresh | {"north": (1, 1)})
    assert "with other state" in swapped.shortfall


def test_local_layers_from_other_rounds_are_not_summed(cluster, monkeypatch):
    """Layers that were kept as zeros at all but one owner would leave that one's gradient alone."""
    versions = dict.fromkeys(range(3), (9, 0))
    monkeypatch.setattr(RemoteServer, "version_of", lambda server, client: versions[client])
    assert train(cluster, "state", model=line(0.1), local=["bias"]).history[0].participants == 3
    versions |= {1: (9, 1), 2: (9, 1)}
    with pytest.warns(sy.DataWarning, match="from different rounds"):
        train(cluster, "state", model=line(0.2), local=["bias"], quorum=3)


def test_a_file_that_changed_by_a_few_rows_is_held_back(owners):
    def totals(data, rows):
        _marked(owners.root / "south" / f"{data}.csv", rows, owners.marks[data])
        with connect(owners) as cluster:
            return sy.aggregate("totals", cluster, data=data)["sums"] / owners.marks[data]

    south = [*ROWS["south"]]
    before = totals("old_grown", south)
    assert (totals("old_grown", [*south, 0]) - before).nonzero().tolist() == [[0]]
    assert torch.equal(totals("grown", south), before)
    assert torch.equal(totals("grown", south[::-1]), before)
    assert (totals("grown", [*south, *range(10)]) - before).sum() == 10
    for rows in [*south, 0], south[1:], [0, *south[1:]], [*south, south[0]], [*south, *range(19)]:
        with pytest.raises(sy.PrivacyError, match="differs by fewer than 10 rows"):
            totals("grown", rows)
    with connect(owners) as cluster:
        with pytest.raises(sy.PrivacyError, match="differs by fewer than 10 rows"):
            train(cluster, "grown", quorum=3)
        with owners.answering() as asked, pytest.warns(sy.DataWarning, match="approve"):
            train(cluster, "grown", secure=None)
        assert "differs by fewer" in dict(asked)["south"].release.warnings[-1]
        assert sy.aggregate("totals", cluster, data="grown")["patients"] == WIDTH + 19


@pytest.mark.filterwarnings("ignore:each report")
def test_at_least_holds_under_ask_and_a_request_has_one_id(owners, cluster):
    pair, job = OWNERS[:2], wire.PlanJob("totals")
    with owners.answering() as asked:
        assert dispatcher_of(cluster, "old_asked").run_job(pair, 0, job).counted == pair
        assert "too few reports" in dispatcher_of(cluster, "asked").run_job(pair, 0, job).shortfall
        with pytest.raises(sy.PrivacyError, match="only in a secure sum over at least 3"):
            train(cluster, "asked", secure=None)
        asked.clear()
        assert train(cluster, "asked").history[0].participants == 3
    assert len({request.id for _, request in asked}) == 1
    rows = {owner: request.release.rows["asked"] for owner, request in asked}
    assert rows == {owner: (len(each), len(each)) for owner, each in ROWS.items()}


def spent(owners, owner, data):
    ledger = BudgetLedger(owners.ledger(owner).folder)
    return ledger.spent(data, PrivacyBudget(epsilon=BUDGETS[data]))


def test_a_budget_lets_nothing_without_noise_leave_unasked(owners, cluster):
    with pytest.raises(sy.PrivacyError, match=r"Pass privacy=sy\.Privacy.*at most 100"):
        train(cluster, "noisy")
    weights, private = (
        FlatModel(line()).start().weights,
        {"privacy": wire.PrivateRun(sy.Privacy(1), 1)},
    )
    for job, tensors in [
        (wire.TrainJob(setup_of(line()), 0.1, 0, "local_update", []), [weights]),
        (wire.EvaluateJob(setup_of(line(), **private), 0.1, "train"), [weights]),
        (wire.CountJob(), []),
        (wire.PlanJob("totals"), []),
    ]:
        with owners.answering(approves=False) as asked, pytest.raises(sy.PrivacyError, match="den"):
            dispatcher_of(cluster, "noisy").run_job(OWNERS, 1, job, tensors)
        assert "has no noise" in dict(asked)["east"].release.warnings[0]
    job = wire.TrainJob(setup_of(line(), "FedSGD", **private), 0.1, 0, "local_update", [])
    with pytest.raises(sy.PrivacyError, match="outside the noisy steps"):
        dispatcher_of(cluster, "noisy").run_job(OWNERS, 1, job, [weights])


def test_each_owner_adds_all_of_the_noise_and_is_charged(owners, cluster):
    """One step on all the rows is one Gaussian. The tolerance is 5.7 standard errors."""
    privacy, options = sy.Privacy(0.1, clip=2), {"batch_size": None, "lr": 1}
    results = [train(cluster, "noisy", privacy=privacy, **options) for _ in range(6)]
    noise = torch.cat([each.model.weight.flatten() for each in results]) * WIDTH
    sigma = dp_accounting.get_sigma_gaussian(0.1, 1e-5)
    assert noise.std().item() == pytest.approx(2 * sigma * 3**0.5, rel=0.1)
    assert results[0].history[0].loss is None and results[0].epsilon == 0.1
    expected = dp_accounting.get_epsilon_gaussian(sigma / 6**0.5, 1e-5)
    assert spent(owners, "east", "noisy") == pytest.approx(expected, rel=0.005)
    last = owners.releases("east")[-1]["release"]
    assert last["epsilon_spent"] == spent(owners, "east", "noisy")


def test_only_noise_hides_a_row_that_the_weights_respond_to(cluster):
    def labels_read(data, **options):
        weights = train(cluster, data, model=line(9), batch_size=None, **options).model.weight
        return sum((weights[1, row] > 0) == (row % 15 == 1) for row in range(WIDTH)) / WIDTH

    assert labels_read("state") == 1
    assert labels_read("noisy", privacy=sy.Privacy(0.1)) < 0.75


def test_state_without_noise_never_reaches_a_private_report(cluster, monkeypatch):
    """SCAFFOLD's update is its control variates alone if the clip is tiny."""
    monkeypatch.setattr(RemoteServer, "version_of", lambda server, client: (7, 1))
    options = {"algorithm": fl.Scaffold(), "batch_size": None, "lr": 1}
    train(cluster, "old_rows", **options)
    result = train(cluster, "old_rows", privacy=sy.Privacy(100, clip=0.001), **options)
    assert result.model.bias.abs().max() < 0.002


def test_batch_norm_trains_with_default_options_unless_the_run_is_private(cluster):
    options = {"model": hospital_code.scaled(WIDTH, 2), "model_name": "scaled"}
    assert train(cluster, "rows", **options).model[0].running_mean.any()
    setup = setup_of(options["model"], privacy=wire.PrivateRun(sy.Privacy(1), 1))
    with pytest.raises(sy.PrivacyError, match=r"use fl\.Rescale"):
        dispatcher_of(cluster, "noisy").find_owners(msgspec.structs.replace(setup, model="scaled"))


def test_under_ask_only_an_approved_report_is_charged(owners, cluster):
    options = {"privacy": sy.Privacy(0.5), "batch_size": None}
    with warnings.catch_warnings(action="ignore"):
        with owners.answering(approves=False), pytest.raises(sy.PrivacyError, match="denied"):
            train(cluster, "asking", **options)
        assert spent(owners, "east", "asking") == 0
        with owners.answering() as asked:
            train(cluster, "asking", **options)
    assert 0.49 < spent(owners, "east", "asking") <= 0.5
    assert "DP-SGD: 1 step" in asked[0][1].release.ops[-1]


def test_a_run_that_the_budget_stops_keeps_its_rounds(owners, cluster, tmp_path):
    options = {"batch_size": None, "rounds": 4, "checkpoint": tmp_path / "run"}
    with pytest.raises(sy.PrivacyError, match="past its privacy budget"):
        train(cluster, "spent", privacy=sy.Privacy(1.1), **options)
    assert spent(owners, "east", "spent") == 0

    def compete(record):
        if record.round == 1:
            with connect(owners) as other:
                train(other, "spent", privacy=sy.Privacy(0.6), batch_size=None)

    with pytest.raises(fl.RunRefused, match=r"after 2 of 4 rounds.*privacy budget") as caught:
        train(cluster, "spent", privacy=sy.Privacy(1), on_round=compete, **options)
    assert 0.9 < spent(owners, "east", "spent") <= 1
    with pytest.raises(fl.RunRefused) as again:
        train(cluster, "spent", privacy=sy.Privacy(1), resume=True, **options)
    assert caught.value.result.model.weight.any()
    assert torch.equal(again.value.result.model.weight, caught.value.result.model.weight)


def test_the_command_trains_privately_on_raw_units(owners, tmp_path, capsys):
    flags = f"--hosted typed --model {hospital_code.__file__}:rescaled --model-name rescaled "
    flags += f"--cluster {owners.cluster_file()} --metrics-dir {tmp_path} --save {tmp_path}/m.pt "
    flags += "--num-rounds 5 --batch-size 0 --num-epochs 4 --lr 2"
    assert main(["federate", *flags.split()]) != 0
    assert "--epsilon" in capsys.readouterr().err
    assert main(["federate", *flags.split(), "--epsilon", "8"]) == 0
    assert "loss" not in capsys.readouterr().out
    model, (x, y) = hospital_code.rescaled(2, 2), _people(2000, 9)
    model.load_state_dict(torch.load(tmp_path / "m.pt"))
    assert (model(x).argmax(1) == y).float().mean() > 0.9
    # The number of rows that have a label is not public.
    assert owners.releases("east")[-1]["release"]["rows"] == {"typed": [400, 400]}
    assert 7.9 < spent(owners, "east", "typed") <= 8
