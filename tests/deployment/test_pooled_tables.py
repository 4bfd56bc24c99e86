"""`cluster.table`, on real workers."""

import json

import pandas as pd
import pytest
import torch
from frames import assert_same, people
from parties import Parties

import hushtorch as sy
from hushtorch.tables.analysis import words_tag

FRAME = people(50)[["age", "income", "job", "ill"]].assign(id=range(1000, 1050))
FIELDS = [
    {"name": "age", "type": "integer", "constraints": {"minimum": 0, "maximum": 120}},
    {"name": "income", "type": "number"},
    {"name": "job", "type": "string", "categories": ["pilot", "vet", "cook", "nurse"]},
    {"name": "ill", "type": "integer", "constraints": {"required": True, "enum": [0, 1]}},
    {"name": "id", "type": "integer"},
]
OWNERS = ["north", "south"]
WORDS = words_tag("closed", "train")


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    root, roles = tmp_path_factory.mktemp("pooled"), {"holders": OWNERS, "dealer": "dealer"}
    typed = roles | {"path": "rows.csv", "schema": "same.json"}
    data = {
        "people": typed | {"key": "id"},
        "open": typed | {"policy": "open"},
        "unlike": typed | {"schema": "own.json"},
        "plain": roles | {"path": "plain.csv", "policy": "open"},
        "closed": typed | {"key": "id", "pointers": False},
        "numbers": roles | {"path": "plain.csv", "classes": [0, 1], "pointers": False},
        "unshared": {"path": "plain.csv", "labelled": False},
    }
    parties = Parties(
        root, {"north": {"data": data}, "south": {"data": data}, "dealer": {}}, **roles
    )
    backwards = [
        f | {"categories": f["categories"][::-1]} if "categories" in f else f for f in FIELDS
    ]
    unlike = [FIELDS[0] | {"type": "number"}, *FIELDS[1:]]
    for owner, rows, same, own in [
        ("north", FRAME[:30], FIELDS, FIELDS),
        ("south", FRAME[30:].iloc[:, ::-1], backwards[::-1], unlike),
    ]:
        rows.to_csv(root / owner / "rows.csv", index=False)
        rows[["age", "ill"]].to_csv(root / owner / "plain.csv", index=False)
        for name, fields in {"same": same, "own": own}.items():
            (root / owner / f"{name}.json").write_text(json.dumps({"fields": fields}))
    with parties:
        yield parties


@pytest.fixture(scope="module")
def cluster(parties):
    with sy.connect(parties.cluster_file()) as cluster:
        yield cluster


def test_columns_and_categories_are_matched_by_name_and_each_owner_is_asked_once(parties, cluster):
    table = cluster.table("people")
    assert (len(table), table.columns) == (50, ["age", "income", "job", "ill"])
    with parties.answering(*OWNERS) as asked:
        assert_same(table.groupby("job").mean(), FRAME.drop(columns="id").groupby("job").mean())
    assert sorted(owner for owner, _ in asked) == OWNERS
    with parties.answering("south", approves=False), pytest.raises(sy.PrivacyError):
        table.crosstab("job", "ill")


def test_ranges_come_from_the_schema(cluster):
    table = cluster.table("open", owners=["south"])
    found = table.histogram("age", 2)
    assert found.index.right.tolist() == [60, 120]
    assert found["count"].tolist() == [(FRAME.age[30:] < 60).sum(), (FRAME.age[30:] >= 60).sum()]
    assert_same(table.crosstab("age", "ill"), pd.crosstab(FRAME.age[30:], FRAME.ill[30:]))
    with pytest.raises(sy.UsageError, match="no minimum and maximum"):
        table.histogram("income", 2)
    with pytest.raises(sy.UsageError, match="does not list"):
        table.groupby("income")


def test_a_table_of_numbers_needs_no_schema(cluster):
    assert_same(cluster.table("plain").describe(), FRAME[["age", "ill"]].describe())


def test_other_searches_find_what_they_did(cluster):
    cluster.table("plain")
    assert len(cluster["north"].search("plain")) == 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["unlike"], sy.DataError, "'age' has the type integer at 'north' and number at 'south'"),
        (["nothing"], sy.DataError, "no worker of the cluster hosts"),
        (["people", ["dealer"]], sy.DataError, "'dealer' hosts no data as 'people'"),
        (["people", "north"], sy.UsageError, "must list"),
        (["unshared"], sy.PrivacyError, "holders"),
    ],
)
def test_a_table_that_cannot_be_pooled_is_refused(cluster, arguments, error, message):
    with pytest.raises(error, match=message):
        cluster.table(*arguments)


def test_a_table_with_no_pointers_is_pooled_and_trained_on(parties, cluster):
    with parties.answering():
        assert_same(cluster.table("closed").describe(), FRAME.drop(columns="id").describe())
        model = torch.nn.Linear(1, 2)
        rows = sy.HostedDataset(cluster, "numbers")
        result = sy.fit(model, rows, batch_size=None, lr=1e-3, standardise=False)
        (trained,) = result.reveal(result.model)
    ages, ill = (torch.tensor(FRAME[name].to_numpy()) for name in ("age", "ill"))
    torch.nn.functional.cross_entropy(model(ages[:, None].float()), ill.long()).backward()
    expected = model.weight - 1e-3 * model.weight.grad
    torch.testing.assert_close(trained.model.weight, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("op", [torch.sum, torch.nonzero, lambda x: x[0], lambda x: x.add_(1)])
@pytest.mark.parametrize("path", ["inputs", "words", "revealed to its owner"])
def test_with_no_pointers_no_op_runs_on_plain_values(parties, op, path):
    """Their time could tell the values, and no person would be asked."""
    with sy.connect(parties.cluster_file()) as cluster:
        north = cluster["north"]
        if path == "revealed to its owner":
            x = cluster.table("closed", owners=["north"])["age"].reveal_to(north)
        else:
            (x,) = north.search(*["closed", "#inputs"] if path == "inputs" else [WORDS])
        with parties.answering() as asked, pytest.raises(sy.HushError, match="pointers = false"):
            op(x).get()
        assert not asked
