"""`cluster.join` on real workers, against pandas' merge."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from parties import Parties

import hushtorch as sy
from hushtorch.runtime.coordinator import rpc

pytestmark = pytest.mark.slow
OWNERS = ["bank", "shop"]
ROLES = {"holders": OWNERS, "dealer": "dealer"}
RNG = np.random.default_rng(0)
ACCOUNTS = pd.DataFrame(
    {
        "id": RNG.permutation(90)[:60] + 2**55,
        "number": np.arange(60),
        "income": RNG.lognormal(10.5, 1, 60).round(2),
        "age": RNG.integers(18, 90, 60),
        "job": RNG.choice(["cook", "nurse", "pilot"], 60),
    }
)
PURCHASES = pd.DataFrame(
    {
        "age": RNG.integers(0, 9, 50),
        "id": RNG.permutation(90)[:50] + 2**55,
        "spent": np.where(RNG.random(50) < 0.2, np.nan, RNG.normal(0, 300, 50).round(2)),
    }
)
MERGED = ACCOUNTS.merge(PURCHASES, on="id").drop(columns="id")
_TYPES = {
    "id": {"type": "integer"},
    "number": {"type": "integer"},
    "age": {"type": "integer"},
    "job": {"type": "string", "categories": ["pilot", "cook", "nurse"]},
}
_FILES = {
    "bank": {
        "names": "last,first,a\nNg,Jos\xe9,1\nLee,Ann,2\nAnn,Lee,3\nOkafor,Ada,4\n",
        "ids": "id,a\n7,1\n8,2\n123,3\n",
    },
    "shop": {
        "names": "first,last,b\n Ann ,Lee,20\nJose\u0301,Ng,10\nada,Okafor,40\n",
        "ids": "customer,b\n007,10\n123.0,30\n8,20\n",
        "strangers": "id,b\n1,1\n2,2\n",
        "twice": "id,b\n7,1\nHidden,2\nHidden,3\n",
        "members": "id\n8\n9\n",
    },
}


def _hosted(name, key="id", **others):
    return {"path": f"{name}.csv", "key": key, "labelled": False} | ROLES | others


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    def typed(name, **others):
        return _hosted(name, schema=f"{name}.json", **others)

    apart = {"holders": ["alice", "bob", "shop"]}
    bank = {
        "accounts": typed("accounts", tags=["#people"]),
        "apart": typed("accounts", **apart),
        "names": _hosted("names", ["last", "first"]),
        "ids": _hosted("ids"),
        "keyless": {"path": "ids.csv", "labelled": False} | ROLES,
        "choosy": _hosted("ids", join_with=["alice"]),
    }
    shop = {
        "purchases": typed("purchases", tags=["#people"]),
        "apart": typed("purchases", **apart),
        "names": _hosted("names", ["first", "last"]),
        "customers": _hosted("ids", "customer"),
        **{name: _hosted(name) for name in ("strangers", "twice", "members")},
    }
    workers = {"bank": {"data": bank}, "shop": {"data": shop}, "alice": {}, "bob": {}, "dealer": {}}
    far = {"data": {"far": _hosted("ids")}, "peers": {name: {} for name in OWNERS}}
    parties = Parties(tmp_path_factory.mktemp("join"), workers | {"far": far})
    for owner, name, frame in [("bank", "accounts", ACCOUNTS), ("shop", "purchases", PURCHASES)]:
        frame.to_csv(parties.root / owner / f"{name}.csv", index=False)
        fields = [{"name": each} | _TYPES.get(each, {"type": "number"}) for each in frame]
        (parties.root / owner / f"{name}.json").write_text(json.dumps({"fields": fields}))
        for file, text in _FILES[owner].items():
            (parties.root / owner / f"{file}.csv").write_text(text)
    (parties.root / "far/ids.csv").write_text(_FILES["bank"]["ids"])
    with parties:
        yield parties


@pytest.fixture(scope="module")
def cluster(parties):
    with sy.connect(parties.cluster_file()) as cluster:
        yield cluster


def revealed(parties, table, *names):
    with parties.answering(*OWNERS):
        return torch.stack([table[name].float() for name in names], 1).decrypt()


@pytest.mark.parametrize("tags", [("accounts", "purchases"), ("#people",) * 2, ("apart",) * 2])
def test_it_has_the_rows_of_pandas_merge(parties, cluster, tags):
    table = cluster.join(*tags, on="id")
    assert (len(table), [*table.columns]) == (len(MERGED), [*MERGED])
    with parties.answering(*OWNERS):
        found = pd.DataFrame(table.tensor().decrypt(), columns=table.features())
    found = found.sort_values("number")
    expected = MERGED.assign(
        spent=MERGED.spent.fillna(MERGED.spent.mean()),
        **{"spent=missing": MERGED.spent.isna(), "job=pilot": MERGED.job == "pilot"},
    ).drop(columns="job")
    np.testing.assert_allclose(found[[*expected]], expected.astype(float), rtol=1e-6, atol=1e-3)


def test_the_order_is_new_each_time(parties, cluster):
    first, second = (
        revealed(parties, cluster.join("accounts", "purchases"), "number") for _ in range(2)
    )
    assert not torch.equal(first, second) and not torch.equal(first, first.sort(0).values)


@pytest.mark.parametrize(
    ("tags", "keys", "rows"),
    [
        (("names", "names"), {"on": ["last", "first"]}, [[1, 10], [2, 20]]),
        (("ids", "customers"), {"left_on": "id", "right_on": "customer"}, [[2, 20], [3, 30]]),
    ],
)
def test_keys_as_people_write_them(parties, cluster, tags, keys, rows):
    assert sorted(revealed(parties, cluster.join(*tags, **keys), "a", "b").tolist()) == rows


def test_a_table_of_keys_alone_picks_the_other_ones_rows(parties, cluster):
    table = cluster.join("members", "ids")
    assert [*table.columns] == ["a"] and revealed(parties, table, "a").tolist() == [[2]]


def test_owners_and_suffixes(cluster):
    table = cluster.join("#people", "#people", owners=["shop", "bank"], suffixes=("_shop", ""))
    assert [*table.columns] == ["age_shop", "spent", "number", "income", "age", "job"]


@pytest.mark.parametrize(
    ("tags", "options", "kind", "message"),
    [
        (("ids", "strangers"), {}, sy.DataError, "no row of 'ids' at 'bank' has the key"),
        (("ids", "nothing"), {}, sy.DataError, "no worker of the cluster hosts data as 'nothing'"),
        (("ids", "#people"), {}, sy.UsageError, "'bank' and 'shop' each host '#people'"),
        (("ids", "ids"), {}, sy.UsageError, "'bank' owns both sides"),
        (("ids", "members"), {"owners": OWNERS[::-1]}, sy.UsageError, "'shop' hosts no data"),
        (("ids", "members"), {"on": "a"}, sy.UsageError, r"Pass on=\['id'\]"),
        (("ids", "members"), {"left_on": "id"}, sy.UsageError, "both left_on= and right_on="),
        (("names", "names"), {"on": "last"}, sy.UsageError, r"Pass on=\['last', 'first'\]"),
        (("ids", "customers"), {}, sy.UsageError, r"left_on=\['id'\], right_on=\['customer'\]"),
        (("ids", "names"), {"owners": OWNERS}, sy.UsageError, "keys of as many columns"),
        (("#people", "#people"), {"suffixes": ("", "")}, sy.UsageError, "would be named 'age'"),
        (("keyless", "members"), {}, sy.PrivacyError, 'may not be joined.*key = "id"'),
        (("ids", "far"), {}, sy.WorkerError, r"no link to '(far|dealer)'.*\[peers\]"),
        (("choosy", "members"), {}, sy.PrivacyError, "with a table of 'shop'"),
        (("ids", "apart"), {"owners": OWNERS}, sy.PrivacyError, "may be shared only among"),
    ],
)
def test_refusals(cluster, tags, options, kind, message):
    with pytest.raises(kind, match=message):
        cluster.join(*tags, **options)
    assert len(cluster.join("ids", "members")) == 1


def test_only_the_owner_hears_what_is_wrong_with_its_keys(parties, cluster):
    with parties.logging("shop", "has the same 'id' as"), pytest.raises(sy.WorkerError) as caught:
        cluster.join("ids", "twice")
    assert str(caught.value) == "worker 'shop' cannot read its data 'twice'. Its log says why."
    assert "same 'id'" not in parties.log("bank")


def test_a_step_is_not_run_twice(parties, monkeypatch):
    with sy.connect(parties.cluster_file()) as cluster:
        listings = cluster.catalogue("#people")
        monkeypatch.setattr(cluster, "catalogue", lambda tag: listings)
        monkeypatch.setattr(rpc, "next_number", lambda: 2**40)
        cluster.join("#people", "#people")
        logged = len(parties.releases("bank"))
        with pytest.raises(sy.WorkerError, match=r"step \d+ has already run"):
            cluster.join("#people", "#people")
    assert len(parties.releases("bank")) == logged


def test_no_pointer_reaches_the_key(parties, cluster):
    (inputs,) = cluster["bank"].search("ids")
    with parties.answering("bank"):
        assert inputs.get().tolist() == [[1], [2], [3]]


def test_each_owner_logs_it(parties, cluster):
    with parties.logging("shop", f"{len(MERGED)} rows of 'purchases' matched"):
        cluster.join("accounts", "purchases")
    for owner, other, rows in [("bank", "shop", "50 rows"), ("shop", "bank", "60 rows")]:
        entry = parties.releases(owner)[-1]
        assert (entry["event"], entry["release"]["other_owners"]) == ("joined", [other])
        assert rows in entry["release"]["what"]


@pytest.mark.parametrize("column", ["income", "age_y"])
@pytest.mark.parametrize("refuser", OWNERS)
def test_either_owner_can_refuse_any_column(parties, cluster, column, refuser):
    secret, (other,) = cluster.join("accounts", "purchases")[column].sum(), {*OWNERS} - {refuser}
    with (
        parties.answering(other),
        parties.answering(refuser, approves=False),
        pytest.raises(sy.PrivacyError, match=f"to '{refuser}' was denied"),
    ):
        secret.decrypt()


def test_a_save_keeps_the_order_and_both_owners(parties, cluster):
    numbers = cluster.join("accounts", "purchases")["number"] * 1
    sy.save(numbers, "joined")
    with parties.answering(*OWNERS):
        expected = numbers.decrypt()
    with sy.connect(parties.cluster_file()) as later, parties.answering(*OWNERS) as asked:
        loaded = sy.load("joined", workers=[later[name] for name in OWNERS])
        assert torch.equal(loaded.decrypt(), expected)
    assert {owner for owner, _ in asked} == {*OWNERS}


def test_an_approved_plan_holds_in_a_later_session_and_for_these_tables_alone(parties):
    def ask(right_tag, **answer):
        with sy.connect(parties.cluster_file()) as cluster:
            keys = {"left_on": "id", "right_on": "customer"} if right_tag == "customers" else {}
            first = cluster.join("ids", right_tag, **keys)["a"].sum()
            with parties.answering(*OWNERS, **answer) as asked:
                return first.decrypt().item(), {owner for owner, _ in asked}

    assert ask("customers", always=True) == (5, {*OWNERS})
    assert ask("customers") == (5, set())
    assert ask("members") == (2, {*OWNERS})
