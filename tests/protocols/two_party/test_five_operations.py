"""Two parties alone against Python's integers, torch and the curves' own formulas."""

import numpy as np
import pytest
import torch

from mpcpack.protocols.curves import WEIGHT_BITS, curves
from mpcpack.protocols.two_party import ferret, loops

EDGES = [0, 1, -1, 2, -2, 15, 16, 2**31, -(2**31), 2**62 - 1, -(2**62)]


@pytest.fixture(scope="module")
def pair(new_pair):
    return new_pair()


def numbers(pair, bits, *shape):
    return pair.random.integers(-(2**bits), 2**bits, shape)


def is_rounded(result, exact, shift):
    """Down or up, and not at all if nothing is cut."""
    exact = np.asarray(exact, object)
    return ((result == exact >> shift) | (result == -(-exact >> shift))).all()


@pytest.mark.parametrize("count", [0, 1, 2, 7, 300])
def test_comparison_is_exact_for_each_bound_and_factor(pair, count):
    x = np.resize([*EDGES, *numbers(pair, 62, 150), *numbers(pair, 5, 150)], count)
    other, bounds = numbers(pair, 63, count), [0, 1, -17, 16, 2**40]

    def below(party, x, other):
        found = party.below(x, bounds, other, times_x=True)
        return np.stack([found.bits, *found.products])

    expected = x < np.array(bounds)[:, None]
    assert (pair.compute(below, x, other) == [expected, expected * x, expected * other]).all()


def test_comparison_holds_where_the_shares_differ_in_one_digit(pair):
    first = numbers(pair, 63, 3, 64)
    second = -first + (np.array([[-1], [0], [1]]) << np.arange(64))
    bits = pair.run(lambda party, x: party.below(x).bits[0], (first, second))
    assert (sum(bits) == (first + second < 0)).all()


def test_truncation_is_within_a_unit_for_every_shift(pair):
    x, shifts = np.array([*EDGES, *numbers(pair, 62, 100)]), range(1, 63)
    results = pair.compute(lambda party, x: np.stack(party.truncate(x, *shifts)), x)
    assert all(is_rounded(result, x, shift) for result, shift in zip(results, shifts, strict=True))


def test_truncation_has_no_bias_even_for_the_shares_of_a_public_number(pair):
    shares = np.full(4000, 1), np.zeros(4000, np.int64)
    quarters = sum(pair.run(lambda party, x: party.shift(x, 2), shares))
    assert quarters.mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("shift", [1, 16, 32, 62])
def test_a_wide_product_fills_the_ring(pair, shift):
    x, y = numbers(pair, 62, 60), numbers(pair, shift - 1, 60)
    x, y = np.array([*EDGES, *x, *y]), np.array([*[1] * len(EDGES), *y, *x])
    result = pair.compute(lambda party, x, y: party.multiply(x, y, shift, wide=True), x, y)
    assert is_rounded(result, x.astype(object) * y.astype(object), shift)


@pytest.mark.parametrize(
    ("op", "left", "right", "options"),
    [
        ("mul", (3, 1), (5,), {}),
        ("mul", (0, 2), (2,), {}),
        ("matmul", (4,), (4,), {}),
        ("matmul", (2, 3, 4), (4, 2), {}),
        ("matmul", (3, 0), (0, 2), {}),
        ("conv1d", (1, 2, 7), (4, 1, 3), {"groups": 2, "stride": 2, "padding": 1}),
        ("conv_transpose2d", (1, 2, 2, 2), (2, 1, 2, 2), {"stride": 2}),
        ("matmul", (20, 30), (30, 10), {}),  # this and the next go to the lattice
        ("conv2d", (1, 3, 8, 8), (4, 3, 3, 3), {"padding": 1}),
    ],
)
def test_products_agree_with_torch(pair, op, left, right, options):
    x, y = numbers(pair, 20, *left), numbers(pair, 20, *right)
    exact = getattr(torch, op)(torch.from_numpy(x), torch.from_numpy(y), **options).numpy()
    narrow = pair.compute(lambda party, x, y: party.multiply(x, y, 16, op, options), x, y)
    assert narrow.shape == (exact.shape or (1,))
    assert is_rounded(narrow, exact, 16)
    wide = pair.compute(
        lambda party, x, y: party.multiply(x, y, 30, op, options, wide=True), x << 14, y << 14
    )
    assert is_rounded(wide, exact, 2)


