"""Linear systems."""

import crypten
import pytest
import torch

import mpcpack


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


@pytest.mark.parametrize("run", [mpcpack.simulate, mpcpack.launch])
@pytest.mark.parametrize(
    "singular",
    [torch.tensor([[1.0, 2], [2, 4]]), torch.zeros(2, 2), conditioned(5, 1e12, 100)],
    ids=["a repeated row", "zeros", "but for rounding"],
)
def test_a_singular_matrix_has_no_inverse(run, singular):
    batch = torch.stack([torch.eye(len(singular)), singular.float()])
    with pytest.raises(mpcpack.RangeError, match=r"test_solving\.py:\d+: the matrix is singular"):
        run(lambda: torch.linalg.inv(crypten.cryptensor(batch)).get_plain_text())


def test_a_singular_matrix_has_a_determinant():
    singular = torch.tensor([[1.0, 2], [2, 4]])
    found = mpcpack.simulate(
        lambda: torch.linalg.det(crypten.cryptensor(singular)).get_plain_text()
    )
    assert abs(found) < 1e-3
