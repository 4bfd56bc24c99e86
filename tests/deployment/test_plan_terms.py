"""The owner's commands against sessions' queues, with no workers: ids, plans, and what is shown."""

import datetime
import io
import json
import os
import pwd
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from hushtorch.accounting import GaussianMechanism
from hushtorch.cli.main import main
from hushtorch.errors import PrivacyError, UsageError
from hushtorch.policy import log_entry
from hushtorch.policy.approval_queue import ApprovalQueue, OwnerRules
from hushtorch.policy.budget import BudgetLedger
from hushtorch.policy.datasets import DataPolicy, PrivacyBudget
from hushtorch.policy.release import Release
from hushtorch.policy.state_folder import StateFolder

OPS_ONLY = Release("values", "the coordinator analyst", ["patients"], [(2,)], [], plan_digest="00")
PINNED = replace(OPS_ONLY, pinned_plan="01", open_plan="02")
SECRET = replace(OPS_ONLY, open_plan="03", has_secret_inputs=True)
STRICT = OwnerRules({"patients": DataPolicy(min_rows=10)}, ["analyst", "south"], is_strict=True)
OLDER = OwnerRules({"patients": DataPolicy()})
ACCOUNT = pwd.getpwuid(os.getuid()).pw_name
CONFIG = """name = "north"
state = "."
[coordinators.analyst]
[data.patients]
path = "patients.csv"
privacy = { epsilon = 3.0 }
"""


class Owner:
    def __init__(self, folder, capsys):
        self.state, self._capsys = StateFolder(folder), capsys
        self.state.create()
        self.config = folder / "worker.toml"
        self.config.write_text(CONFIG)

    def command(self, *arguments):
        status = main([arguments[0], "--config", str(self.config), *arguments[1:]])
        printed = self._capsys.readouterr()
        return printed.err if status else printed.out

    def queue(self, rules=STRICT, coordinator="analyst"):
        """Its coordinator withdraws whatever has no answer at once."""
        state = StateFolder(self.state.folder)
        return ApprovalQueue(state, "north", coordinator, (), 60, lambda seconds: True, rules)

    def leaves(self, release, announce=None, rules=STRICT, coordinator="analyst", **options):
        try:
            self.queue(rules, coordinator).ask(release, announce, **options)
        except PrivacyError:
            return False
        return True

    def answer(self, release, *flags, by_id=True, **options):
        """What `approve` prints for a request of this release."""
        printed = []

        def approve(request):
            printed.append(self.command("approve", *[request] * by_id, *flags))

        self.leaves(release, approve, **options)
        return printed[0]

    @property
    def last(self):
        return json.loads(self.state.log_file.read_text().splitlines()[-1])


@pytest.fixture
def owner(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)
    return Owner(tmp_path, capsys)


def test_a_verified_analysis_is_named_in_place_of_its_steps(owner):
    release = replace(PINNED, analysis="describe", listing=["a = patients.table"])
    shown = owner.answer(release, by_id=False)
    assert "  Verified to be:  describe" in shown.splitlines() and "Steps:" not in shown


def test_a_request_shows_what_it_rests_on(owner):
    release = replace(
        PINNED,
        rows={"patients": (1, 4370)},
        columns=["age", "dose"],
        numbers_in=2,
        listing=["a = patients[7:8]", "b = mean(a, 0)"],
        warnings=["it could be a single row"],
        purpose='a "mean"\n  Rows: all\x1b[2J\u202e' + " " * 200 + "x" * 9000,
    )
    lines = owner.answer(release, by_id=False).splitlines()
    for line in [
        "  Rows:            1 of 4370 rows",
        "  Columns:         age, dose",
        "  Numbers:         2 out, from 2 of yours",
        "  Steps:           a = patients[7:8]",
        "                   b = mean(a, 0)",
        "  Warning:         it could be a single row",
    ]:
        assert line in lines
    (purpose,) = [line for line in lines if "Rows: all" in line]
    assert purpose.startswith(r'  Claimed purpose: "a \"mean\"\n Rows: all\x1b[2J\u202e xxx')
    assert purpose.endswith("claim, which nothing checks)") and len(purpose) < 600
    assert all(map(str.isprintable, owner.command("log").splitlines()))


