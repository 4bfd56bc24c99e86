"""Clients' tables with categories, gaps and ids, in every format."""

import pandas as pd
import pytest

from hushtorch import data
from hushtorch import federated as fl
from hushtorch.errors import DataError, DataWarning

pytestmark = pytest.mark.filterwarnings("error::hushtorch.errors.DataWarning")
NORTH = pd.DataFrame({"age": [30, 50], "job": ["cook", "cook"], "outcome": ["ill", "well"]})
SOUTH = pd.DataFrame({"job": ["nurse"], "age": [None], "outcome": ["well"]})
SCHEMA = {
    "fields": [
        {"name": "age", "type": "number", "constraints": {"minimum": 0, "maximum": 100}},
        {"name": "job", "categories": ["nurse", "cook", "vet"], "constraints": {"required": True}},
        {"name": "outcome", "categories": ["well", "ill"]},
    ]
}


def inputs(clients):
    return {client: x.tolist() for client, (x, _) in clients.items()}


@pytest.mark.parametrize("name", ["south.csv", "south.csv.gz", "south.xlsx", "south.parquet"])
def test_clients_with_files_of_their_own_share_one_encoding(name, tmp_path):
    NORTH.to_csv(tmp_path / "north.csv", index=False)
    save = {"south.xlsx": SOUTH.to_excel, "south.parquet": SOUTH.to_parquet}.get(name, SOUTH.to_csv)
    save(tmp_path / name, index=False)
    clients = fl.load_csv_folder(tmp_path)
    assert clients.columns == ("age", "age=missing", "job=cook", "job=nurse")
    assert inputs(clients) == {"north": [[30, 0, 1, 0], [50, 0, 1, 0]], "south": [[40, 1, 0, 1]]}
    assert clients.inferred == ("classes", "schema")
    stated = fl.load_csv_folder(tmp_path, schema=SCHEMA, split=0.5)
    assert (inputs(stated)["south"], stated.class_names) == ([[50, 1, 1, 0, 0]], ("well", "ill"))
    assert (stated.inferred, stated.encoding.names) == ((), stated.columns)


def test_the_workbook_that_a_csv_file_came_from_is_not_a_second_client(tmp_path):
    NORTH.to_csv(tmp_path / "north.csv", index=False)
    NORTH.to_excel(tmp_path / "north.xlsx", index=False)
    with pytest.warns(DataWarning, match=r"north.xlsx is not read as a client"):
        assert dict(fl.load_csv_folder(tmp_path).sizes) == {"north": 2}


def test_options_reach_every_file(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("id;größe;y\nP1;1,5;2,25\n", "cp1252")
    clients = fl.load_csv_folder(tmp_path, encoding="cp1252", drop="id", task="regression")
    assert (clients.columns, clients.classes) == (("größe",), None)
    assert [each.tolist() for each in clients["b"]] == [[[1.5]], [2.25]]


@pytest.mark.parametrize("schema", [None, SCHEMA])
def test_client_ids_stay_exact(schema):
    ids = ["00123", "123", str(2**53), str(2**53 + 1)]
    clients = fl.load_csv(pd.concat([NORTH] * 2).assign(site=ids), "site", schema=schema)
    assert sorted(clients) == sorted(ids) and "site" not in clients.columns


def test_partitioning_by_a_tables_column():
    frame = pd.concat([NORTH, SOUTH]).assign(site=[2**24, 2**24 + 1, 2**24 + 1])
    with pytest.warns(DataWarning, match="float32"):
        examples = data.load(frame, label="outcome").train
    for column, sizes in [("site", {2**24: 1, 2**24 + 1: 2}), ("job", {"cook": 2, "nurse": 1})]:
        assert dict(fl.partition(examples, by="column", column=column).sizes) == sizes
    with pytest.raises(DataError, match="sample 2 has no key"):
        fl.partition(examples, by="column", column="age")
