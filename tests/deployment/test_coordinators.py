"""A data set's `coordinators`, `on_request` and older plans, on real workers."""

import json
import shutil
import sys

import pytest
import torch
from clinics import NORTH, ROLES, SOUTH, hosted, shared, table
from formats import programs
from formats.test_released_files import RELEASED, StoredParties
from parties import Parties, wait_for

import hushtorch as sy
from hushtorch.cli.main import main
from hushtorch.tables.analysis import words_tag

pytestmark = pytest.mark.slow
NOTIFY = """
import os, pathlib, sys
pathlib.Path("draft").write_text(sys.stdin.read())
os.rename("draft", os.environ["HUSHTORCH_REQUEST_ID"] + ".json")
"""


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    root, both = tmp_path_factory.mktemp("coordinators"), ["analyst", "student"]
    (root / "ids.csv").write_text("id,a\n1,1\n2,2\n")
    ids = {"path": root / "ids.csv", "key": "id", "labelled": False, **ROLES}
    north = {
        "patients": table(root / "n.csv", NORTH, **ROLES, coordinators=["analyst"], tags=["#a"]),
        "ids": ids | {"coordinators": ["analyst"]},
        "lent": table(root / "n.csv", NORTH, **ROLES, coordinators=both),
    }
    south = {"patients": table(root / "s.csv", SOUTH, **ROLES), "ids": ids}
    south |= {"south_patients": south["patients"], "south_ids": ids}
    workers = {
        "north": {"data": north, "on_request": [sys.executable, "-S", "-c", NOTIFY]},
        "south": {"data": south, "on_request": ["./absent"]},
        "dealer": {},
    }
    with Parties(root, workers, both, **ROLES) as started:
        yield started


def outcome(work, name):
    try:
        return repr(work(name)).replace(name, "NAME")
    except sy.HushError as error:
        return repr(error).replace(name, "NAME")


def test_to_another_coordinator_it_is_like_data_that_does_not_exist(parties):
    with sy.connect(parties.cluster_file()) as cluster:
        assert cluster["north"].search("#a") and len(cluster.join("ids", "ids")) == 2
    with sy.connect(parties.cluster_file("student")) as cluster:
        north = cluster["north"]
        assert not north.search("#a") and len(north.search("#inputs")) == 1
        for work in [
            north.search,
            lambda name: north.search(words_tag(name, "train")),
            lambda name: cluster.table(name, owners=["north"]),
            lambda name: cluster.join(name, name),
            lambda name: sy.aggregate("totals", [north, cluster["south"]], data=name),
        ]:
            assert outcome(work, "patients") == outcome(work, "south_patients")
            assert outcome(work, "ids") == outcome(work, "south_ids")


def test_saved_shares_and_a_plan_are_no_use_to_a_coordinator_that_was_removed(parties):
    def total():
        return sy.load("rows", workers=cluster.holders).sum(0).decrypt()

    with sy.connect(parties.cluster_file("student")) as cluster:
        sy.save(shared(cluster, hosted(cluster, name="lent")), "rows")
        with parties.answering("north", always=True):
            total()
        assert torch.equal(total(), NORTH.sum(0))
    config = parties.config("north")
    config.write_text(config.read_text().replace('["analyst", "student"]', '["analyst"]'))
    parties.kill("north")
    parties.start("north")
    with (
        sy.connect(parties.cluster_file("student")) as cluster,
        parties.answering() as asked,
        pytest.raises(sy.PrivacyError, match="'north' does not let 'student' use"),
    ):
        total()
    assert not asked
    assert main(["log", "--config", str(config), "--verify"]) == 0


def test_the_owners_program_hears_of_a_request_and_its_failure_stops_nothing(parties):
    with sy.connect(parties.cluster_file()) as cluster, parties.answering() as asked:
        assert torch.equal(hosted(cluster).get(), NORTH)
        with parties.logging("south", "on_request could not start './absent'"):
            assert torch.equal(hosted(cluster, "south").get(), SOUTH)
    request = asked[0][1]
    wait_for((told := parties.root / "north" / f"{request.id}.json").exists)
    told = json.loads(told.read_text())
    assert (told["id"], told["release"]["data"]) == (request.id, ["patients"])


def test_under_version_2_only_the_older_plans_of_weights_still_release(tmp_path):
    parties = StoredParties(shutil.copytree(RELEASED, tmp_path / "files"))
    config, plans = parties.config("north"), programs.plans()
    text = config.read_text().replace("version = 1", "version = 2")
    config.write_text(text.replace("[data.patients]", "[data.patients]\nmin_rows = 4"))
    with (
        parties,
        sy.connect(parties.cluster_file()) as study,
        parties.answering(approves=False) as asked,
    ):
        plans["tree, served model"][0](study)
        with pytest.raises(sy.PrivacyError, match="denied"):
            plans["pointers, func2plan"][0](study)
    ((_, request),) = asked
    assert "is from an earlier hushtorch" in request.release.warnings[-1]
