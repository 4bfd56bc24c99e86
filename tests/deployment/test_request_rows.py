"""The rows, columns, steps and warnings of a request, and the limits that need no person."""

import random

import pandas as pd
import pytest
import torch
from clinics import ROLES, hosted, shared
from parties import Parties, wait_for
from torch import nn

import hushtorch as sy

ROWS = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)).mul(64).round() / 64
COLUMNS = ["age", "dose", "level"]
ONE_HOT = torch.eye(40)[7]
LOPSIDED = 1 + 1000 * ONE_HOT


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    root = tmp_path_factory.mktemp("rows")
    frame = pd.DataFrame(ROWS.double().numpy(), columns=COLUMNS).assign(outcome=["a", "b"] * 20)
    frame.to_csv(root / "all.csv", index=False)
    frame.assign(id=range(40)).to_csv(root / "north.csv", index=False)
    frame[["dose"]].rename(columns={"dose": "cost"}).assign(id=range(28, 68)).to_csv(
        root / "south.csv", index=False
    )
    loose = {"path": root / "all.csv", "label": "outcome", "classes": ["a", "b"], **ROLES}
    pooled = {"owners": ["north", "south"], "at_least": 2}

    def data(owner):
        sets = {
            "patients": loose,
            "strict": loose | {"min_rows": 10},
            "pooled": loose | pooled | {"min_rows": 10, "allow": ["describe"]},
            "loosely": loose | pooled,
            "budget": loose | {"min_rows": 10, "privacy": {"epsilon": 1.0}},
        }
        keyed = {"path": root / f"{owner}.csv", "key": "id", **ROLES}
        own = (
            {"keyed": loose | keyed} if owner == "north" else {"bills": keyed | {"labelled": False}}
        )
        return {"data": sets | own, "limits": {"approval_seconds": 20}}

    workers = {"north": data("north"), "south": data("south"), "dealer": {}}
    with Parties(root, workers, **ROLES) as started:
        yield started


@pytest.fixture(scope="module")
def cluster(parties):
    with sy.connect(parties.cluster_file()) as connected:
        yield connected


def releases(parties, work):
    with parties.answering() as asked:
        work()
    return {owner: request.release for owner, request in asked}


def release(parties, result):
    return releases(parties, lambda: sy.request(result))["north"]


def run(cluster, is_shared, program, name="patients"):
    x = hosted(cluster, name=name)
    public = (lambda tensor: tensor) if is_shared else (lambda tensor: tensor.send(x.location))
    return evaluate(program, shared(cluster, x) if is_shared else x, public)


def evaluate(program, x, public=lambda tensor: tensor):
    names = {"torch": torch, "x": x, "p": public, "one_hot": ONE_HOT, "lopsided": LOPSIDED}
    return eval(program, names | {"written": written})


def written(x):
    copy = x[:12].clone()
    copy[3] = x[30]
    return copy[2:4].sum(0)


def influence(program):
    """The oracle: the rows and columns in which a change changes plain torch's result."""
    usual, found = evaluate(program, ROWS), torch.zeros(40, 3, dtype=torch.bool)
    for row in range(40):
        for column in range(3):
            for change in -9, 9:
                other = ROWS.clone()
                other[row, column] += change
                found[row, column] |= not torch.equal(evaluate(program, other), usual)
    return int(found.any(1).sum()), [
        n for n, is_in in zip(COLUMNS, found.any(0), strict=True) if is_in
    ]


