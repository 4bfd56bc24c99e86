"""The accountant, and the ledger of what a data set has spent."""

import concurrent.futures
import math

import pytest
from scipy import optimize, stats

import hushtorch as sy
from hushtorch.accounting import GaussianMechanism, calibrate, epsilon_of
from hushtorch.policy.budget import BudgetLedger
from hushtorch.policy.datasets import PrivacyBudget


def exact_epsilon(sigma, delta):
    """Of one Gaussian: Balle and Wang (2018), theorem 8."""

    def excess(epsilon):
        below, shift = stats.norm.cdf, epsilon * sigma
        return below(0.5 / sigma - shift) - math.exp(epsilon) * below(-0.5 / sigma - shift) - delta

    return optimize.brentq(excess, 0, 200)


def test_gaussians_compose_as_the_closed_form_says():
    parts = [GaussianMechanism(5.0, steps=3), GaussianMechanism(2.0)]
    sigma = (3 / 25 + 1 / 4) ** -0.5
    assert epsilon_of(parts, 1e-6) == pytest.approx(exact_epsilon(sigma, 1e-6), rel=1e-6)
    assert epsilon_of([], 1e-6) == 0


def test_sampled_steps_cost_what_a_fine_pld_says_and_never_less():
    import dp_accounting as dp

    step = dp.PoissonSampledDpEvent(0.02, dp.GaussianDpEvent(1.5))
    fine = dp.pld.PLDAccountant(value_discretization_interval=5e-5)
    expected = fine.compose(step, 500).compose(dp.GaussianDpEvent(4.0)).get_epsilon(1e-5)
    parts = [GaussianMechanism(1.5, 0.02, 250)] * 2 + [GaussianMechanism(4.0)]
    assert expected <= epsilon_of(parts, 1e-5) <= 1.002 * expected


@pytest.mark.parametrize("epsilon", [0.01, 1, 30])
def test_calibration_gives_the_least_noise_that_is_enough(epsilon):
    noise = calibrate(sy.Privacy(epsilon, 1e-7)).noise_multiplier
    assert exact_epsilon(noise, 1e-7) <= epsilon < exact_epsilon(noise / 1.003, 1e-7)


def test_next_to_no_noise_is_past_any_budget():
    assert epsilon_of([GaussianMechanism(0.01, 0.5, 10**7)], 1e-5) > 1e6


@pytest.mark.parametrize("bad", [{"epsilon": 0}, {"delta": 1}, {"clip": math.nan}])
def test_settings_out_of_range_are_refused(bad):
    with pytest.raises(sy.UsageError, match=f"{next(iter(bad))} must be a number from"):
        sy.Privacy(**{"epsilon": 1} | bad)


BUDGET, COST = PrivacyBudget(epsilon=exact_epsilon(10 / 7.5**0.5, 1e-5)), [GaussianMechanism(10)]
"""It has room for seven of the cost."""


def test_concurrent_ledgers_never_overspend(tmp_path):
    def spends(_):
        try:
            return BudgetLedger(tmp_path).spend("patients", BUDGET, COST)
        except sy.PrivacyError:
            return None

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        totals = sorted(filter(None, pool.map(spends, range(20))))
    assert totals == pytest.approx([exact_epsilon(10 / n**0.5, 1e-5) for n in range(1, 8)])
    ledger = BudgetLedger(tmp_path)
    assert (ledger.spent("patients", BUDGET), ledger.spent("other", BUDGET)) == (totals[-1], 0)
    with pytest.raises(sy.PrivacyError, match="past its privacy budget"):
        ledger.require_room("patients", BUDGET, COST)


def test_looking_for_room_spends_nothing(tmp_path):
    BudgetLedger(tmp_path).require_room("patients", BUDGET, COST)
    assert BudgetLedger(tmp_path).spent("patients", BUDGET) == 0


def test_only_its_owner_can_read_the_ledger(tmp_path):
    (ledger := BudgetLedger(tmp_path)).spend("patients", BUDGET, COST)
    assert ledger.path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("damage", [b"patiants", None], ids=["a changed byte", "cut short"])
def test_a_damaged_ledger_lets_nothing_out(tmp_path, damage):
    ledger = BudgetLedger(tmp_path)
    ledger.spend("patients", BUDGET, COST)
    content = ledger.path.read_bytes()
    ledger.path.write_bytes(content.replace(b"patients", damage) if damage else content[:1000])
    with pytest.raises(sy.WorkerError, match="nothing leaves"):
        ledger.spend("patients", BUDGET, COST)
