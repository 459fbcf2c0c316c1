"""Linear systems, by Gauss-Jordan elimination with pivots that stay secret."""

from typing import NamedTuple

import crypten
import torch

from mpcpack.secret.arithmetic import add, matmul, mul, neg, sub, transposed
from mpcpack.secret.comparisons import absolute, fold, label_of_largest, largest, one_hot, polarity
from mpcpack.secret.layout import broadcast, concat, narrow, total, unbroadcast, unsqueeze
from mpcpack.secret.powers import divide, log
from mpcpack.secret.scales import fixed
from mpcpack.secret.steps import step
from mpcpack.secret.values import Value, differentiable, is_secret, precision

_ROW_PEAK = 256  # rows are scaled to this, so that their small entries keep some digits
_REFINEMENTS = 2
_require_solved = step("solve")(lambda *_: ())  # for the range check; it sends nothing


class _Eliminated(NamedTuple):
    """A matrix as rows * balanced * columns.T, with the inverse of `balanced`."""

    rows: Value
    columns: Value
    inverse: Value
    pivots: Value
    swaps: Value  # whether each pivot came from another row

    def solve(self, b: Value) -> Value:
        return divide(matmul(self.inverse, divide(b, self.rows)), self.columns)

    def solve_transposed(self, a: Value, b: Value) -> Value:
        """With one step of refinement, which is enough for a gradient."""

        def roughly(b: Value) -> Value:
            scaled = divide(mul(b, _ROW_PEAK), self.columns)  # a column's peak is about as large
            return divide(matmul(transposed(self.inverse), scaled), mul(self.rows, _ROW_PEAK))

        x = roughly(b)
        return add(x, roughly(sub(b, matmul(transposed(a), x))))


def _eliminate(a: Value) -> _Eliminated:
    size, identity = a.shape[-1], torch.eye(a.shape[-1])
    rows = unsqueeze(add(mul(largest(absolute(a)), 1 / _ROW_PEAK), 2.0 ** (1 - precision())), -1)
    a = divide(a, rows)
    columns = unsqueeze(largest(transposed(absolute(a))), -1)
    work = concat([divide(a, transposed(columns)), broadcast(identity, a.shape)], -1)
    pivots, swaps = [], []
    for k in range(size):
        here = identity[:, k : k + 1]
        candidates = absolute(narrow(transposed(narrow(work, -1, k, 1)), -1, k, size - k))
        chosen = one_hot(label_of_largest(candidates, torch.arange(k, size)), size)
        row = matmul(chosen, work)
        work = add(work, mul(sub(here, transposed(chosen)), sub(row, narrow(work, -2, k, 1))))
        pivots.append(narrow(row, -1, k, 1))
        swaps.append(sub(1, narrow(chosen, -1, k, 1)))
        work = sub(work, mul(sub(narrow(work, -1, k, 1), here), divide(row, pivots[-1])))
    inverse = narrow(work, -1, size, size)
    return _Eliminated(rows, columns, inverse, concat(pivots, -2), concat(swaps, -2))


def solve(a: Value, b: Value) -> Value:
    """The matrix x of `a @ x = b`."""
    if not is_secret(a):
        return matmul(torch.linalg.inv(a.double()), b)
    with crypten.no_grad():
        eliminated = _eliminate(fixed(a))
        x = eliminated.solve(b)
        for _ in range(_REFINEMENTS):
            x = add(x, correction := eliminated.solve(sub(b, matmul(a, x))))
        _require_solved(correction, x, eliminated.pivots)
    solution = x.shallow_copy()

    def of_b(grad: Value) -> Value:
        return eliminated.solve_transposed(a, grad)

    return differentiable(
        x,
        (a, lambda grad: unbroadcast(neg(matmul(of_b(grad), transposed(solution))), a.shape)),
        (b, lambda grad: unbroadcast(of_b(grad), b.shape)),
    )


def log_determinant(a: Value) -> tuple[Value, Value]:
    """The sign of a secret matrix's determinant, and the logarithm of its size."""
    with crypten.no_grad():
        eliminated = _eliminate(fixed(a))
        factors = concat([eliminated.rows, eliminated.columns, absolute(eliminated.pivots)], -2)
        size = total(log(factors), [-2])
        flips = concat([polarity(eliminated.pivots), sub(1, mul(eliminated.swaps, 2))], -2)
        sign = fold(transposed(flips), mul)

    def gradient(grad: Value) -> Value:
        return eliminated.solve_transposed(a, mul(grad, torch.eye(a.shape[-1])))

    return sign, differentiable(size, (a, gradient))