def test_the_encoders_ops_are_shown_only_if_steps_are_missing(owner):
    release = replace(PINNED, ops=["aten.round_", "Share", "Sum"], listing=["sum(patients)"])
    assert "  Ops:             Share, Sum\n" in owner.answer(release)
    for listing in [], ["(9 more steps, each named _)", "sum(_)"]:
        assert "aten.round_, Share" in owner.answer(replace(release, listing=listing))


def test_an_id_that_was_read_cannot_be_given_to_another_request(owner):
    read = []
    assert not owner.leaves(PINNED, lambda _: read.extend(owner.state.waiting()), request_id="aa")

    def answer_the_first(request):
        assert request == "aa-2"
        assert "no waiting request 'aa'" in owner.command("approve", "aa")
        for stale in (read[0], replace(read[0], id=request)):
            with pytest.raises(UsageError, match="not waiting any more"):
                owner.state.answer(stale, approves=True)

    owner.state.sweep()
    assert not owner.leaves(SECRET, answer_the_first, request_id="aa")
    assert owner.last["event"] == "withdrawn"


def test_sessions_that_wait_under_one_id_get_their_own_answers(owner):
    def ask_again(first):
        assert owner.leaves(SECRET, lambda it: owner.command("approve", it), request_id="aa")
        assert [each.id for each in owner.state.waiting()] == [first]

    assert not owner.leaves(PINNED, ask_again, request_id="aa")
    with ThreadPoolExecutor(8) as pool:
        assert len({*pool.map(owner.state.reserve_id, ["bb"] * 40)}) == 40


@pytest.mark.parametrize(
    "wanted", ["../plans/x", "/x", "a.b", "AA", "aa-2", "-h", "a\n", "a" * 999]
)
def test_an_id_from_outside_names_no_path_and_no_flag(owner, wanted):
    ids = []
    owner.leaves(PINNED, ids.append, request_id=wanted)
    assert len(bytes.fromhex(*ids)) == 4
    assert [path.name for path in (owner.state.folder / "ids").iterdir()] == ids


def test_a_plan_holds_only_for_what_it_pins_and_for_its_coordinator(owner):
    assert owner.answer(PINNED, "--always", request_id="aa").endswith("Approved for good.\n")
    assert (owner.last["event"], owner.last["approver"]) == ("released, on approval", ACCOUNT)
    assert owner.leaves(PINNED)
    assert (owner.last["plan"], owner.last["approver"]) == ("aa", ACCOUNT)
    assert not owner.leaves(PINNED, coordinator="south")
    for change in [
        {"pinned_plan": "ff"},
        {"pinned_plan": None, "has_secret_inputs": True},
        {"recipient": "the worker south"},
    ]:
        assert not owner.leaves(replace(PINNED, **change))


def test_secret_inputs_are_left_free_only_on_request(owner):
    said = owner.answer(SECRET, "--always")
    assert "only this release" in said and "--free-inputs" in said
    assert owner.last["event"] == "released, on approval"
    assert not owner.state.plans() and not owner.leaves(SECRET)
    owner.answer(SECRET, "--always", "--free-inputs")
    assert "Secret inputs are free" in owner.command("approve", "--plans")
    assert owner.leaves(SECRET) and not owner.leaves(replace(SECRET, open_plan="ff"))


def test_weights_are_served_by_their_ops(owner):
    served = replace(SECRET, is_of_samples=False)
    owner.answer(served, "--always")
    assert owner.leaves(replace(served, open_plan="ff"))
    assert not owner.leaves(SECRET)


def test_a_plan_that_pins_nothing_does_not_count_under_a_strict_policy(owner):
    assert "without --always" in owner.answer(OPS_ONLY, "--always")
    owner.answer(OPS_ONLY, "--always", rules=OLDER)
    assert owner.leaves(PINNED, rules=OLDER)
    assert "leaves public operands and the other owners free" in owner.answer(PINNED, "--always")
    assert owner.leaves(PINNED)


def test_uses_are_exact_among_sessions(owner):
    owner.answer(PINNED, "--always", "--uses", "9")

    def over_budget():
        raise PrivacyError

    assert owner.leaves(PINNED) and not owner.leaves(PINNED, spend=over_budget)
    assert "Uses left:       8 of 9" in owner.command("approve", "--plans")
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(owner.leaves, [PINNED] * 24)) == 8
    assert "has no uses left" in owner.answer(PINNED, "--deny")
    assert (owner.last["event"], owner.last["approver"]) == ("denied", ACCOUNT)
    assert not owner.state.log.verify().problems


