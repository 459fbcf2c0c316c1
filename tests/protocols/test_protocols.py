"""The protocols at the ends of the ring, against Python's integers."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mpcpack.protocols import Operations, public_factors, statistics, wide_ring
from mpcpack.protocols.simulated import Simulated
from mpcpack.protocols.with_dealer import loops, products
from mpcpack.protocols.with_dealer.comparison import below

quick = settings(max_examples=20, deadline=None, derandomize=True, database=None)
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


def assert_within_a_unit(got, exact, slack=0):
    pairs = zip(np.ravel(got), np.ravel(exact), strict=True)
    assert all(abs(int(one) - other) < 1 + slack for one, other in pairs)


def exactly(op, x, y, **options):
    """By limbs that are too short to overflow torch's product, joined as Python's integers."""
    limbs = [[each >> 48, *((each >> i) & 0xFFFF for i in (32, 16, 0))] for each in (x, y)]
    return sum(
        getattr(torch, op)(torch.tensor(a), torch.tensor(b), **options).numpy().astype(object)
        << 16 * (6 - i - j)
        for i, a in enumerate(limbs[0])
        for j, b in enumerate(limbs[1])
    )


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
    # The ratio keeps 64 fractional bits, or the 53 of a float if its whole part is longer.
    error = Fraction(1, 2**65) + (abs(ratio) / 2**52 if abs(ratio) > 2**50 else 0)
    assert_within_a_unit(got, x.astype(object) * ratio, int(abs(x).max()) * error * 1.0001)


shifts = st.sampled_from([16, 24, 32]) | st.integers(0, 62)


@quick
@given(party_counts, ring(62, 9), ring(62, 9), shifts, st.booleans())
def test_a_wide_product_holds_wherever_its_result_fits(among, parties, x, y, shift, broadcast):
    spare = [62 + shift - int(a).bit_length() for a in x]
    y = y >> np.array(
        [max(int(b).bit_length() - room, 0) for b, room in zip(y, spare, strict=True)]
    )
    if broadcast:
        x, y = x[:, None], y[np.argsort(abs(y))[:1]].repeat(3)
    got = among(parties, lambda ops, x, y: ops.multiply(x, y, shift, wide=True), x, y).result
    assert_within_a_unit(got, x.astype(object) * y.astype(object) * Fraction(1, 2**shift))


@quick
@given(party_counts, ring(62, 6), shifts)
def test_a_wide_square_and_a_gram_matrix_hold_likewise(among, parties, x, shift):
    x, unit = x.reshape(2, 3) >> 32 - shift // 2, Fraction(1, 2**shift)

    def protocol(ops, x):
        return [ops.multiply(x, x, shift, op, wide=True) for op in ("mul", "gram")]

    squares, gram = among(parties, protocol, x).result
    assert_within_a_unit(squares, exactly("mul", x, x) * unit)
    assert_within_a_unit(gram, exactly("matmul", x, x.T) * unit)


LAYERS = [
    ("matmul", (2, 2, 6), (6, 4), {}),
    ("matmul", (24,), (24,), {}),
    ("conv1d", (1, 4, 6), (4, 2, 3), {"groups": 2, "padding": 1}),
    ("conv2d", (1, 2, 3, 4), (3, 2, 2, 2), {"stride": 2}),
    ("conv_transpose1d", (2, 2, 6), (2, 4, 3), {"stride": 2}),
    ("conv_transpose2d", (1, 2, 3, 4), (2, 3, 2, 2), {}),
]


@quick
@given(party_counts, ring(62, 24), ring(62, 24), shifts, st.sampled_from(LAYERS), st.booleans())
def test_wide_matrices_and_convolutions_hold_likewise(among, parties, x, y, shift, layer, swap):
    op, left, right, options = layer
    x, y = (x, y >> min(67 - shift, 63))[:: -1 if swap else 1]
    x, y = x.reshape(left), y.reshape(right)
    run = among(parties, lambda ops, x, y: ops.multiply(x, y, shift, op, options, wide=True), x, y)
    exact = np.ravel(exactly(op, x, y, **options)) * Fraction(1, 2**shift)
    fits = abs(exact) < 2**62
    assert_within_a_unit(run.result.ravel()[fits], exact[fits])
    assert fits.all() or shift < 4


def test_huge_terms_may_cancel_in_a_long_wide_sum(among):
    x, y = np.random.default_rng(0).integers(-(2**62), 2**62, (2, 20_001))
    x, y = np.r_[x, -x, 3 << 40], np.r_[y, y, 5 << 40]
    got = among(2, lambda ops, x, y: ops.multiply(x, y, 32, "matmul", wide=True), x, y).result
    assert got == 15 << 48


@pytest.mark.parametrize("parties", [1, 2, 3])
def test_wide_rounding_has_no_bias(among, parties):
    def protocol(ops, x, y):
        thirds = public_factors.scale(ops, y, np.ones(1), np.array([3.0]))
        rows = ops.multiply(x[:, None], y[:1], 16, "matmul", wide=True)
        return ops.multiply(x, y, 16, wide=True), rows, thirds

    got = among(parties, protocol, np.full(100_000, 2**14), np.full(100_000, -5)).result
    assert [each.mean() for each in got] == pytest.approx([-1.25, -1.25, -5 / 3], abs=0.007)


@quick
@given(party_counts, ring(62), st.booleans())
def test_widening_gives_shares_of_the_same_integer(among, parties, x, by_truncations):
    def protocol(ops, x):
        low, high = Operations.widen(ops, x) if by_truncations else ops.widen(x)
        return low.view(np.uint64).astype(object) + (high.astype(object) << 64)

    assert not ((among(parties, protocol, x).result - x.astype(object)) % 2**128).any()


@quick
@given(party_counts, ring(62, 24), ring(52, 24), st.integers(57, 100), st.sampled_from(LAYERS))
def test_public_matrices_keep_their_digits(among, parties, x, digits, places, layer):
    op, left, right, options = layer
    x, digits = x.reshape(left), digits.reshape(right)
    weights = digits * 2.0**-places
    run = among(
        parties, lambda ops, x: public_factors.multiply_public(ops, x, weights, op, options), x
    )
    exact = exactly(op, x, digits, **options) * Fraction(1, 2**places)
    assert_within_a_unit(run.result, exact, (places > 64) * abs(x / 2**65).sum() + 1e-9)


@quick
@given(party_counts, ring(62))
def test_the_first_maximum_wins(among, parties, x):
    peak, place = among(parties, lambda ops, x: statistics.tournament(ops, x, True), x[None]).result
    assert peak == x.max()
    assert (place[0] == (np.arange(len(x)) == x.argmax())).all()


@quick
@given(ring(62, 24), ring(62, 24), shifts, st.sampled_from([("mul", (24,), (24,), {}), *LAYERS]))
def test_a_simulation_gives_the_real_results_but_for_rounding(among, x, y, shift, layer):
    op, left, right, options = layer

    def protocol(ops, x, y):
        found = ops.below(x, (0, 5), y, times_x=True)
        wide = ops.multiply(x.reshape(left), y.reshape(right), shift, op, options, wide=True)
        return found.bits, *found.products, wide, ops.shift(x, shift), ops.multiply(x, y)

    simulated = protocol(Simulated(bytes(16)), x, y)
    gaps = [
        abs(a - b).max() for a, b in zip(simulated, among(2, protocol, x, y).result, strict=True)
    ]
    assert (np.array(gaps) <= [0, 0, 0, shift > 0, shift > 0, 0]).all()


def test_numpy_gives_the_bits_of_the_c_loops(among, monkeypatch):
    assert loops.add_tables is not loops.IN_NUMPY["add_tables"], "the C module is not built"
    x = np.random.default_rng(0).integers(-(2**20), 2**20, (7, 67))

    def protocol(ops, x):
        wide = [ops.multiply(x, y, shift, wide=True) for y in (x, x[0]) for shift in (9, 32, 62)]
        scaled = [public_factors.scale(ops, x, np.ones(1), d) for d in (np.r_[3.0], np.r_[1.0:68])]
        found = ops.below(big := np.tile(x, 40), (0, 9), 3 * big, times_x=True)
        return statistics.softmax(ops, x, 16), found.bits, *found.products, *wide, *scaled

    def view():
        run = among(2, protocol, x)
        return np.concatenate([each.ravel() for each in (*run.result, *run.received, *run.dealt)])

    in_c = view()
    for name, loop in loops.IN_NUMPY.items():
        monkeypatch.setattr(loops, name, loop)
    assert wide_ring.multiply_wide is not wide_ring.IN_NUMPY
    monkeypatch.setattr(wide_ring, "multiply_wide", wide_ring.IN_NUMPY)
    assert (view() == in_c).all()


@pytest.mark.parametrize(
    ("shift", "lane"), [(16, np.int16), (9, np.int64), (28, np.int32), (62, np.int64)]
)
def test_limbs_give_the_bits_of_the_wide_products_in_c(monkeypatch, shift, lane):
    low, high = np.random.default_rng(shift).integers(-(2**63), 2**63, (2, 2, 131, 530))
    low[0] = high[0] = -1  # the largest sums of bytes
    x = wide_ring.Wide(low, high.astype(lane))
    operands = [(x, wide_ring.Wide(*(each[i, :17].T for each in x))) for i in (0, 1)]
    operands.append((wide_ring.Wide(*(each[1, :, :33].T for each in x)), x))
    for part in np.s_[1, 5], np.s_[1, :2]:  # thin ones have a loop of their own
        operands.append((x, wide_ring.Wide(*(each[part].T for each in x))))

    def products():
        wide = [wide_ring.wide_bilinear("matmul", *pair, shift, {}) for pair in operands]
        return np.concatenate([np.ravel(each.up(64 - shift)) for each in wide])

    in_c = products()
    monkeypatch.setattr(wide_ring, "_native", None)
    assert (products() == in_c).all()


def test_every_host_rounds_the_angle_tables_alike():
    angles = 2 * np.pi * np.arange(4096) / np.array([[2**12], [2**24]])
    exact = np.stack([np.cos(angles), np.sin(angles)], axis=1) * 2**loops.WAVE_BITS
    assert np.abs(exact - loops.angle_tables()).max() < 0.5 - 8 * np.spacing(2.0**29)
