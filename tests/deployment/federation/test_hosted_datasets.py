"""fl.train on images, tokens and the owners' own data sets, which are read a batch at a time."""

import json
import shutil

import item_code
import lora_models
import numpy as np
import pytest
import torch
from hospitals import gap
from parties import Parties, toml
from PIL import Image

import hushtorch as sy
from hushtorch import federated as fl
from hushtorch.deployment import checks, keys, terms
from hushtorch.deployment.config import DataConfig
from hushtorch.deployment.config_files import read_setup
from hushtorch.deployment.hosting import HostedData
from hushtorch.errors import ConfigError
from hushtorch.federated.remote import wire
from hushtorch.policy.federation.differences import DifferenceLedger
from hushtorch.policy.federation.limits import ReportLimits
from hushtorch.policy.federation.samples import MatchedSamples, count_of

OWNERS, CLASSES = ["north", "south"], ["a", "b", "c"]
SECURE = fl.SecureAggregation(*OWNERS, quorum=2)
USUAL = {"rounds": 2, "batch_size": 4, "lr": 0.1, "seed": 3}
POOLED = {"policy": "aggregate", "holders": OWNERS, "owners": OWNERS, "at_least": 2, "min_rows": 3}
OPEN = {"policy": "open"}
NOTES = {
    "kind": "dataset",
    "loader": "item_code:notes",
    "collate_fn": "item_code:padded",
    "classes": CLASSES,
    "models": {"bag": "item_code:Bag"},
}
POINTS = {"kind": "dataset", "loader": "item_code:Points", "classes": CLASSES}
POINTS |= {"models": {"line": "item_code:line"}}
TEXTS = {
    "north": lora_models.rows_of(lora_models.TEXTS, slice(0, 3)),
    "south": lora_models.rows_of(lora_models.TEXTS, slice(3, 8)),
}


def notes_of(count, seed=0, longest=6):
    draw = np.random.default_rng(seed).integers
    texts = [draw(1, 20, draw(1, longest)).tolist() for _ in range(count)]
    return [{"input_ids": text, "labels": at % 3} for at, text in enumerate(texts)]


OWN_NOTES = {"north": notes_of(12, 1), "south": notes_of(15, 2, longest=30)}


