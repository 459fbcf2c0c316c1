from functools import partial

import pytest
import torch

import mpcpack


@pytest.fixture
def compare(warm):
    return partial(mpcpack.compare, parties=warm(seed=0, engine="crypten"))


@pytest.mark.parametrize(
    ("fn", "x", "atol", "rtol", "changed"),
    [
        (lambda x: x + 1, [1.0, 2.0], 1e-3, 0, []),
        (lambda x: x * x, [0.1, 0.7], 4e-6, 0, ["precision_bits"]),
        (lambda x: x * x, [1e5], 0, 1e-3, ["precision_bits"]),
        (lambda x: x.sqrt(), [0.01, 4.0], 2e-3, 0, ["sqrt_nr_iters"]),
        (lambda x: x.exp(), [-600.0, 7.0], 1e-3, 0.01, ["precision_bits", "exp_iterations"]),
    ],
)
def test_recommended_settings_meet_the_tolerance_on_real_parties(
    compare, fn, x, atol, rtol, changed
):
    advice = compare(fn, torch.tensor(x)).recommend(atol=atol, rtol=rtol)
    assert advice
    assert [name.split(".")[1] for name in advice.config] == changed
    result = compare(fn, torch.tensor(x), config=advice.config)
    torch.testing.assert_close(result.encrypted, result.plain, atol=atol, rtol=rtol)
    assert result.findings == []


@pytest.mark.parametrize(
    ("fn", "x", "atol", "reason"),
    [
        (lambda x: x * x, [1e5, 1e-3], 1e-9, "The closest is"),
        (lambda x: x * 1.1, [100.1] * 1000, 1e-5, "fail in truncation"),
        (lambda x: x.log(), [-1.0], 1, "NaN"),
    ],
)
def test_says_when_no_setting_meets_the_tolerance(compare, fn, x, atol, reason):
    advice = compare(fn, torch.tensor(x)).recommend(atol=atol)
    assert not advice
    assert advice.config is None
    assert str(advice).startswith("No setting meets")
    assert reason in str(advice)
