"""Table analyses that leave unasked, on real workers, and the owners' check of each claim."""

import contextlib
import itertools
import json
import re
import threading
from dataclasses import replace

import msgspec
import numpy as np
import pandas as pd
import pytest
from frames import assert_same, people
from parties import Parties

import hushtorch as sy
from hushtorch.accounting import calibrate, epsilon_of
from hushtorch.cli.request_text import describe
from hushtorch.policy.budget import BudgetLedger
from hushtorch.policy.datasets import PrivacyBudget
from hushtorch.policy.replay import replay
from hushtorch.runtime.transport import messages
from hushtorch.tables import analysis, noisy_sums, summaries
from hushtorch.tables.filters import FilterStep
from hushtorch.tables.glm_analysis import Regression
from hushtorch.tables.rows import reveal
from hushtorch.tables.summary_analyses import Crosstab, Histogram
from hushtorch.tensors.values import primitives

pytestmark = pytest.mark.filterwarnings("ignore::hushtorch.DataWarning")

FRAME = people(160)[["age", "job", "smokes"]].assign(ward=["c"] * 3 + ["a", "b", "d"] * 52 + ["a"])
FIELDS = [
    {"name": "age", "type": "integer", "constraints": {"minimum": 0, "maximum": 120}},
    {"name": "job", "type": "string", "categories": ["cook", "nurse", "pilot"]},
    {"name": "smokes", "type": "boolean"},
    {"name": "ward", "type": "string", "categories": [*"abcd"]},
]
OWNERS = ["north", "south"]
ALL = ["describe", "crosstab", "histogram", "groupby", "corr", "glm"]
CROSSTAB = Crosstab(min_rows=10, index="ward", columns="smokes")
NOISY = Crosstab(min_rows=10, index="ward", columns="smokes", noise_multiplier=5.0)
HISTOGRAM = Histogram(min_rows=10, column="age", edges=(0, 50, 120))


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    root, roles = tmp_path_factory.mktemp("analyses"), {"holders": OWNERS, "dealer": "dealer"}
    rules = roles | {"path": "rows.csv", "schema": "schema.json", "allow": ALL}
    data = {
        "exact": rules,
        "other": rules | {"path": "other.csv", "allow": ["corr"]},
        "noisy": rules | {"privacy": {"epsilon": 50.0}},
        "unranged": rules | {"privacy": {"epsilon": 1.0}, "schema": "unranged.json"},
        "scarce": rules | {"privacy": {"epsilon": 1.0}},
    }
    workers = {name: {"version": 2, "data": data} for name in OWNERS}
    parties = Parties(root, workers | {"dealer": {}}, **roles)
    for owner, rows in [("north", FRAME[:90]), ("south", FRAME[90:])]:
        rows.to_csv(root / owner / "rows.csv", index=False)
        rows[::-1].to_csv(root / owner / "other.csv", index=False)
        (root / owner / "schema.json").write_text(json.dumps({"fields": FIELDS}))
        fields = [{"name": "age", "type": "integer"}, *FIELDS[1:]]
        (root / owner / "unranged.json").write_text(json.dumps({"fields": fields}))
    with parties:
        yield parties


@pytest.fixture(scope="module")
def cluster(parties):
    with sy.connect(parties.cluster_file()) as cluster:
        yield cluster


@contextlib.contextmanager
def unasked(parties):
    with parties.answering(*OWNERS, approves=False) as asked:
        yield
    assert not asked


@contextlib.contextmanager
def denied(parties):
    """The block must reach a person, who says no."""
    with parties.answering(*OWNERS, approves=False) as asked, pytest.raises(sy.PrivacyError):
        yield
    assert asked


def spent(parties, data):
    ledger = BudgetLedger(parties.root / "north" / "north-state")
    return ledger.spent(data, PrivacyBudget(epsilon=1))


