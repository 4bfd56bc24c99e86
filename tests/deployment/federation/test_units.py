"""Reports in the data's own units, and in small dtypes, over real workers."""

import hospital_code
import pytest
import torch
from hospitals import SECURE, SIZES, TRAIN, first_model, gap, in_raw_units, simulate, train

import hushtorch as sy

RAW = {owner: (in_raw_units(x), y) for owner, (x, y) in TRAIN.items()}


def test_batch_norm_on_raw_units_is_summed_in_secret(session):
    model = first_model(hospital_code.scaled)
    result = train(session, model=model, model_name="scaled", data="raw", secure=SECURE)
    expected = simulate(model=model, clients=RAW).model.state_dict()
    assert expected["0.running_var"].max() > 1e17
    torch.testing.assert_close(result.model.state_dict(), expected, rtol=1e-5, atol=1e-6)


def test_a_plan_sums_large_and_small_units_alike(session):
    x = torch.cat([x for x, _ in RAW.values()]).double()
    sums = sy.aggregate("moments", session, data="raw")
    expected = {"update": x.sum(0), "squares": x.square().sum(0)}
    torch.testing.assert_close(sums, expected, rtol=1e-14, atol=2e-12)


def test_an_integer_sum_is_exact_or_an_error(session):
    with pytest.raises(sy.RangeError, match="too large to give as int64"):
        sy.aggregate("huge", session, data="raw")


@pytest.mark.parametrize("secure", [None, SECURE], ids=["plain", "secure"])
def test_signs_are_averaged_and_billed_as_in_the_simulator(session, secure):
    signs = hospital_code.Signs()
    result, expected = train(session, signs, secure=secure), simulate(signs, secure=secure)
    assert gap(result.model, expected.model) == 0 < gap(result.model, first_model())
    assert result.history[0].costs == expected.history[0].costs


def test_an_owner_that_never_counted_is_named(session):
    faulty = hospital_code.Faulty(SIZES["south"], 0.1, "nan")
    with pytest.warns(sy.DataWarning, match="learned nothing from 'south'"):
        train(session, faulty, secure=SECURE)
