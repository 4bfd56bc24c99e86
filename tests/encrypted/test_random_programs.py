"""On real workers, each result of a random program is within its stated error, or is an error.

`pytest -s tests/encrypted/test_random_programs.py --programs 5000` runs more, and prints counts.
"""

import collections

import pytest
from random_programs import Verdict, generate, judge, shortened, tightness

import hushtorch as sy


@pytest.fixture
def share_on_processes(cluster):
    ann, ben, _, dee = cluster
    return lambda tensor: sy.share(tensor, ann, ben, crypto_provider=dee)


@pytest.mark.slow
def test_no_result_is_silently_wrong_and_no_alarm_is_false(share_on_processes, request):
    counts, failures, tight, elements = collections.Counter(), [], 0, 0
    for seed in range(request.config.getoption("--programs")):
        lines = generate(seed)
        verdict, reason = judge(lines, share_on_processes)
        counts[verdict] += 1
        tight, elements = map(sum, zip((tight, elements), tightness(lines), strict=True))
        if verdict >= Verdict.FALSE_ALARM:
            short = shortened(lines, share_on_processes, verdict)
            reason = judge(short, share_on_processes)[1] if short != lines else reason
            failures.append("\n".join([f"# Seed {seed}, {verdict.name}. {reason}", *short]))
    print(*(f"{each.name.lower().replace('_', ' ')}: {counts[each]}" for each in Verdict), sep=", ")
    print(f"The stated error is under 0.1% for {tight:,} of {elements:,} computed elements.")
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    # Or the test could pass with wide intervals, or with no overflow.
    assert tight > 0.8 * elements and counts[Verdict.ERROR] and counts[Verdict.WARNING]


def too_coarse(tensor):
    return sy.fix_precision(tensor, precision_bits=12)


def too_narrow(tensor):
    return sy.fix_precision(tensor, precision_bits=30)


@pytest.mark.parametrize(
    ("line", "hide", "verdict"),
    [
        ("a = secret([0.3, -7.1]).exp() / 3", sy.fix_precision, Verdict.RIGHT),
        ("a = secret([0.3, -7.1]).exp() / 3", too_coarse, Verdict.WRONG),
        ("a = secret([1e-8]) > 0", sy.fix_precision, Verdict.RIGHT),
        ("a = secret([3e-6]) > 0", too_coarse, Verdict.WRONG),
        ("a = secret([1e12]) * 100", sy.fix_precision, Verdict.ERROR),
        ("a = secret([1e9]) * 100", too_narrow, Verdict.FALSE_ALARM),
    ],
)
def test_the_verdicts(line, hide, verdict):
    assert judge([line], hide)[0] is verdict