@pytest.mark.parametrize(("span", "hours"), [("90m", 1.5), ("12h", 12), ("30d", 720)])
def test_a_plan_expires(owner, monkeypatch, span, hours):
    start = log_entry.utc_now()
    owner.answer(PINNED, "--always", "--expires", span)
    end, span = log_entry.utc_now(), datetime.timedelta(hours=hours)
    monkeypatch.setattr(log_entry, "utc_now", lambda: start + span)
    assert owner.leaves(PINNED)
    monkeypatch.setattr(log_entry, "utc_now", lambda: end + span)
    assert "expired at" in owner.answer(PINNED, "--deny")
    assert "Ended:" in owner.command("approve", "--plans")


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--always --expires soon", "12h or 30d"),
        ("--always --expires 12", "12h or 30d"),
        ("--always --expires 99999999999d", "12h or 30d"),
        ("--always --expires 2020-01-01", "ended already"),
        ("--always --uses 0", "from 1 to"),
        ("--uses 3", "needs an id and --always"),
        ("--deny --free-inputs", "needs an id and --always"),
    ],
)
def test_bad_terms_answer_nothing(owner, flags, error):
    assert error in owner.answer(PINNED, *flags.split())
    assert owner.last["event"] == "withdrawn" and not owner.state.plans()


def test_the_prompt_has_the_same_choices(owner, monkeypatch):
    def type_in(keys):
        terminal = io.StringIO(keys)
        terminal.isatty = lambda: True
        monkeypatch.setattr("sys.stdin", terminal)
        return owner.answer(SECRET, by_id=False)

    assert "still waits" in type_in("abort\n")
    assert "only this release" in type_in("a\n\n") and not owner.state.plans()
    assert "12h or 30d" in type_in("a\ny\nsoon\n2999-01-02\n2\n")
    shown = owner.command("approve", "--plans")
    assert "2999-01-02 00:00:00" in shown and "2 of 2" in shown and "are free" in shown


def test_nothing_leaves_for_a_coordinator_that_is_no_longer_named(owner):
    to_south = replace(PINNED, recipient="the worker south")
    owner.answer(PINNED, "--always")
    owner.answer(to_south, "--always")

    def only(name):
        return OwnerRules({"patients": DataPolicy(coordinators=[name])}, STRICT.coordinators)

    assert owner.leaves(PINNED, rules=only("analyst"))
    assert not owner.leaves(to_south, pytest.fail, only("analyst"))
    assert not owner.leaves(PINNED, pytest.fail, only("south"))
    with pytest.raises(PrivacyError, match="does not let 'analyst' use"):
        owner.queue(only("south")).record("released, as the data is open", PINNED)
    assert owner.last["event"].startswith("refused")
    removed = OwnerRules(is_strict=True)
    assert "no longer in your config" in owner.answer(PINNED, "--deny", rules=removed)


def test_the_log_shows_the_budget_and_what_was_outside_it(owner, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "clerk")
    assert "epsilon 3 left of 3" in owner.command("log")
    ledger, cost = BudgetLedger(owner.state.folder), [GaussianMechanism(4.0, 1.0, 1)]
    owner.answer(PINNED, spend=lambda: ledger.spend("patients", PrivacyBudget(epsilon=3), cost))
    assert "outside the budget" not in owner.command("log")
    owner.answer(PINNED, "--deny")
    owner.answer(PINNED)
    shown = owner.command("log")
    # The analytic Gaussian mechanism has epsilon 0.9263 at this noise and a delta of 1e-5.
    assert "epsilon 2.07 left of 3" in shown and "1 release of it was outside" in shown
    assert shown.count(f"approver {ACCOUNT} (sudo from clerk)") == 3


def test_the_commands_start_without_torch(owner):
    owner.answer(PINNED, "--always")
    program = """
import sys
from hushtorch.cli.main import main
for command in ["approve"], ["approve", "--plans"], ["log", "--verify"]:
    assert main([*command, "--config", sys.argv[1]]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, owner.config], check=True)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_what_root_writes_stays_the_workers(owner):
    for folder in (owner.state.folder, owner.state.folder / "plans"):
        os.chown(folder, 4321, 4321)
    owner.answer(PINNED, "--always")
    paths = [*owner.state.folder.glob("releases.*"), *owner.state.folder.glob("plans/*")]
    assert [path.stat().st_uid for path in paths] == [4321] * 3
