from functools import partial

import crypten
import pytest
import torch

import mpcpack
from mpcpack.testing import assert_matches_plaintext


@pytest.fixture
def compare(warm):
    return partial(mpcpack.compare, parties=warm(engine="crypten"))


def scaled_excess(x):
    growth = x.exp()
    unrelated = (x * x).sigmoid()
    excess = growth[None] - 20
    return excess * 100, unrelated


def doubles_in_a_loop(x):
    y = x.reciprocal() - 1 / 150
    for _ in range(12):
        y += y
    return y


def test_both_steps_are_named_with_their_lines(compare):
    result = compare(scaled_excess, torch.tensor([3.0]))
    [finding] = result.findings
    assert (finding.kind, finding.operation) == ("magnification", "mul")
    assert finding.origin.operation == "exp"
    assert finding.value == pytest.approx(result.max_error / 100, rel=0.2)
    for text in ("return excess * 100", finding.origin.where, "100 times"):
        assert text in str(result)


@pytest.mark.parametrize(
    ("fn", "x", "origin", "magnifier"),
    [
        (lambda x: x.exp() - 148, 5.0, "exp", "sub"),
        (lambda x: 148 - x.exp(), 5.0, "exp", "sub"),
        (lambda x: x.exp().reciprocal(), -7.0, "exp", "reciprocal"),
        (lambda x: (x - 0.3) * 30_000, 0.3001, "encrypt", "mul"),
        (lambda x: x.exp() > 2.716, 1.0, "exp", "gt"),
        (doubles_in_a_loop, 150.0, "reciprocal", "add"),
    ],
)
def test_each_way_of_magnifying_is_found(compare, fn, x, origin, magnifier):
    [finding] = compare(fn, torch.full((8,), x)).findings
    assert (finding.origin.operation, finding.operation) == (origin, magnifier)


@pytest.mark.parametrize("library", [crypten.nn, torch.nn])
def test_layers_are_named(compare, library):
    model = library.Sequential(library.Sigmoid(), library.Linear(1, 1))
    weight, bias = model.parameters()
    weight.data.fill_(30_000)
    bias.data.fill_(-30_000 * torch.tensor(5.0).sigmoid())
    [finding] = compare(model, torch.full((8, 1), 5.0)).findings
    assert "sigmoid" in finding.origin.operation
    assert finding.origin.layer != finding.layer
    assert "1" in finding.layer


def test_a_failed_assertion_names_them(warm):
    with pytest.raises(AssertionError, match=r"mul at .* that exp at (.|\n)*config="):
        assert_matches_plaintext(scaled_excess, torch.tensor([3.0]), parties=warm(engine="crypten"))