def test_a_secret_times_itself_takes_half_the_bytes(new_pair, pair):
    x = numbers(pair, 63, 5, 2, 8)
    gram = pair.compute(lambda party, x: party.multiply(x, x, op="gram"), x)
    assert (gram == x @ x.swapaxes(1, 2)).all()
    fresh = new_pair()
    fresh.compute(lambda party, x: party.shift(x, 1), np.zeros(16_000))  # makes enough transfers
    sizes = []
    for work in (lambda party, x: party.multiply(x, x), lambda party, x: party.multiply(x, +x)):
        assert (fresh.compute(work, x[0]) == x[0] ** 2).all()
        sizes.append(fresh.bytes)
    assert 2 * sizes[0] == sizes[1]


def test_a_product_with_a_bit_and_an_and_of_words(pair):
    x, bit = numbers(pair, 63, 5, 3), pair.random.integers(0, 2, (5, 1))
    assert (pair.compute(lambda party, x, bit: party.times_bit(x, bit), x, bit) == x * bit).all()
    a, b = numbers(pair, 63, 2, 2, 9)
    first, second = pair.run(lambda party, a, b: party.bitwise_and(a, b), a, b)
    assert (first ^ second == (a[0] ^ a[1]) & (b[0] ^ b[1])).all()


@pytest.mark.parametrize("name", curves())
def test_a_series_is_as_close_as_the_maths_needs(pair, name):
    curve = curves()[name]
    x = np.round(np.linspace(curve.low, curve.high, 101) * 2**24).astype(np.int64)
    angles = np.outer(x / 2**24 * 2 * np.pi / curve.period, 1 + np.arange(len(curve.weights)))
    cosines, sines = np.array(curve.weights).T
    true = (curve.constant + np.cos(angles) @ cosines + np.sin(angles) @ sines) / 2**WEIGHT_BITS
    result = pair.compute(lambda party, x: party.series(name, x, 24, 32, -3.0), x) / 2**32
    assert abs(result / -3 - true).max() < 1e-7


def test_bytes_stay_within_their_budgets_over_several_batches_of_transfers(new_pair):
    pair = new_pair()
    x = numbers(pair, 30, 24_000)
    pair.compute(lambda party, x: party.multiply(x, x), x[:5000])
    for work, expected, most in [
        (lambda party, x: party.below(x, times_x=True).products[0][0], np.minimum(x, 0), 150),
        (lambda party, x: party.multiply(x, x << 16, 16, wide=True), x[:9000] ** 2, 900),
    ]:
        assert (pair.compute(work, x[: len(expected)]) == expected).all()
        assert pair.bytes < most * len(expected)


def test_numpy_gives_the_same_bits_as_c(new_pair, monkeypatch):
    def views():
        pair = new_pair()
        x = numbers(pair, 30, 45)

        def work(party, x):
            party.transfers._extended = ferret.SEED * 2  # so that Ferret serves
            return party.multiply(x, x, 16, wide=True) + party.series("gelu", x, 28, 16)

        return [*pair.run(work, pair.shares(x)), *pair.received[0], *pair.received[1]]

    if loops.offer is loops.IN_NUMPY["offer"]:
        pytest.skip("the C module is not built")
    in_c = views()
    for name, loop in loops.IN_NUMPY.items():
        monkeypatch.setattr(loops, name, loop)
    assert all(np.array_equal(*both) for both in zip(in_c, views(), strict=True))


def test_set_up_stays_under_its_bound_however_the_work_grows(new_pair):
    pair = new_pair()
    pair.run(lambda party: [list(party.transfers.take(1, 15_000)) for _ in range(19)])
    assert 1.4e6 < pair.bytes < 2.5e6