def write_images(folder, count):
    pixels = np.random.default_rng(count).integers(0, 256, (count, 9, 7, 3), np.uint8)
    for at, image in enumerate(pixels):
        (folder / CLASSES[at % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / CLASSES[at % 3] / f"{at}.png")
    np.savez(folder.with_suffix(".npz"), x=pixels, y=np.array(CLASSES)[np.arange(count) % 3])


def whole(path):
    examples = sy.data.load(path, classes=CLASSES, image_size=5).train
    return examples.batch(torch.arange(len(examples)))


def data_of(owner):
    notes, points = (each | {"path": "notes.json"} for each in (NOTES, POINTS))
    images = {"classes": CLASSES, "image_size": 5, "models": POINTS["models"]}
    images |= {"plans": {"total": "item_code:total"}}
    texts = {"kind": "tokens", "path": "texts.npz", "models": {"lm": "item_code:adapted"}}
    reordered = {"path": "reversed.json", "classes": CLASSES[::-1]} if owner == "south" else {}
    return {
        "photos": images | OPEN | {"path": "images"},
        "pixels": images | OPEN | {"path": "images.npz"},
        "pooled_photos": images | POOLED | {"path": "images"},
        "budgeted_photos": images | POOLED | {"path": "images", "privacy": {"epsilon": 5}},
        "texts": texts | OPEN,
        "pooled_texts": texts | POOLED | {"pointers": False},
        "notes": notes | OPEN | {"test": "notes.json", "plans": {"total": "item_code:total"}},
        "reordered": notes | OPEN | reordered,
        "pooled": notes | POOLED,
        "budgeted": notes | POOLED | {"privacy": {"epsilon": 5}},
        "asked": notes | {"min_rows": 3, "path": "gaps.json"},
        "faulty": notes | {"path": "faulty.json"},
        "points": points | OPEN,
        "restless": points | POOLED | {"loader": "item_code:Restless"},
    }


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    root = tmp_path_factory.mktemp("items")
    made = Parties(root, {owner: {"data": data_of(owner)} for owner in OWNERS}, holders=OWNERS)
    for owner, notes in OWN_NOTES.items():
        for module in (item_code, lora_models):
            shutil.copy(module.__file__, root / owner)
        files = {
            "notes": notes,
            "reversed": [each | {"labels": 2 - each["labels"]} for each in notes],
            "gaps": [*notes, *[{"input_ids": [4], "labels": -100}] * 2],
            "faulty": [{"input_ids": [7777], "labels": 0}, *notes],
        }
        for name, items in files.items():
            (root / owner / f"{name}.json").write_text(json.dumps(items))
        np.savez(root / owner / "texts.npz", **TEXTS[owner])
        write_images(root / owner / "images", len(notes))
    with made:
        yield made


@pytest.fixture(scope="module")
def cluster(parties):
    with sy.connect(parties.cluster_file()) as connected:
        yield connected


def seeded(factory, *arguments):
    torch.manual_seed(1)
    return factory(*arguments)


def train(cluster, data, model=None, **options):
    return fl.train(model or seeded(item_code.Bag), cluster, data=data, **USUAL | options)


def simulate(clients, model=None, **options):
    if model is None:
        model, options = seeded(item_code.Bag), options | {"collate_fn": item_code.padded}
    return fl.simulate(model, clients, batched=False, **USUAL | options)


def hosted(tmp_path, items, **given):
    (path := tmp_path / "notes.json").write_text(json.dumps(items))
    return HostedData("north", "notes", DataConfig(path=path, **NOTES | {"min_rows": 3} | given))


@pytest.mark.parametrize(("data", "file"), [("photos", "images"), ("pixels", "images.npz")])
def test_images_train_as_their_whole_tensors_do(parties, cluster, data, file):
    model = seeded(item_code.line, 3, 75)
    pairs = {owner: whole(parties.root / owner / file) for owner in OWNERS}
    result, expected = train(cluster, data, model), simulate(pairs, model)
    assert gap(result.model, expected.model) == 0 < gap(result.model, model)
    assert result.scores["train"].loss == pytest.approx(expected.scores["train"].loss, abs=1e-6)
    assert torch.equal(cluster["north"].search(data, "#inputs")[0].get(), pairs["north"][0])
    total = sy.aggregate("total", cluster, data=data)
    assert total == pytest.approx(sum(float(x.sum()) for x, _ in pairs.values()), abs=1e-3)


@pytest.mark.parametrize("file", ["images", "images.npz"])
def test_images_keep_their_row_hashes_and_are_never_read_whole(tmp_path, monkeypatch, file):
    write_images(tmp_path / "images", 12)
    x, y = whole(tmp_path / file)
    config = DataConfig(path=tmp_path / file, classes=CLASSES, image_size=5, min_rows=3)
    data, ledger, sizes = HostedData("north", "photos", config), DifferenceLedger(tmp_path), []
    batch = sy.data.Examples.batch
    monkeypatch.setattr("hushtorch.policy.lazy_rows._CHUNK_NUMBERS", 5 * 75)
    monkeypatch.setattr(
        sy.data.Examples, "batch", lambda own, rows: sizes.append(len(rows)) or batch(own, rows)
    )
    data.check()
    assert data.contents() == "tensors of [12, 3, 5, 5], [12]"
    rows = (a.tobytes() + b.tobytes() for a, b in zip(x.numpy(), y.numpy(), strict=True))
    hashes = np.frombuffer(b"".join(ledger.secret_digest(row, 8) for row in rows), np.int64)
    assert ReportLimits(data, ledger)._hashed("train").tolist() == hashes.tolist()
    assert max(sizes) == 5


def test_a_broken_or_changed_image_is_found(tmp_path, caplog):
    write_images(folder := tmp_path / "images", 6)
    config = DataConfig(path=folder, classes=CLASSES, min_rows=3)
    (data := HostedData("north", "photos", config)).check()
    shutil.copy(folder / "a/0.png", folder / "c/5.png")
    with pytest.raises(sy.WorkerError, match="Its log says why"):
        data.samples("train")[0][:]
    assert "5.png has changed" in caplog.text
    (folder / "b/4.png").write_bytes((folder / "b/4.png").read_bytes()[:90])
    with pytest.raises(sy.WorkerError, match="Its log says why"):
        HostedData("north", "photos", config).check()
    assert "4.png" in caplog.text


def test_ragged_items_train_and_score_as_in_the_simulator(cluster):
    result = train(cluster, "notes", metrics=["auc"])
    expected = simulate(fl.Clients(OWN_NOTES, OWN_NOTES), metrics=["auc"])
    assert gap(result.model, expected.model) == 0 < gap(result.model, seeded(item_code.Bag))
    assert result.scores["test"].metrics == pytest.approx(expected.scores["test"].metrics)


def test_an_owners_labels_are_put_in_the_runs_order(cluster):
    result = train(cluster, "reordered", classes=CLASSES)
    assert gap(result.model, simulate(OWN_NOTES).model) == 0


def test_random_tuples_train_as_in_the_simulator(parties, cluster):
    model = seeded(item_code.line, 3, 2)
    clients = {owner: item_code.Points(parties.root / owner / "notes.json") for owner in OWNERS}
    assert gap(train(cluster, "points", model).model, simulate(clients, model).model) == 0


def test_a_secure_sum_under_min_rows(cluster):
    result = train(
        cluster, "pooled", secure=SECURE, batch_size=None, metrics=["f1"], eval_sets=["train"]
    )
    expected = simulate(OWN_NOTES, batch_size=None)
    assert gap(result.model, expected.model) < 1e-6
    assert result.scores["train"].samples == 27
    assert 0 <= result.scores["train"].metrics["mean_f1"] <= 1
    with pytest.raises(sy.PrivacyError, match="raise the batch size to 3"):
        train(cluster, "pooled", secure=SECURE, batch_size=2)


def test_images_under_min_rows(parties, cluster):
    model, options = seeded(item_code.line, 3, 75), {"batch_size": None}
    pairs = {owner: whole(parties.root / owner / "images") for owner in OWNERS}
    result = train(cluster, "pooled_photos", model, secure=SECURE, **options)
    assert gap(result.model, simulate(pairs, model, **options).model) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("data", ["budgeted", "budgeted_photos"])
def test_dp_sgd_spends_the_budget(parties, cluster, data):
    model = seeded(item_code.Bag) if data == "budgeted" else seeded(item_code.line, 3, 75)
    options = {"secure": SECURE, "privacy": sy.Privacy(epsilon=4), "batch_size": None}
    assert gap(train(cluster, data, model, **options).model, model) > 0
    releases = [each["release"] for each in parties.releases("north")]
    spent = [each.get("epsilon_spent", 0) for each in releases if each["data"] == [data]]
    assert max(spent) == pytest.approx(4, abs=0.05)
    with pytest.raises(sy.PrivacyError, match="budget"):
        train(cluster, data, model, **options)


def test_a_request_counts_the_labelled_rows_and_flops_tell_no_length(parties, cluster):
    with parties.answering() as asked, pytest.warns(sy.DataWarning, match="waits for"):
        result = train(cluster, "asked", rounds=1, eval_every=0)
    rows = {owner: tuple(request.release.rows["asked"]) for owner, request in asked}
    assert rows == {"north": (12, 14), "south": (15, 17)}
    north, south = result.history[-1].costs
    assert north.flops / 12 == south.flops / 15 > 0


def test_a_bad_item_fails_only_after_approval_and_is_not_quoted(parties, cluster):
    with (
        parties.answering() as asked,
        pytest.warns(sy.DataWarning, match="waits for"),
        pytest.raises(sy.WorkerError, match=r"its log says why$"),
    ):
        train(cluster, "faulty", eval_every=0)
    assert asked and "index out of range" in parties.log("north")


def test_items_that_cannot_be_hashed_are_refused(cluster):
    with pytest.raises(sy.PrivacyError, match=r"differ between two reads.*from torch"):
        train(cluster, "restless", seeded(item_code.line, 3, 2), secure=SECURE)


def test_a_data_set_is_only_for_federated_training(cluster):
    for attempt in (
        lambda: cluster["north"].search("notes"),
        lambda: sy.HostedDataset(cluster, "notes"),
        lambda: sy.aggregate("total", cluster, data="notes"),
    ):
        with pytest.raises(sy.HushError, match=r"fl\.train"):
            attempt()
    with pytest.raises(sy.DataError, match="not a table"):
        cluster.table("notes")


@pytest.mark.slow
def test_lora_on_tokens_gives_the_simulators_weights_and_sends_only_adapters(cluster):
    def run(model, rounds):
        with sy.traffic() as sent:
            result = train(cluster, "texts", model, rounds=rounds, batch_size=2)
        expected = simulate(TEXTS, model, rounds=rounds, batch_size=2)
        assert gap(result.model, expected.model) == 0 < gap(result.model, model)
        return sent.coordinator_bytes

    same, other = item_code.adapted(), lora_models.lora("gpt2", torch.bfloat16, seed=5)
    base = sum(each.nbytes for each in same.parameters() if not each.requires_grad)
    once = run(same, 1)
    assert run(same, 2) - once < base
    assert 1.9 * base <= run(other, 1) - once < 2.1 * base  # Its biases are the same zeros.
    assert run(other, 2) - once < 3 * base
    same.get_input_embeddings().weight[0] += 1
    assert 0 < run(same, 1) - once < 3 * same.get_input_embeddings().weight.nbytes


@pytest.mark.slow
def test_lora_on_tokens_in_a_secure_sum(cluster):
    model, options = item_code.adapted(), {"batch_size": None, "rounds": 1}
    result = train(cluster, "pooled_texts", model, secure=SECURE, **options)
    expected = simulate(TEXTS, model, secure=SECURE, **options)
    assert gap(result.model, expected.model) < 1e-6 < gap(result.model, model)


def test_the_trial_is_the_same_for_any_rows(tmp_path):
    def trial(items, **given):
        x, y = (
            MatchedSamples(hosted(tmp_path, items, **given), wire.Names())
            .for_trial(False)
            .batch(slice(None))
        )
        return {name: each.tolist() for name, each in x.items()}, y.tolist()

    alike = [{"input_ids": [5, 6], "labels": 1}] * 4
    ones = {"attention_mask": [[1] * 8] * 2, "input_ids": [[1] * 8] * 2}
    assert trial(alike) == trial(notes_of(9, longest=40)) == (ones, [0, 2])
    assert trial(alike, example="item_code:made_up_note")[0]["input_ids"] == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"collate_fn": None}, "name a `collate_fn` that pads"),
        ({"classes": ["a", "b"]}, "item 2 has the label 2"),
        ({"loader": "builtins:str"}, "Return a map-style data set"),
    ],
)
def test_check_tells_only_the_owner_what_is_wrong(tmp_path, caplog, given, message):
    with pytest.raises(sy.WorkerError, match=r"Its log says why\.$"):
        hosted(tmp_path, notes_of(9), **given).check()
    assert message in caplog.text


