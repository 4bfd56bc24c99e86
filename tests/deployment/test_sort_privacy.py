"""A sort opens its comparisons, so holders under a policy run it only if their commands agree."""

import pytest
from test_join_privacy import PAIR, Workers

from hushtorch.protocols.sort import Sort
from hushtorch.runtime.transport.messages import Data, Deal, Join, Ref, Run

KEYS, ROWS = Ref(1, (1, 2), (2, 1), 0), Ref(1, (1, 2, 0), (0, 0, 1), 0)
PARTIES, RESULT = ("dealer", "bank", "shop"), 100


def sort(kind=Run, step=20, holders=2, output=RESULT, group=5, **others):
    return kind(
        primitive=Sort(holders, 6),
        inputs=[KEYS, ROWS],
        name="sort",
        step=step,
        group=group,
        outputs=[output],
        **others,
    )


def execute(workers, **commands):
    workers.seen.clear()
    running = [workers.nodes[name].execute(command, ()) for name, command in commands.items()]
    while running:
        running = [each for each in running if next(each, "done") is None]


@pytest.fixture
def workers():
    """With private shares, two groups of the same parties, and two dealings for one sort."""
    workers = Workers()
    workers.join()
    dealings = sort(Deal, 8, output=50), sort(Deal, 9, output=51)
    for command in (Join(step=5, roles=PAIR), Join(step=6, roles=PAIR), *dealings):
        execute(workers, **dict.fromkeys(PARTIES, command))
    return workers


def test_equal_commands_run(workers):
    execute(workers, **dict.fromkeys(PARTIES, sort()))
    assert sum(workers.nodes[name].shares[RESULT] for name in PARTIES[1:])[0, :, 0].tolist() == [
        2,
        3,
    ]


@pytest.mark.parametrize(
    ("banks", "shops"),
    [
        (sort(), sort(holders=3)),
        (sort(), sort(group=6)),
        (sort(preprocessed=50), sort(preprocessed=51)),
        (sort(preprocessed=50), sort()),
    ],
)
def test_a_holder_sends_nothing_if_another_has_a_different_command(workers, banks, shops):
    execute(workers, dealer=sort(), bank=banks, shop=shops)
    assert "not all given the same command" in workers.nodes["bank"].store.failures[RESULT]
    assert not [m for sender, m, _ in workers.seen["shop"] if sender == "bank" and type(m) is Data]


def test_one_id_cannot_stand_for_two_dealings(workers):
    for step, outputs in [(10, (60, 60, 61)), (11, (61, 61, 60))]:
        pairs = zip(PARTIES, outputs, strict=True)
        execute(workers, **{name: sort(Deal, step, output=output) for name, output in pairs})
    execute(workers, bank=sort(preprocessed=60), shop=sort(preprocessed=60))
    assert "not all given the same command" in workers.nodes["bank"].store.failures[RESULT]
