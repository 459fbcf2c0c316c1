import ml_dtypes
import numpy as np
import pytest

from mpcpack.weights.declassifying.randomising import Randomiser

FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


def test_the_stand_in_depends_on_nothing_but_a_rough_magnitude(normal):
    first, second = normal(5000), 1.2 * np.sort(normal(5000)).clip(-2, 3)
    assert np.array_equal(Randomiser(1).stand_in(first), Randomiser(1).stand_in(second))


def test_without_a_seed_no_two_runs_agree(normal):
    values = normal(10)
    assert not np.array_equal(Randomiser(None).stand_in(values), Randomiser(None).stand_in(values))


@pytest.mark.parametrize("scale", [1e-20, 0.02, 3, 1e20])
def test_the_spread_is_between_half_of_the_original_and_all_of_it(normal, scale):
    ratio = Randomiser(0).stand_in(normal(20_000) * scale).astype(float).std() / scale
    assert 0.48 < ratio < 1.02


@pytest.mark.parametrize("dtype", [*FLOATS, np.int8, np.int32, np.complex64])
def test_small_tensors_never_keep_an_extreme(normal, dtype):
    randomiser = Randomiser(0)
    for _ in range(30):
        old = (normal(2) * 20).astype(dtype)
        new = randomiser.stand_in(old)
        assert new.dtype == old.dtype
        assert new.min() != old.min()
        assert new.max() != old.max()


@pytest.mark.parametrize("dtype", FLOATS)
def test_extreme_values_get_finite_stand_ins_of_their_sign(dtype):
    limits, randomiser = ml_dtypes.finfo(dtype), Randomiser(0)
    for value in (limits.max, limits.min, limits.smallest_subnormal, 0, np.nan):
        new = randomiser.stand_in(np.full(40, value, dtype)).astype(float)
        assert np.isfinite(new).all()
        assert (new < 0).all() if value < 0 else (new > 0).all()
    assert np.isfinite(randomiser.stand_in(np.array([limits.max, -1] * 99, dtype))).all()


def test_a_mask_folded_into_a_bias_does_not_set_its_size(normal):
    bias = np.where(normal(100) > 0, normal(100), np.finfo(np.float32).min)
    assert abs(Randomiser(0).stand_in(bias)).max() < 10


def test_copies_of_one_scale_stay_equal():
    randomiser, scale = Randomiser(0), np.array(0.0123, np.float32)
    assert randomiser.stand_in(scale) == randomiser.stand_in(scale.copy()) != scale


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.float32])
@pytest.mark.parametrize("sign", [1, -1])
def test_weights_of_one_sign_keep_it_beside_zeros(dtype, sign):
    new = Randomiser(0).stand_in(np.array([0, 1, 2, 9] * 50, dtype) * sign)
    assert (new * sign >= 0).all()


@pytest.mark.parametrize("old", [np.int32([1, -2, 3]), np.int8([-1, -2]), np.uint8([1, 2])])
def test_an_integer_divisor_gets_no_zero(old):
    assert Randomiser(0).stand_in(np.tile(old, 50)).all()