ORDINARY = [
    "x.mean(0)",
    "x[:, 1].mean()",
    "x[5:35:2, 1:].var(0)",
    "x.T @ x",
    "(x > 0.5).sum(0)",
    "x[torch.arange(39, 9, -2)].relu().sum(0)",
    "p(torch.linspace(1, 2, 40)) @ x",
    "(x[:20] @ p(torch.tensor([1.0, 0, 2]))).tanh().mean()",
    "x[:15].sum(0) + x[25:].sum(0)",
    "sum(x[:12])",
    "x.view(4, 10, 3).sum(1)",
    "torch.cat([x[:6], x[30:]]).T.contiguous().sum(1)",
]
ONE_ROW = [
    "x[7:8].mean(0)",
    "x[torch.tensor([7])]",
    "x[torch.tensor([7] * 40)].mean(0)",
    "p(one_hot) @ x",
    "(x * p(one_hot[:, None])).sum(0)",
    "torch.where(p(one_hot[:, None] > 0), x, 0).sum(0)",
    "x.flatten()[22:24]",
    "(x * 2).T[:, 7]",
    "x.flip(0)[3].exp()",
]
RISKY = [
    "x * 2",
    "x.max(0).values",
    "x.median(0).values",
    "x.sort(0).values[:2].mean(0)",
    "x.cumsum(0)",
    "x.sum(0) - x[1:].sum(0)",
    "x.sum(0) - x[:20].sum(0) - x[21:].sum(0)",
    "torch.stack([x.sum(0), x[1:].sum(0)])",
    "x.sum(0) * 0 + x[7]",
    "x.sum(0) + x[7]",
    "((x - x.mean(0)) / x.std(0))[3]",
    "p(lopsided) @ x",
    "x[torch.tensor([7] * 200 + [*range(40)])].mean(0)",
    "(p(torch.eye(40)) @ x)[7]",
    "(x * (x[:, :1] > 1.5)).sum(0)",
    "x.view(20, 2, 3).sum(1)",
    "(x[1:] - x[:-1])[0]",
    "written(x)",
    "torch.nn.functional.pad(x.view(40, 1, 1, 3), (1, 1, 1, 1))[5:8].sum(0)",
]


@pytest.mark.parametrize("is_shared", [False, True], ids=["pointers", "shares"])
@pytest.mark.parametrize("program", ORDINARY + ONE_ROW + RISKY)
def test_rows_columns_and_warning_agree_with_what_moves_the_result(
    parties, cluster, program, is_shared
):
    asked, (rows, columns) = release(parties, run(cluster, is_shared, program)), influence(program)
    counted, total = asked.rows["patients"]
    assert total == 40 and counted >= rows and {*asked.columns} >= {*columns}
    if program not in RISKY:
        assert (counted, asked.columns, asked.numbers_in) == (rows, columns, rows * len(columns))
    elif "x.sum(0) - " not in program:  # Those cancel, which is only warned of.
        assert counted == rows or asked.rows_are_a_bound
    assert any("single rows" in each for each in asked.warnings) == (program not in ORDINARY)


@pytest.mark.parametrize(
    "program",
    [
        "(x * p(one_hot[:, None])).signbit()",
        "(x * 0).sum(0, True)[:0]",
        "torch.as_strided_copy(x[:1], [3], [1], 21)",
        "x[:1].view(torch.int32).sum(0)",
    ],
)
def test_what_reads_past_a_zero_or_a_view_is_not_undercounted(parties, cluster, program):
    assert release(parties, run(cluster, False, program)).rows["patients"] == (40, 40)


@pytest.mark.parametrize("program", ["(x * s[:, None]).sum(0)", "s @ x", "x[s.argmax()[None]]"])
def test_secret_weights_are_warned_of(parties, cluster, program):
    names = {"x": shared(cluster, hosted(cluster)), "s": shared(cluster, ONE_HOT)}
    asked = release(parties, eval(program, names))
    assert asked.rows_are_a_bound and "no worker can see" in asked.warnings[0]


@pytest.mark.parametrize(
    "program",
    [
        "x.repeat_interleave(30, 0).max(0).values",
        "x.repeat_interleave(30, 0).argmax(0)",
        "x.repeat_interleave(30, 0).topk(3, 0).values",
        "x.repeat_interleave(99, 0).topk(40, 0).values.mean(0)",
        "x[x[:, 0].exp().multinomial(1)]",
        "x[x[:, 0].exp().multinomial(3)].sum(0)",
        "x[x[:, 0].exp().repeat(60).multinomial(1) % 40]",
        "(x[:, 0].long() & (x[:, 1] > 1.5)).sum()",
        "(x[:, 0].long() & -one_hot.long()).sum()",
        "((x[:, 0].long() | one_hot.long() - 1) + 1).sum()",
    ],
)
def test_what_picks_among_rows_is_warned_of(parties, cluster, program):
    asked = release(parties, run(cluster, True, program))
    assert asked.rows["patients"] == (40, 40) or "one_hot" in program
    assert any("single rows" in each for each in asked.warnings)


def test_a_choice_within_each_row_keeps_the_rows_apart(parties, cluster):
    wide = shared(cluster, hosted(cluster)).repeat(1, 800)
    for chosen in wide.argmax(1), wide.topk(3).values, wide.long() ^ 5:
        asked = release(parties, chosen[5:30].sum(0))
        assert asked.rows["patients"] == (25, 40) and not asked.warnings
    drawn = (wide.abs() + 1).multinomial(2)
    assert release(parties, drawn[5:30].sum(0)).rows["patients"] == (25, 40)


