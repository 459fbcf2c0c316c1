"""The protocols at the ends of the ring, against Python's integers."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpcpack.protocols import public_factors, statistics
from mpcpack.protocols.with_dealer import loops, products, rescaling
from mpcpack.protocols.with_dealer.comparison import below

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
party_counts = st.sampled_from([1, 2, 2, 3, 5, 16])


def ring(bits, size=None):
    """Arrays of integers under 2^bits in size, many of them next to a power of two."""
    low, high = -(2**bits), 2**bits - 1
    near = st.builds(
        lambda power, step, sign: max(low, min(high, sign * 2**power + step)),
        st.integers(0, bits) | st.just(bits),
        st.integers(-2, 2),
        st.sampled_from([-1, 1]),
    )
    lists = st.lists(near | st.integers(low, high), min_size=size or 1, max_size=size or 70)
    return lists.map(lambda values: np.array(values, np.int64))


def assert_within_a_unit(got, exact):
    assert all(abs(int(one) - other) < 1 + 1e-5 for one, other in zip(got, exact, strict=True))


@quick
@given(party_counts, ring(62), st.integers(1, 62))
def test_truncation_rounds_to_a_neighbour(among, parties, x, shift):
    got = among(parties, lambda party, x: party.shift(x, shift), x).result
    assert ((got == x >> shift) | (got == -(-x >> shift))).all()


def test_truncation_has_no_bias(among):
    x = np.full(100_000, -(2**14) - 2**16)
    got = among(3, lambda party, x: party.shift(x, 16), x).result
    assert got.mean() == pytest.approx(-1.25, abs=0.007)


@quick
@given(party_counts, ring(45, 12), ring(45, 3), ring(15, 3))
def test_rescaling_rounds_to_a_neighbour(among, parties, x, offset, y):
    def protocol(party, x, one, offset, y):
        x = products.multiply(party, x, one, 16, "conv1d", {"groups": 3})
        return rescaling.rescale(party, party.last_convolution, x + offset, offset, y)

    x, offset, y = (each.reshape(1, 3, -1) for each in (x, offset, y))
    got = among(parties, protocol, x, np.full((3, 1, 1), 1 << 16), offset, y).result
    exact = (x + offset) * y
    assert ((got == exact >> 16) | (got == -(-exact >> 16))).all()


@quick
@given(party_counts, ring(63))
def test_the_sign_is_exact(among, parties, x):
    [bits], [[kept]] = among(parties, lambda party, x: below(party, x, times_x=True), x).result
    assert (bits == (x < 0)).all()
    assert (kept == np.minimum(x, 0)).all()


@quick
@given(party_counts, ring(62, 66), ring(62, 3), ring(63, 66))
def test_one_opening_serves_several_bounds_and_factors(among, parties, x, bounds, y):
    bits, [masked] = among(parties, lambda party, x, y: below(party, x, bounds, y), x, y).result
    assert (bits == (x < bounds[:, None])).all()
    assert (masked == bits * y).all()


def test_a_comparison_holds_across_chunks(among):
    x = np.random.default_rng(0).integers(-(2**63), 2**63, 40_001) >> np.arange(40_001) % 64
    assert (among(2, below, x).result[0] == (x < 0)).all()


@quick
@given(party_counts, ring(31, 9), ring(30, 9), st.integers(0, 40))
def test_a_product_is_within_a_unit(among, parties, x, y, shift):
    got = among(parties, lambda party, x, y: products.multiply(party, x, y, shift), x, y).result
    assert_within_a_unit(got, [Fraction(int(each), 2**shift) for each in x * y])


@quick
@given(party_counts, ring(62), st.floats(1e-30, 1e18), st.booleans(), st.sampled_from([-1, 1]))
def test_public_factors_and_divisors_keep_their_digits(among, parties, x, number, divides, sign):
    number = sign * (max(number, 1e-3) if divides else number)
    ratio = 1 / Fraction(number) if divides else Fraction(number)
    x = x >> max(int(abs(ratio)).bit_length() - 1, 0)
    public = np.array([[number], [1.0]])[:: -1 if divides else 1]
    got = among(parties, lambda party, x: public_factors.scale(party, x, *public), x).result
    assert_within_a_unit(got, [int(each) * ratio for each in x])


@quick
@given(party_counts, ring(62))
def test_the_first_maximum_wins(among, parties, x):
    peak, place = among(parties, statistics.largest_and_place, x[None]).result
    assert peak == x.max()
    assert (place[0] == (np.arange(len(x)) == x.argmax())).all()


def test_numpy_gives_the_bits_of_the_c_loops(among, monkeypatch):
    assert loops.add_tables is not loops.IN_NUMPY["add_tables"], "the C module is not built"
    x = np.random.default_rng(0).integers(-(2**20), 2**20, (7, 67))

    def view():
        run = among(2, lambda party, x: statistics.softmax(party, x, 16), x)
        return np.concatenate([each.ravel() for each in (run.result, *run.received, *run.dealt)])

    in_c = view()
    for name, loop in loops.IN_NUMPY.items():
        monkeypatch.setattr(loops, name, loop)
    assert (view() == in_c).all()


def test_every_host_rounds_the_angle_tables_alike():
    angles = 2 * np.pi * np.arange(4096) / np.array([[2**12], [2**24]])
    exact = np.stack([np.cos(angles), np.sin(angles)], axis=1) * 2**loops.WAVE_BITS
    assert np.abs(exact - loops.angle_tables()).max() < 0.5 - 8 * np.spacing(2.0**29)
