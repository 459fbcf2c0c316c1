"""The ranges and errors that docs/engine.md gives, against torch in float64."""

import math

import crypten
import pytest
import torch
from torch.nn import functional

from mpcpack.numerics.settings import active_settings
from mpcpack.numerics.simulator import simulating
from mpcpack.secret import comparisons, curves
from mpcpack.secret.arithmetic import matmul

ERROR = 1e-4


def positive(high, count=2000):
    return torch.logspace(-16, math.log2(high), count, base=2, dtype=torch.float64)


def signed(high):
    return torch.cat([positive(high), -positive(high), torch.linspace(-15, 15, 2001)])


def rows(low, high, length):
    noise = torch.randn(40, length, generator=torch.Generator().manual_seed(length))
    return noise.double() * torch.logspace(math.log10(low), math.log10(high), 40)[:, None]


def method(name, *args, **options):
    return lambda x: getattr(x, name)(*args, **options)


def error_of(function, *inputs, exact=None, bits=16):
    inputs = [(each.double() * 2**bits).round() / 2**bits for each in inputs]
    with simulating(active_settings({"encoder.precision_bits": bits}, "native"), 2):
        result = function(*map(crypten.cryptensor, inputs))
        got = result.share.double() / result.encoder.scale
    wanted = (exact or function)(*inputs).double()
    assert got.shape == wanted.shape
    return ((got - wanted).abs() / wanted.abs().clamp(min=1)).max().item()


CASES = {
    **{name: (method(name), signed(1e13)) for name in ("sigmoid", "tanh", "erf", "relu", "abs")},
    **{name: (getattr(curves, name), signed(1e13)) for name in ("gelu", "gelu_tanh", "softplus")},
    **{name: (method(name), positive(1e13)) for name in ("log", "sqrt")},
    **{name: (method(name), signed(1e9)) for name in ("sin", "cos")},
    "exp": (method("exp"), signed(1e13).clamp(max=31.8)),
    "reciprocal": (method("reciprocal"), torch.cat([positive(1e13), -positive(1e13)])),
    "floor": (comparisons.floor, signed(1e13)),
    "softmax": (method("softmax", 1), rows(1e-3, 1e12, 3000)),
    "softmax of one": (method("softmax", -1), rows(1, 10, 1)),
    "log_softmax": (method("log_softmax", 0), rows(1e-3, 1e12, 1000).T),
    "var": (method("var", 1), rows(1e-4, 1e6, 20_000)),
    "biased var": (method("var", (0, 1), False, True), rows(1, 10, 5)),
    "norm": (method("norm", dim=1), rows(1e-4, 1e7, 768)),
    "3-norm": (method("norm", 3, 1, True), rows(1, 1e7, 5)),
    "unit rms": (lambda x: torch.rms_norm(x, [768], eps=1e-12), rows(1e-4, 1e7, 768)),
    "squared error": (lambda x: crypten.nn.MSELoss()(x, x * 0), rows(1, 1e6, 7)),
    "max": (lambda x: x.max(0, True)[0], rows(1e-3, 1e12, 7)),
    "min": (method("min"), rows(1e-3, 1e12, 7)),
    "small factor": (lambda x: x * 1e-9, signed(1e13)),
    "large divisor": (lambda x: x / -123456.7, signed(1e13)),
    "small divisor": (lambda x: x / 3e-7, signed(1e6)),
    "small public weights": (lambda x: x @ rows(1e-8, 1e-7, 3), rows(1e6, 1e8, 40)),
    "public on the left": (lambda x: matmul(rows(1e-3, 1, 40), x), rows(1, 100, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_function_holds_over_its_range(name):
    assert error_of(*CASES[name]) < ERROR


def test_the_inverse_root_holds_over_its_range():
    assert error_of(method("inv_sqrt"), positive(1e13), exact=torch.rsqrt) < ERROR


def test_a_quotient_holds_whatever_the_size_of_its_operands():
    b = torch.cat([positive(1e13, 60), -positive(1e13, 60)])[:, None]
    a = (b * positive(4e9, 50)).clamp(-1e13, 1e13)
    assert error_of(lambda a, b: a / b, a, b) < ERROR


@pytest.mark.parametrize("bits", [9, 12, 21, 24])
def test_other_precisions_work(bits):
    x = torch.linspace(0.5, 5, 100).view(4, 25)
    for name in ("exp", "log", "sqrt", "reciprocal", "tanh", "erf", "cos", "var", "norm"):
        assert error_of(method(name), x, bits=bits) < max(ERROR, 4 * 2.0**-bits), name
    assert error_of(method("softmax", 1), x, bits=bits) < max(ERROR, 2.0**-bits)


def test_undefined_points_have_the_stated_values():
    x = torch.tensor([0.0, -4.0])
    assert error_of(lambda x: x / (x * 0), x, exact=torch.zeros_like) == 0
    assert error_of(method("sqrt"), x, exact=torch.zeros_like) == 0
    assert error_of(method("log"), x, exact=lambda x: x * 0 - 16 * math.log(2)) < ERROR


def test_a_masked_score_has_no_weight_at_all():
    scores = torch.tensor([[0.0, -1e9]]).expand(5000, 2)
    assert error_of(lambda x: x.softmax(1)[:, 1], scores) == 0


def test_a_count_times_a_small_factor_keeps_its_digits():
    assert error_of(lambda x: (x > 0).sum() * 1e-5, torch.ones(100_000)) < ERROR


def test_places_follow_cryptens_conventions():
    x = torch.tensor([[1.0, 7, 7], [9, -2, 3]])
    first = functional.one_hot(torch.tensor([1, 0]), 3)
    assert error_of(method("argmax", 1), x, exact=lambda _: first) == 0
    assert error_of(method("argmax"), x, exact=lambda x: x == 9) == 0
    assert error_of(method("argmin", 0, True, False), x, exact=method("argmin", 0, True)) == 0


def test_padding_never_wins_a_pool():
    x = rows(1, 10, 40)[None, None] - 1e6
    pooled = method("max_pool2d", 3, padding=1, stride=2)
    assert error_of(pooled, x, exact=lambda x: functional.max_pool2d(x, 3, 2, 1)) == 0