def test_an_allowed_summary_leaves_unasked_and_is_logged(parties, cluster):
    table = cluster.table("exact")
    with unasked(parties), pytest.warns(sy.DataWarning, match="fewer than 10 rows") as caught:
        got = table.crosstab("ward", "smokes")
    assert [each.filename for each in caught] == [__file__]
    expected = pd.crosstab(FRAME.ward, FRAME.smokes).astype(float)
    expected.loc[["c", "d"]] = np.nan
    assert_same(got, expected)
    for owner in OWNERS:
        assert "crosstab of 'ward' and 'smokes'" in json.dumps(parties.releases(owner)[-1])


@pytest.mark.slow
def test_every_kind_leaves_unasked(parties, cluster):
    table = cluster.table("exact")
    with unasked(parties):
        assert table.describe().age["50%"] == FRAME.age.median()
        assert table.corr().age.smokes == pytest.approx(FRAME.age.corr(FRAME.smokes), abs=1e-6)
        assert table.histogram("age", 2)["count"].iloc[0] == (FRAME.age < 60).sum()
        assert_same(table.groupby("job")["age"].std(), FRAME.groupby("job").age.std())
        params = table.glm("age ~ C(smokes, Sum)").params
    assert params["Intercept"] == pytest.approx(FRAME.groupby("smokes").age.mean().mean())


@pytest.mark.parametrize(
    ("data", "call", "why"),
    [
        ("exact", lambda t: t.histogram("age", [0, 57.5, 120]), "finer edges"),
        ("exact", lambda t: t.where(t["age"] > 50).crosstab("job", "ward"), "two filters"),
        ("exact", lambda t: t.histogram("age", privacy=sy.Privacy(1)), "no privacy budget"),
        ("exact", lambda t: t.crosstab("ward", "smokes", exact=True), ""),
        ("other", lambda t: t.crosstab("ward", "smokes"), ""),
        ("noisy", lambda t: t.where(t["age"] * 2 > 50).histogram("age"), "cannot verify"),
        ("noisy", lambda t: t.crosstab("ward", "smokes", exact=True), ""),
    ],
)
def test_what_allow_does_not_cover_is_asked_and_says_why(parties, cluster, caplog, data, call, why):
    with denied(parties):
        call(cluster.table(data))
    assert why in caplog.text and ("needs the owners' approval" in caplog.text) == bool(why)


def test_an_approved_exact_result_hides_nothing(parties, cluster):
    with parties.answering(*OWNERS):
        got = cluster.table("exact").crosstab("ward", "smokes", exact=True)
    assert_same(got, pd.crosstab(FRAME.ward, FRAME.smokes))


def over_50(table):
    return table.where(table["age"] > 50)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "named", "risk"),
    [
        (lambda t: t[["age"]].describe(), "describe of 'age'", "a maximum"),
        (lambda t: t.groupby("job")["age"].mean(), "mean of 'age' by 'job'", "small groups"),
        (lambda t: t.glm("age ~ smokes").params, "gaussian glm of 'age ~ smokes'", "a level"),
        (
            lambda t: over_50(t)[["job", "ward"]].crosstab("job", "ward"),
            "crosstab of 'job' and 'ward' where ('age' > 50)",
            "its filter",
        ),
        (
            lambda t: over_50(t).glm("age ~ smokes").params,
            "gaussian glm of 'age ~ smokes' where ('age' > 50)",
            "its filter",
        ),
    ],
)
def test_an_exact_analysis_is_named_to_whoever_approves_it(parties, cluster, call, named, risk):
    with parties.answering(*OWNERS) as asked:
        got = call(cluster.table("other"))
    assert len(asked) == 2
    for _, request in asked:
        text, (warning,) = describe(request, "Request"), request.release.warnings
        assert f"Verified to be:  {named}\n" in text and "Steps" not in text and risk in warning
    holders = [sy.VirtualWorker(id=name) for name in ("left", "right", "third")]
    schema = {"fields": FIELDS}
    own = sy.share_table(FRAME, *holders[:2], crypto_provider=holders[2], schema=schema)
    assert_same(got, call(own))


