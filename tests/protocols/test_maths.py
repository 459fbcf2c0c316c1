"""The maths on the five operations, over the whole ring and at each precision, against float64."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from mpcpack.protocols import powers, statistics

TOP = 2**62 - 2**42  # what an approximation's error cannot take out of the ring
POSITIVE = np.unique(np.r_[np.geomspace(1, TOP, 400).astype(np.int64), 2 ** np.arange(62)])
POSITIVE = np.r_[POSITIVE, 4 ** np.arange(1, 31) - 1, 2**62 - 1]

pytestmark = pytest.mark.parametrize(
    ("bits", "frugal"),
    [(0, False), (9, True), (16, False), (24, True), (32, False)],
)


@pytest.fixture
def check(among, bits, frugal):
    def check(protocol, function, *shares, error=5e-6, units=1, result_bits=bits):
        """The error is absolute where the true value is under 1, and relative above."""
        got = among(2, protocol, *shares, frugal=frugal).result / 2.0**result_bits
        wanted = function(*(torch.from_numpy(share / 2.0**bits) for share in shares)).numpy()
        fits = abs(wanted) < TOP / 2**result_bits
        excess = (abs(got - wanted) - units / 2**result_bits) / np.maximum(abs(wanted), 1)
        assert got.shape == wanted.shape and fits.mean() > 0.5
        assert excess[fits].max() < error

    return check


def line(bits, reach):
    return np.rint(np.linspace(-reach, reach, 1501) * 2**bits).astype(np.int64)


def everywhere(bits):
    return np.r_[-POSITIVE, line(bits, 18), POSITIVE]


def test_exp(check, among, bits, frugal):
    x = np.r_[-POSITIVE, line(bits, 43)]
    check(lambda ops, x: powers.exp(ops, x, bits), torch.exp, x)
    beyond = POSITIVE[43 << bits < POSITIVE]
    assert (among(2, lambda ops, x: powers.exp(ops, x, bits), beyond).result == 2**62).all()


def test_logarithm_and_roots(check, bits):
    check(lambda ops, x: powers.log(ops, x, bits, bits), torch.log, POSITIVE, error=1e-6, units=3)
    check(lambda ops, x: powers.sqrt(ops, x, bits), torch.sqrt, POSITIVE, error=1e-6)
    check(lambda ops, x: powers.sqrt(ops, x, bits), torch.zeros_like, np.r_[0, -POSITIVE], units=0)
    check(lambda ops, x: powers.rsqrt(ops, x, bits), torch.rsqrt, POSITIVE)


def test_quotients(check, bits, frugal):
    a, b = np.r_[0, POSITIVE[::9], -POSITIVE[-1]][:, None], np.r_[POSITIVE[::3], -POSITIVE[1::3]]
    close = {"error": 3e-6 if frugal else 1e-12, "units": 1.25}
    check(lambda ops, a, b: powers.divide(ops, a, b, bits, bits, bits), torch.div, a, b, **close)
    check(
        lambda ops, a: powers.divide(ops, a, 0 * a, bits, bits, bits), torch.zeros_like, b, units=0
    )
    for public in (np.ones(1), np.geomspace(-1e-12, -1e18, 30)[:, None]):
        check(
            lambda ops, b, public=public: powers.divide(ops, public, b, 0, bits, bits),
            lambda b, public=public: torch.from_numpy(public) / b,
            b,
            **close,
        )
    for a_bits, b_bits in (0, 32), (44, 0), (28, 16):
        check(
            lambda ops, a, b, own=(a_bits, b_bits): powers.divide(ops, a, b, *own, bits),
            lambda a, b, places=b_bits - a_bits: a / b * 2.0**places,
            a >> 20,
            b,
            **close,
        )


@pytest.mark.parametrize(
    ("piece", "function"),
    [
        (("sigmoid", 0, 1, 0), torch.sigmoid),
        (("sigmoid", 0, 2, 1), lambda x: x.tanh() + 1),
        (("erf", -1, 1, 0), torch.erf),
        (("gelu", 0, None, 0), functional.gelu),
        (("softplus", 0, None, 0), functional.softplus),
    ],
)
def test_curves(check, bits, piece, function):
    error = 1e-6 if bits > 16 else 2e-5
    check(
        lambda ops, x: powers.piecewise(ops, x, bits, *piece),
        function,
        everywhere(bits),
        error=error,
    )


def test_waves(check, bits):
    x = np.r_[line(bits, 7), line(bits, 1e8)]
    check(lambda ops, x: powers.wave(ops, x, bits, "sin"), torch.sin, x, error=2e-6)
    check(lambda ops, x: powers.wave(ops, x, bits, "cos"), torch.cos, x, error=2e-6)


def rows(length):
    """With every norm that fits the ring."""
    noise = np.random.default_rng(length).normal(size=(124, length))
    noise /= np.linalg.norm(noise, axis=1, keepdims=True)
    return np.rint(noise * np.geomspace(length, TOP, 124)[:, None]).astype(np.int64)


@pytest.mark.parametrize("length", [1, 3, 300])
def test_statistics(check, bits, length):
    x, last = rows(length), {"dim": -1, "keepdim": True}
    check(lambda ops, x: statistics.softmax(ops, x, bits), lambda x: x.softmax(-1), x)
    check(
        lambda ops, x: statistics.log_sum_exp(ops, x, bits),
        lambda x: x.logsumexp(**last),
        x,
        units=3,
    )
    for divisor in (1, length + 0.5):
        check(
            lambda ops, x, divisor=divisor: statistics.mean_square(ops, x, bits, divisor),
            lambda x, divisor=divisor: x.square().sum(**last) / divisor,
            x[: 100 if bits else 90],
            error=1e-14,
        )
        check(
            lambda ops, x, divisor=divisor: statistics.root_mean_square(ops, x, bits, divisor),
            lambda x, divisor=divisor: x.norm(**last) / math.sqrt(divisor),
            x,
        )
    epsilon = 16 / 4**bits

    def gain(x):
        return (x.square().mean(**last) + epsilon).rsqrt()

    check(lambda ops, x: statistics.unit_rms(ops, x, bits, epsilon)[0], lambda x: x * gain(x), x)
    check(lambda ops, x: statistics.unit_rms(ops, x, bits, epsilon)[1], gain, x)