def test_a_change_of_a_few_items_is_noticed(tmp_path):
    def why_changed(items):
        limits = ReportLimits(hosted(tmp_path, items), DifferenceLedger(tmp_path))
        return limits.why_changed(wire.PlanJob("any"), records=True)

    notes = notes_of(12)
    assert not why_changed(notes) and not why_changed(notes[::-1])
    assert why_changed(notes[1:]) and why_changed([notes[0] | {"labels": 1}, *notes[1:]])
    assert not why_changed(notes[3:])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("labels_tokens", [False, True])
def test_other_padding_does_not_hide_a_new_text(tmp_path, side, labels_tokens):
    def why_changed(notes, length):
        def padded(row, filler):
            gap = [filler] * (length - len(row))
            return gap + row if side == "left" else row + gap

        texts = [each["input_ids"] for each in notes]
        np.savez(
            path := tmp_path / "notes.npz",
            input_ids=[padded(each, length) for each in texts],
            attention_mask=[padded([1] * len(each), 0) for each in texts],
            labels=[padded(e["input_ids"], -100) if labels_tokens else e["labels"] for e in notes],
        )
        data = HostedData("north", "notes", DataConfig(path=path, kind="tokens", min_rows=3))
        limits = ReportLimits(data, DifferenceLedger(tmp_path))
        return limits.why_changed(wire.PlanJob("any"), records=True)

    notes = notes_of(15)
    assert not why_changed(notes[:12], 6) and not why_changed(notes[:12], 8)
    assert "fewer than 3 rows" in why_changed(notes[:13], 9)
    assert not why_changed(notes, 10)