def test_whoever_approves_a_noisy_result_is_told_its_epsilon(parties, cluster):
    with parties.answering(*OWNERS) as asked:
        cluster.table("exact").histogram("age", 2, privacy=sy.Privacy(8))
    assert asked[0][1].release.analysis.endswith("with noise, at epsilon 8 and delta 1e-05")


def test_under_a_budget_a_summary_with_no_ranges_is_asked(parties, cluster, caplog):
    with parties.answering(*OWNERS) as asked:
        got = cluster.table("unranged").groupby("job")["age"].mean()
    assert len(asked) == 2 and "in their schema for 'age'" in caplog.text
    assert_same(got, FRAME.groupby("job").age.mean())


def test_a_long_listing_starts_at_the_data(parties, cluster):
    with parties.answering(*OWNERS) as asked:
        cluster.table("other")["age"].mean().decrypt()
    listing = dict(asked)["north"].release.listing
    assert listing[0] == "a = cat([other.table, south:other.table], dim=0)"
    opening = [*itertools.takewhile(lambda line: "more steps" not in line, listing)]
    assert len(opening) < len(listing) and not any("_" in line for line in opening)


def test_a_plan_on_an_exact_analysis_covers_only_that_analysis(parties, cluster):
    def ages(table, edge):
        return table.histogram("age", [0, edge, 120])["count"].tolist()

    with parties.answering(*OWNERS, always=True):
        ages(cluster.table("other"), 41)
    with sy.connect(parties.cluster_file()) as later:
        with unasked(parties):
            counts = ages(later.table("other"), 41)
        with denied(parties):
            ages(later.table("other"), 42)
    assert counts == [(FRAME.age < 41).sum(), (FRAME.age >= 41).sum()]


@pytest.mark.slow
def test_under_a_budget_each_summary_has_noise_and_is_paid_for(parties, cluster, caplog):
    table, before = cluster.table("noisy"), spent(parties, "noisy")
    with unasked(parties):
        results = [table.describe(include="all"), table.corr(), table.groupby("job").std()]
    assert [each.attrs["epsilon"] for each in results] == [5.0] * 3
    assert "a tenth of the owners' privacy budget" in caplog.text
    assert spent(parties, "noisy") > max(before, 5)
    with denied(parties):
        table.glm("age ~ smokes")
    assert "no form with noise" in caplog.text


def test_under_a_budget_a_filter_leaves_unasked(parties, cluster):
    table = cluster.table("noisy")
    some = table.where(~table["job"].isin(["cook"]) & table["job"].notna())
    some = some.where((some["age"] >= 40.5) | (table["ward"] == "a"))[["smokes"]]
    with unasked(parties):
        got = some.groupby("smokes").size(privacy=sy.Privacy(10))
    kept = FRAME[FRAME.job.isin(["nurse", "pilot"]) & ((FRAME.age >= 40.5) | (FRAME.ward == "a"))]
    errors = got - kept.groupby("smokes").size()
    assert (errors.abs() <= 7 * got.attrs["count_noise"] + 0.5).all()
    assert "('age' >= 40.5)" in json.dumps(parties.releases("north")[-1])


def test_a_mask_that_was_written_to_is_not_taken_for_its_filter(parties, cluster):
    table = cluster.table("noisy")
    mask = table["age"] > 50
    assert (~mask[:5] & mask.copy()[:5]).shape == (5,)
    mask[:5] = False
    with denied(parties):
        table.where(mask).histogram("age")


def test_the_budget_is_spent_before_the_value_leaves(parties, cluster, monkeypatch):
    table, before, network = cluster.table("noisy"), spent(parties, "noisy"), cluster._network
    seek_consent = network.seek_consent

    def stop_before_the_reveal(*arguments):
        seek_consent(*arguments)
        raise KeyError

    monkeypatch.setattr(network, "seek_consent", stop_before_the_reveal)
    with unasked(parties), pytest.raises(KeyError):
        table.histogram("age")
    assert spent(parties, "noisy") > before


def claim(table, claimed, runs):
    """Claims one analysis, and runs a function of its rows in its place."""
    run = type(claimed).run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(claimed), "run", lambda self, rows: runs(rows, run))
        return analysis.run_verified(claimed, table._rows)


