"""Linear systems."""

import pytest
import torch


def conditioned(size, condition, scale=1.0):
    generator = torch.Generator().manual_seed(size)
    left, _, right = torch.linalg.svd(torch.randn(size, size, generator=generator).double())
    spread = torch.logspace(0, -1, size, base=condition, dtype=torch.float64)
    return (left * spread @ right * scale * 2**16).round() / 2**16


def test_solutions_and_gradients_are_torchs(differences):
    a, b = conditioned(3, 4, 5).float(), torch.tensor([[1.0, -2], [0.5, 3], [2, 0]])
    cases = {
        "solve": (torch.linalg.solve, a, b),
        "a public matrix": (lambda b: torch.linalg.solve(a, b[:, 0]), b),
        "a zero pivot, in a batch": (torch.linalg.inv, torch.stack([a, torch.eye(3).flip(0)])),
        "determinant": (torch.linalg.det, a),
    }
    assert differences(cases) == {}


@pytest.mark.slow
def test_the_stated_condition_holds_at_small_and_large_scales(differences):
    a = torch.stack([conditioned(8, 1000, scale) for scale in (10, 1e3, 1e5)])
    b = a @ torch.linspace(-1, 1, 8, dtype=torch.float64)
    b = (b * 2**16).round() / 2**16
    assert differences({"solve": (torch.linalg.solve, a, b)}, gradients=False, atol=0.01) == {}
