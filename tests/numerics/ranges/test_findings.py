import math
from functools import partial

import crypten
import numpy
import pytest
import torch

import mpcpack

X = torch.randn(8, 50, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def compare(warm):
    return partial(mpcpack.compare, parties=warm(engine="crypten"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("exp", -600),
        ("exp", 10),
        ("log", 300),
        ("log", -1),
        ("reciprocal", 500),
        ("reciprocal", 0),
        ("sqrt", 0.01),
        ("sqrt", 300),
        ("erf", 2),
        ("sigmoid", 600),
        ("tanh", -300),
        ("sin", 100),
    ],
)
def test_an_approximation_outside_its_domain_is_named(compare, name, value):
    def fn(x):
        result = getattr(x, name)()
        return (result * result).log()  # garbage in, and not to blame

    (finding,) = compare(fn, torch.tensor([0.5, value])).findings
    assert (finding.kind, finding.operation) == ("domain", name)
    assert finding.value == pytest.approx(value, abs=1e-4)
    assert finding.site == (__file__, fn.__code__.co_firstlineno + 1)
    assert f"test_findings.py:{finding.site.line}" in str(finding)
    assert finding.remedy in str(finding)


def test_a_setting_overridden_inside_the_function_counts(compare):
    def fn(x):
        with crypten.cfg.temp_override({"functions.reciprocal_all_pos": True}):
            return x.reciprocal()

    assert compare(lambda x: x.reciprocal(), torch.tensor([-4.0])).findings == []
    assert compare(fn, torch.tensor([-4.0])).findings[0].kind == "domain"


@pytest.mark.parametrize(
    ("fn", "x", "operation"),
    [
        (lambda x: x.softmax(0), [0.0, -1e4], "softmax"),
        (lambda x: x.softmax(0), [0.0] * 400, "softmax"),
        (lambda x: x.log_softmax(0), [0.0] * 400, "log_softmax"),
        (lambda x: x.norm(), [30.0, 40.0], "norm"),
        (lambda x: x / x, [1000.0], "div"),
    ],
)
def test_an_approximation_inside_another_operation_is_blamed_on_that(compare, fn, x, operation):
    result = compare(fn, torch.tensor(x))
    assert result.max_error > 0.1
    assert [finding.operation for finding in result.findings] == [operation]


def test_a_finding_in_a_model_names_its_layer(compare):
    model = crypten.nn.Sequential(crypten.nn.ReLU(), crypten.nn.Sigmoid())
    (finding,) = compare(model, torch.tensor([600.0])).findings
    assert (finding.operation, finding.layer) == ("sigmoid", "1")
    assert "layer 1" in str(finding)


class Exponential(torch.nn.Module):
    def forward(self, x):
        return x.exp()


def test_a_converted_model_has_wider_domains_of_its_own(compare):
    model = torch.nn.Sequential(torch.nn.ReLU(), Exponential())
    result = compare(model, torch.tensor([10.0]))
    assert result.findings == []
    assert result.max_error < 1e-3 * math.exp(10)
    (finding,) = compare(model, torch.tensor([35.0])).findings
    assert (finding.kind, finding.layer) == ("overflow", "1.Exp")


@pytest.mark.parametrize(
    ("fn", "x", "operation", "value", "limit"),
    [
        (lambda x: x * x, 1e5, "mul", 1e10, 2**31),
        (lambda x: x * 1e5, -1e5, "mul", -1e10, 2**31),
        (lambda x: x.matmul(x), 4e4, "matmul", 3.2e9, 2**31),
        (lambda x: x.pow(3), 2e3, "pow", 8e9, 2**31),
        (lambda x: x * 10**10, 1e5, "mul", 1e15, 2**47),
        (lambda x: x.sum(), 1e14, "sum", 2e14, 2**47),
        (lambda x: x.repeat(2, 1).trace(), 1e14, "trace", 2e14, 2**47),
        (lambda x: x.index_add(0, torch.arange(2), x), 1e14, "index_add", 2e14, 2**47),
        (lambda x: x.scatter_add(0, torch.arange(2), x), 1e14, "scatter_add", 2e14, 2**47),
    ],
)
def test_ring_overflow_is_named(compare, fn, x, operation, value, limit):
    result = compare(fn, torch.tensor([x, x]))
    (finding,) = result.findings
    assert (finding.kind, finding.operation) == ("overflow", operation)
    assert finding.value == pytest.approx(value)
    assert finding.valid == (-limit, limit)
    assert (result.simulated - result.plain).abs().min() > limit


@pytest.mark.parametrize(
    ("fn", "x"),
    [(abs, 1e15), (abs, -math.inf), (lambda x: crypten.cryptensor([1e15], src=1), 0.0)],
)
def test_an_input_beyond_the_ring_is_refused(compare, fn, x):
    with pytest.raises(ValueError, match=r"2\^47 or more"):
        compare(fn, torch.tensor([x, x]))


@pytest.mark.parametrize(
    ("fn", "x", "operation", "value"),
    [
        (lambda x: x * 2, [1e-6], "encrypt", 1e-6),
        (lambda x: x * 1000, [1e-6, 1.0], "encrypt", 1e-6),
        (lambda x: x * 1e-6, [100.0], "mul", 1e-6),
        (lambda x: x * 2e-5, [100.0], "mul", 2e-5),
        (lambda x: x * x, [2**-10], "mul", 2**-20),
        (lambda x: (x + 1e-6) * 10**6, [0.0], "add", 1e-6),
    ],
)
def test_a_value_below_the_precision_is_named(compare, fn, x, operation, value):
    (finding,) = compare(fn, torch.tensor(x)).findings
    assert (finding.kind, finding.operation) == ("precision", operation)
    assert finding.value == pytest.approx(value)
    assert finding.valid[0] == 2**-16
    assert "encoder.precision_bits" in finding.remedy


def test_a_converted_models_lost_weights_are_named(compare):
    model = torch.nn.Linear(50, 2)
    torch.nn.init.constant_(model.weight, 3e-6)
    assert compare(model, X).findings == []
    (finding,) = compare(model, X * 1e5).findings
    assert (finding.kind, finding.operation) == ("precision", "encrypt")


def test_a_quotient_that_magnifies_its_reciprocals_error_is_named(compare):
    divisors = torch.linspace(150, 190, 50)
    assert compare(lambda x, y: x / y, X, divisors).findings == []
    (finding,) = compare(lambda x, y: x / y, X * 1000, divisors).findings
    assert (finding.kind, finding.operation) == ("domain", "div")
    assert compare(lambda x, y: (x / 128) / (y / 128), X * 1000, divisors).findings == []


@pytest.mark.parametrize(("value", "kind"), [(1e14, "overflow"), (1e13, "truncation")])
def test_the_sum_inside_an_average_pool_is_checked(compare, value, kind):
    (finding,) = compare(lambda x: x.avg_pool2d(2), torch.full((1, 1, 2, 2), value)).findings
    assert (finding.kind, finding.operation) == (kind, "avg_pool2d")


def test_an_operand_may_be_passed_under_the_name_tensor(compare):
    def fn(x):
        if torch.is_tensor(x):
            return x + 1
        return x.index_add(0, torch.arange(8), tensor=crypten.mpc.MPCTensor(tensor=X * 0 + 1))

    assert compare(fn, X).max_error < 1e-4


@pytest.mark.parametrize("world_size", [2, 3])
def test_the_truncation_probability_is_the_rate_at_which_real_parties_fail(warm, world_size):
    square = partial(mpcpack.compare, lambda x: x * x, parties=warm(world_size, engine="crypten"))
    (finding,) = square(torch.tensor([2e4])).findings
    assert (finding.kind, finding.operation) == ("truncation", "mul")
    many = square(torch.full((50_000,), 2e4))
    failed = (many.encrypted - many.plain).abs() > 1e3
    assert finding.probability == pytest.approx(failed.float().mean().item(), abs=0.008)


def test_one_party_cannot_fail_in_truncation(warm):
    result = mpcpack.compare(
        lambda x: x * x, torch.full((100,), 2e4), parties=warm(1, engine="crypten")
    )
    assert (result.findings, result.truncation_probability, result.max_error) == ([], 0, 0)


def confident_loss(x):
    labels = torch.eye(50)[X.argmax(1)]
    return crypten.nn.CrossEntropyLoss()(x * 10, labels)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.exp() + x.sigmoid() + x.tanh() + x.cos(),
        lambda x: (x.abs() + 0.1).log() + (x.abs() * 10 + 0.1).sqrt(),
        lambda x: x / (x.sign() * 2),
        lambda x: (x - x).sqrt(),
        lambda x: (x * 20).softmax(1) * x,
        lambda x: (x - x.mean()) * (x.var() + 1e-8).inv_sqrt(),
        lambda x: x.matmul(x.t()).relu().max(1)[0] * 100.5,
        lambda x: (x > 0) * 0.5,
        confident_loss,
    ],
)
def test_programs_in_range_get_no_finding(compare, fn):
    result = compare(fn, X)
    assert result.findings == []
    torch.testing.assert_close(result.encrypted, result.plain, atol=0.1, rtol=0.06)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda: crypten.cryptensor(numpy.array([1.5])), 1.5),
        (lambda: crypten.cryptensor([2.5], precision=20) * crypten.cryptensor([2.0]), 5),
        (lambda: crypten.cryptensor([2.5, 1.0], precision=12).max(), 2.5),
    ],
)
def test_arrays_and_mixed_precisions_are_right_all_three_ways(compare, fn, expected):
    result = compare(fn)
    values = [each.item() for each in (result.plain, result.simulated, result.encrypted)]
    assert values == pytest.approx([expected] * 3, abs=1e-3)
    assert result.findings == []