def with_ages(rows, change):
    age = rows.stored("age")
    return replace(rows, columns={**rows.columns, "age": replace(age, whole=change(age.whole))})


def sliced(rows, index):
    columns = {name: cells[index] for name, cells in rows.columns.items()}
    return replace(rows, columns=columns, count=columns["age"].whole.shape[0])


def changed(claimed, **changes):
    return msgspec.structs.replace(claimed, **changes)


LIES = {
    "other ops": lambda rows, run: reveal(rows.stored("age").whole[:20]),
    "no suppression": lambda rows, run: summaries.histogram(rows, "age", HISTOGRAM.edges),
    "another constant": lambda rows, run: run(changed(HISTOGRAM, edges=(0, 51, 120)), rows),
    "fewer rows": lambda rows, run: run(changed(HISTOGRAM, min_rows=2), rows),
    "a slice": lambda rows, run: run(HISTOGRAM, sliced(rows, slice(1, None))),
    "a repeat": lambda rows, run: run(HISTOGRAM, with_ages(rows, lambda x: x[:1].expand(x.shape))),
    "a changed tensor": lambda rows, run: run(
        HISTOGRAM, with_ages(rows, lambda x: primitives.concatenate([x[1:2], x[1:]], 0))
    ),
}


def test_a_true_claim_leaves(parties, cluster):
    with unasked(parties):
        claim(cluster.table("exact"), HISTOGRAM, lambda rows, run: run(HISTOGRAM, rows))
        claim(cluster.table("noisy"), NOISY, lambda rows, run: run(NOISY, rows))


@pytest.mark.parametrize("lie", LIES)
def test_a_false_claim_goes_to_a_person(parties, cluster, lie):
    table = cluster.table("exact")
    with denied(parties):
        claim(table, HISTOGRAM, LIES[lie])


@pytest.mark.parametrize(
    ("data", "claimed"),
    [
        ("exact", changed(CROSSTAB, min_rows=9)),
        ("exact", changed(CROSSTAB, is_exact=True)),
        ("exact", changed(CROSSTAB, where=(FilterStep("notna", "age"),))),
        ("noisy", CROSSTAB),
        ("other", CROSSTAB),
    ],
)
def test_a_true_claim_outside_the_owners_terms_goes_to_a_person(parties, cluster, data, claimed):
    with denied(parties):
        analysis.run_verified(claimed, cluster.table(data)._rows)


def test_another_data_set_in_the_place_of_the_claimed_one(parties, cluster, monkeypatch):
    table, words_tag = cluster.table("exact"), analysis.words_tag
    monkeypatch.setattr(analysis, "words_tag", lambda name, split: words_tag("other", split))
    with denied(parties):
        table.crosstab("ward", "smokes")


def test_an_owners_rows_twice_are_refused(cluster):
    rows = cluster.table("exact")._rows
    twice = replace(rows, origin=replace(rows.origin, parts=rows.origin.parts * 2))
    with pytest.raises(sy.HushError, match="not one that"):
        analysis.run_verified(CROSSTAB, twice)


def test_another_owners_schema_cannot_make_a_row_count_twice(cluster):
    rows = cluster.table("noisy")._rows
    north, south = rows.origin.parts
    fields = [changed(each, levels=each.levels * 2) for each in south.schema.fields]
    parts = changed(south, schema=sy.data.Schema(tuple(fields))), north
    roles, arguments = rows.backend.group.roles, msgspec.msgpack.encode(NOISY)
    lie = analysis.Claim("Crosstab", arguments, parts, "train", (*rows.columns,), roles, b"")
    with pytest.raises(sy.UsageError, match="a category twice"):
        replay(lie, NOISY)


def test_less_noise_goes_to_a_person(parties, cluster):
    with denied(parties):
        claim(
            cluster.table("noisy"),
            NOISY,
            lambda r, run: run(changed(NOISY, noise_multiplier=4.9), r),
        )