@pytest.mark.parametrize("is_shared", [False, True], ids=["pointers", "shares"])
def test_the_listing_has_slices_indices_and_constants_and_no_encoder(parties, cluster, is_shared):
    def listing(program):
        return release(parties, run(cluster, is_shared, program)).listing

    assert listing("x[7:19, 1:].mean(0)") == ["a = patients.inputs[7:19, 1:]", "mean(a, dim=0)"]
    assert listing("x[torch.tensor([7, 3])]") == ["patients.inputs[[7, 3]]"]
    assert "1 at 7, else 0" in listing("p(one_hot) @ x")[0]
    assert ("5 * 2^20 < patients" if is_shared else "inputs > 5") in listing("(x > 5).sum(0)")[0]
    long = listing("x[11:30]" + ".add(1).relu()" * 60 + ".sum(0)")
    assert len(long) <= 14 and long[0] == "a = patients.inputs[11:30]"
    assert any("more steps" in line for line in long)


def test_an_owner_alone_is_shown_the_constants_of_ops_on_its_pointers(parties, cluster):
    both = [
        shared(cluster, hosted(cluster, "north") * 3),
        shared(cluster, hosted(cluster, "south")),
    ]
    asked = releases(parties, lambda: sy.request(torch.cat(both)[20:].mean(0)))
    assert asked["north"].listing[0] == "a = patients.inputs * 3"
    assert asked["south"].listing[0] == "a = north:patients.inputs * ?"
    assert [asked[each].rows["patients"] for each in ("north", "south")] == [(20, 40), (40, 40)]


def test_rows_follow_a_save_a_reveal_and_a_move(parties, cluster):
    sy.save(shared(cluster, hosted(cluster))[5:25, :2], "rows")
    with sy.connect(parties.cluster_file()) as later:
        loaded = sy.load("rows", workers=later.holders)
        asked = release(parties, loaded[:12].mean(0))
        assert (asked.rows, asked.columns) == ({"patients": (12, 40)}, COLUMNS[:2])
        assert asked.listing[0] == "a = patients.inputs[5:25, :2]" and asked.pinned_plan
        with parties.answering():
            moved = loaded.reveal_to(later["south"]).move(later["dealer"])
        assert release(parties, moved[3:5, 1].sum()).rows == {"patients": (2, 40)}


def test_a_tables_columns_are_named_and_a_join_counts_its_matches(parties, cluster):
    asked = releases(parties, lambda: cluster.table("patients")["dose"].mean().decrypt())["north"]
    assert (asked.rows, asked.columns, asked.warnings) == ({"patients": (40, 40)}, ["dose"], [])
    joined = cluster.join("keyed", "bills", on="id")
    asked = releases(parties, lambda: joined["cost"].mean().decrypt())
    assert [asked["north"].rows, asked["south"].rows] == [{"keyed": (12, 40)}, {"bills": (12, 40)}]
    assert [asked[each].columns for each in ("north", "south")] == [["id"], ["cost", "id"]]


@pytest.mark.slow
def test_training_is_not_warned_of(parties, cluster):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 2))
    data = sy.HostedDataset(cluster, "patients")
    fitted = sy.fit(model, data, epochs=2, batch_size=21, test=0.2)  # The last batch has one row.
    asked = releases(parties, lambda: fitted.reveal(fitted.model))["north"]
    assert (asked.rows, asked.warnings) == ({"patients": (40, 40)}, [])
    x, y = hosted(cluster), hosted(cluster, part="#labels")
    optimizer = torch.optim.Adam(model.send(cluster["north"]).parameters())
    for start in 0, 13, 26, 39, 0:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[start:][:13]), y[start:][:13]).backward()
        optimizer.step()
    optimizer.zero_grad()
    asked = releases(parties, model.get)["north"]
    assert (asked.columns, asked.warnings) == ([*COLUMNS, "outcome"], [])


def refused(parties, result, reason):
    """Another owner may refuse first, so north's reason is read from its log."""
    before = len(parties.releases("north"))
    with parties.answering() as asked, pytest.raises(sy.PrivacyError, match="refuses this, as"):
        sy.request(result)
    assert "north" not in dict(asked)
    event = wait_for(lambda: parties.releases("north")[before:])[-1]["event"]
    assert event.startswith("refused, as") and reason in event


