"""Matrix products, linear systems and distances."""

from typing import Any

import torch
from torch import Tensor

from mpcpack.secret.arithmetic import matmul
from mpcpack.secret.layout import broadcast
from mpcpack.secret.solving import log_determinant, solve
from mpcpack.secret.values import Value
from mpcpack.torch_ops.registry import primitive, rule

primitive("bmm", "dot", "matmul", "mm", "mv", "vdot")(matmul)


@rule("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.t() if bias is None else x @ weight.t() + bias


@rule("bilinear")
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _linear((a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


@rule("addbmm")
def _addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _identity(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype).expand(a.shape)


@rule("linalg_solve")
def _as_columns(a: Tensor, b: Tensor, *, left: bool = True) -> Tensor:
    if not left:
        return torch.linalg.solve(a.mT, b.mT).mT
    if b.dim() == 1 or b.shape == a.shape[:-1]:
        return torch.linalg.solve(a, b.unsqueeze(-1).unsqueeze(0))
    return NotImplemented


@primitive("linalg_solve")
def _solve(a: Value, b: Value, *, results: Any) -> Value:
    return solve(a, broadcast(b, results[0].shape))


rule("linalg_inv")(lambda a: torch.linalg.solve(a, _identity(a)))


def _as_matrices(b: Tensor, a: Tensor) -> Tensor:
    """With so many axes that `solve` cannot take it for a batch of vectors."""
    return b.reshape(*[1] * a.dim(), *b.shape)


@rule("linalg_solve_triangular")
def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    skipped = int(unitriangular)
    a = (a.triu(skipped) if upper else a.tril(-skipped)) + _identity(a) * skipped
    return torch.linalg.solve(a, _as_matrices(b, a), left=left)


@rule("cholesky_solve")
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    """Reads one triangle, and gives the other a gradient too, as torch does."""
    lower = factor.mT if upper else factor
    lower = lower - lower.detach().triu(1)
    return torch.linalg.solve(lower.mT, torch.linalg.solve(lower, _as_matrices(b, lower)))


rule("cholesky_inverse")(
    lambda factor, upper=False: _cholesky_solve(_identity(factor), factor, upper)
)


@rule("linalg_cholesky")
def _cholesky(a: Tensor, *, upper: bool = False) -> Tensor:
    """Reads one triangle, with the gradient of a symmetric matrix, as torch does."""
    read = (a.mT if upper else a).detach()
    rest = read.tril() + read.tril(-1).mT + ((a + a.mT) - (a + a.mT).detach()) / 2
    columns = []
    for step in range(a.shape[-1]):
        column = rest[..., step] / rest[..., step, step : step + 1].sqrt()
        rest = rest - column.unsqueeze(-1) * column.unsqueeze(-2)
        columns.append(column)
    lower = torch.stack(columns, -1).tril()
    return lower.mT if upper else lower


primitive("linalg_slogdet")(log_determinant)
rule("logdet")(lambda a: torch.linalg.slogdet(a).logabsdet)


@rule("linalg_det")
def _det(a: Tensor) -> Tensor:
    sign, size = torch.linalg.slogdet(a)
    return sign * size.exp()


@rule("cdist")
def _cdist(a: Tensor, b: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """`compute_mode` trades a float's accuracy for speed, and has no counterpart here."""
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, dim=-1)


@rule("pdist")
def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, dim=-1)