def test_noise_cannot_serve_twice(parties, cluster, monkeypatch):
    table, gaussian, drawn = cluster.table("noisy"), noisy_sums.noise.gaussian, []

    def first_draw(*arguments):
        drawn.append(gaussian(*arguments))
        return drawn[0]

    monkeypatch.setattr(noisy_sums.noise, "gaussian", first_draw)
    with unasked(parties):
        analysis.run_verified(NOISY, table._rows)
    with denied(parties):
        analysis.run_verified(NOISY, table._rows)
    with denied(parties):
        reveal(drawn[0])


@pytest.mark.parametrize(
    "claimed",
    [
        changed(CROSSTAB, min_rows=0),
        changed(NOISY, noise_multiplier=0.001),
        changed(NOISY, noise_multiplier=float("nan")),
        changed(NOISY, where=(FilterStep("notna", "age"),) * 201),
        changed(HISTOGRAM, edges=tuple(range(2000))),
    ],
)
def test_a_claim_past_the_limits_is_refused(cluster, claimed):
    with pytest.raises(sy.HushError, match="malformed"):
        analysis.run_verified(claimed, cluster.table("noisy")._rows)


def test_an_owner_does_not_run_a_claimed_formula(parties, cluster, tmp_path):
    formula = f"age ~ C(job, open({str(tmp_path / 'made')!r}, 'w'))"
    options = {"family": "gaussian", "offset": None, "exposure": None, "maxiter": 2}
    with denied(parties):
        claim(
            cluster.table("exact"),
            Regression(min_rows=10, formula=formula, **options),
            LIES["other ops"],
        )
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("change", ["another op", "one more op"])
def test_a_dealer_that_is_given_other_commands_lets_nothing_out(parties, change):
    with sy.connect(parties.cluster_file()) as cluster, pytest.MonkeyPatch.context() as patch:
        table, network, altered = cluster.table("noisy"), cluster._network, []
        deliver = network.deliver

        def to_dealer_apart(command, recipients):
            primitive = getattr(command, "primitive", None)
            if not (isinstance(command, messages.Run) and hasattr(primitive, "sigma")):
                return deliver(command, recipients)
            altered.append(
                changed(command, primitive=changed(primitive, sigma=primitive.sigma / 2))
            )
            if change == "one more op":
                deliver(command, recipients)
            else:
                deliver(command, {name: recipients[name] for name in OWNERS})
            step = {"step": command.step + 10**6} if change == "one more op" else {}
            return deliver(changed(altered[0], **step), {"dealer": ()})

        patch.setattr(network, "deliver", to_dealer_apart)
        before = spent(parties, "noisy")
        with parties.answering(*OWNERS, approves=False), pytest.raises(sy.HushError):
            analysis.run_verified(NOISY, table._rows)
        assert altered and spent(parties, "noisy") == before


@pytest.mark.slow
def test_a_budget_runs_out_over_concurrent_sessions_and_a_restart(parties):
    """It is last, as the restart ends the module's session."""
    privacy, outcomes = sy.Privacy(0.65), []
    cost = calibrate(privacy)
    assert epsilon_of([cost] * 2, 1e-5) < 1 < epsilon_of([cost] * 3, 1e-5)

    def session(calls):
        with sy.connect(parties.cluster_file()) as cluster:
            table = cluster.table("scarce", owners=["north"])
            for _ in range(calls):
                try:
                    outcomes.append(table.histogram("age", 2, privacy=privacy).attrs["epsilon"])
                except sy.PrivacyError as error:
                    is_clear = re.search("past its privacy budget.* ask 'north'", str(error))
                    outcomes.append(is_clear and "refused")

    with unasked(parties):
        threads = [threading.Thread(target=session, args=[2]) for _ in range(2)]
        [each.start() for each in threads], [each.join() for each in threads]
        parties.kill("north")
        parties.start("north")
        session(1)
    assert sorted(map(str, outcomes)) == ["0.65"] * 2 + ["refused"] * 3
    assert spent(parties, "scarce") == pytest.approx(epsilon_of([cost] * 2, 1e-5))
