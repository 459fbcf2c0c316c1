from fractions import Fraction

import crypten
import numpy as np
import pytest
import torch
from crypten.encoder import FixedPointEncoder
from hypothesis import example, given, settings
from hypothesis import strategies as st


@pytest.mark.parametrize(
    "values",
    [
        np.array([1.5, -0.25]),
        np.array([1.5, -0.25], dtype=np.float16),
        np.array([1.5, -0.25], dtype=">f4"),
        np.array([-0.25, 1.5])[::-1],
        np.broadcast_to(1.5, (2,)),
        np.array([3, 2**40], dtype=np.uint64),
        np.array([True, False]),
        np.array(1.5),
        np.float32(1.5),
        np.int64(-3),
        torch.tensor([1.5, -300.0], dtype=torch.float16),
    ],
    ids=repr,
)
def test_every_real_array_is_encoded_exactly(values):
    expected = (np.array(values.tolist(), dtype=np.float64) * 2**16).astype(np.int64)
    assert FixedPointEncoder(16).encode(values).tolist() == expected.tolist()


@pytest.mark.parametrize("values", [np.array([1j]), np.array(["1"]), np.array([None])])
def test_an_array_of_something_else_is_refused(values):
    with pytest.raises(TypeError, match="must be real"):
        FixedPointEncoder().encode(values)


@settings(derandomize=True, database=None, deadline=None)
@given(raw=st.integers(-(2**63), 2**63 - 1) | st.integers(-(2**24), 0), bits=st.integers(1, 30))
@example(raw=-131071, bits=16)
def test_decoding_is_right_to_float32s_resolution(raw, bits):
    decoded = FixedPointEncoder(bits).decode(torch.tensor(raw)).item()
    assert decoded == pytest.approx(Fraction(raw, 2**bits), rel=2**-22, abs=2**-24)


def test_integers_beyond_float32_are_shared_exactly(warm):
    def party():
        return crypten.cryptensor(torch.tensor([2**24 + 1, -(2**40) - 1])).reveal().tolist()

    assert warm(2).run(party)[0] == [(2**24 + 1) << 16, (-(2**40) - 1) << 16]


def test_numpy_operands_work_on_either_side(warm):
    def expressions(x):
        array = np.array([0.5, -2.0])
        return [x + array, array - x, array * x, np.float32(1.5) * x, x / array, x > array]

    def party():
        results = expressions(crypten.cryptensor(np.array([1.5, -3.25])))
        return [result.get_plain_text().tolist() for result in results]

    expected = np.array(expressions(np.array([1.5, -3.25])))
    np.testing.assert_allclose(warm(2).run(party)[0], expected, atol=1e-3)