@pytest.mark.parametrize("is_shared", [False, True], ids=["pointers", "shares"])
def test_a_strict_policy_refuses_fewer_than_min_rows_at_once(parties, cluster, is_shared):
    for program in "x[:9].mean(0)", "p(one_hot) @ x", "x[torch.tensor([7] * 40)].mean(0)":
        refused(parties, run(cluster, is_shared, program, "strict"), "fewer than min_rows = 10")
    assert not release(parties, run(cluster, is_shared, "x[:10].mean(0)", "strict")).warnings
    assert release(parties, run(cluster, is_shared, "x.sum(1)", "strict")).warnings


def test_an_owner_may_be_given_its_own_single_row(parties, cluster):
    run(cluster, True, "x[7]", "strict").reveal_to(cluster["north"])
    assert parties.releases("north")[-1]["event"] == "released to its owner"


def test_at_least_holds_under_ask(parties, cluster):
    there = hosted(cluster, "south", "pooled")
    north, south = shared(cluster, hosted(cluster, name="pooled")), shared(cluster, there)
    both = torch.cat([north, south])
    for result in (
        hosted(cluster, name="pooled").mean(0),
        north.mean(0),
        both[:49].mean(0),
        north.sum(0) + 0 * south.sum(0),
        north.sum(0) + shared(cluster, there * 0).sum(0),
        torch.arange(80).lt(40).float() @ both,
    ):
        refused(parties, result, "at_least = 2 of 'north', 'south'")
    assert not release(parties, both[:50].mean(0)).warnings
    (warning,) = release(parties, hosted(cluster, name="loosely").mean(0)).warnings
    assert "at_least = 2" in warning


def test_what_has_no_noise_is_said_to_be_outside_the_budget(parties, cluster):
    (warning,) = release(parties, hosted(cluster, name="budget").mean(0)).warnings
    assert "privacy budget of 'budget' does not cover it" in warning


STEPS = [
    "{}.T",
    "{}[1:]",
    "{}[::2]",
    "{}[:, :-1]",
    "{}.flip(0)",
    "{}.roll(1, 1)",
    "{}.reshape(1, -1)",
    "{}.reshape(-1, 1)[2:]",
    "{}.repeat(2, 2)",
    "{}.sum(0, keepdim=True)",
    "{}.sum(1, keepdim=True)",
    "{}.cumsum(1)",
    "{}.amax(1, keepdim=True)",
    "{}.sort(0).values",
    "{}.tril()",
    "({} + x[3, 1])",
    "(lambda v: v + v.flip(0))({})",
    "(lambda v: v @ v.T / 8)({})",
    "(lambda v: torch.cat([v, v[:1] * 0, v.sum(0)[None]]))({})",
    "(lambda v: torch.cat([v, torch.ones_like(v)], 1))({})",
    "torch.nn.functional.pad({}, (1, 0, 2, 0))",
]


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True], ids=["pointers", "shares"])
def test_no_random_program_rests_on_more_than_its_request_says(parties, cluster, is_shared):
    draw, tried = random.Random(is_shared), 0
    while tried < 20:
        program = f"x[{draw.randrange(30)}:][:7]"
        for step in draw.choices(STEPS, k=4):
            program = step.format(program)
        program += draw.choice(["[0]", "[-1, -1]", "[:, 0]", "[:2].sum()"])
        try:
            rows, columns = influence(program)
        except (IndexError, RuntimeError):  # A step left nothing to index.
            continue
        if rows:
            asked, tried = release(parties, run(cluster, is_shared, program)), tried + 1
            assert asked.rows["patients"][0] >= rows and {*asked.columns} >= {*columns}, program


@pytest.mark.slow
def test_a_verified_analysis_vouches_for_its_rows_but_not_for_its_owners(parties, cluster):
    doses = cluster.table("pooled")[["dose"]]
    assert not releases(parties, doses.describe)
    logged = parties.releases("north")[-1]["release"]
    assert logged["analysis"] and logged["rows"] == {"pooled": [40, 40]}
    (warning,) = releases(parties, lambda: doses.describe(exact=True))["north"].warnings
    assert "a maximum" in warning
    with pytest.raises(sy.PrivacyError, match="at_least = 2"):
        cluster.table("pooled", owners=["north"])[["dose"]].describe()