def test_an_item_that_changes_during_a_session_is_refused(tmp_path):
    data = hosted(tmp_path, notes := notes_of(6), loader="item_code:Points", collate_fn=None)
    samples = data.items("train").for_work
    assert count_of(data, "train") == 6 and not torch.equal(samples[0][0], samples[0][0])
    data.config.path.write_text(json.dumps([notes[0] | {"labels": 1}, *notes[1:]]))
    with pytest.raises(sy.DataError, match="item 0 has changed"):
        samples[0]


def test_a_class_of_tokens_is_counted_in_rows(tmp_path):
    limits = ReportLimits(hosted(tmp_path, []), DifferenceLedger(tmp_path))
    tags = torch.tensor([[0, 1, 0, -100]] * 3)
    assert not limits.has_small_class(tags)
    assert limits.has_small_class(torch.cat([tags, torch.tensor([[2, 2, 2, 2]])]))
    assert limits.has_small_class(torch.tensor([[1.0, 1], *[[1, 0]] * 3, *[[0, 0]] * 3]))


def setup_of(folder, data):
    for name in ("north", "analyst"):
        keys.make_keys(name, folder)
    (folder / "notes.json").write_text(json.dumps(notes_of(12)))
    config = {"version": 2, "name": "north", "coordinators": {"analyst": {}}}
    config["data"] = {"notes": data | {"path": "notes.json"}}
    (folder / "worker.toml").write_text(toml(config))
    return read_setup(folder / "worker.toml")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"kind": "dataset"}, "loader: name a function"),
        ({"kind": "tokens", "loader": "a:b"}, 'loader: it needs kind = "dataset"'),
        ({"classes": CLASSES, "collate_fn": "a:b"}, "collate_fn: it needs kind"),
    ],
)
def test_a_config_with_misplaced_code_is_refused(tmp_path, data, message):
    with pytest.raises(ConfigError, match=message):
        setup_of(tmp_path, data)


def test_the_terms_of_a_data_set(tmp_path):
    setup = setup_of(tmp_path, NOTES | {"label": "y", "example": "notes.py"})
    told = " ".join(" ".join(terms.of_data(setup.config, setup.config.data["notes"])).split())
    assert "only for fl.train" in told and "item_code:notes" in told and "Not stopped" not in told
    found = {each.key: each.is_mistake for each in checks.findings(setup)}
    assert found == {"data.notes.label": False, "data.notes.example": True}
