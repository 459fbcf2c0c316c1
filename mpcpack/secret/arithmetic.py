"""Sums and products.

CrypTen's truncation goes wrong with probability |n| / 2^64, for the element n that it shortens.
So these functions truncate as seldom, and as small a number, as they can.
"""

import math
from collections.abc import Sequence

import crypten
import torch

from mpcpack.secret.layout import broadcast, move_axis, reshape, total, unbroadcast
from mpcpack.secret.values import (
    Value,
    differentiable,
    fixed,
    fraction_bits,
    is_secret,
    is_whole,
    lift,
    precision,
    reinterpret,
    representable,
)
from mpcpack.torch_ops import engines as engine


def add(a: Value, b: Value) -> Value:
    if not is_secret(a):
        return add(b, a) if is_secret(b) else a + b
    if is_secret(b):
        return a.add(b) if is_whole(a) and is_whole(b) else fixed(a).add(fixed(b))
    if isinstance(b, int):
        return a.add(b)
    b = representable(b)
    if is_whole(a) and b.frac().any():
        a = fixed(a)
    return broadcast(a, b.shape).add(b)


def neg(x: Value) -> Value:
    return -x if is_secret(x) or isinstance(x, int) else -representable(x)


def sub(a: Value, b: Value) -> Value:
    return add(a, neg(b)) if is_secret(a, b) else a - b


def _as_fraction(factor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Integers and one divisor. A small factor keeps as many significant bits as a large one."""
    if not factor.frac().any():
        return factor.long(), 1
    largest = factor.abs().max().item()
    if factor.abs().eq(largest).all() and 2**-40 < largest < 1:
        inverse = round(1 / largest)
        if abs(inverse * largest - 1) < 1e-7:
            return factor.sign().long(), inverse
    bits = min(precision() + max(0, -math.floor(math.log2(largest))), 48)
    return (factor * 2**bits).round().long(), 2**bits


def _times_public(x: Value, factor: torch.Tensor, summed_axis: int | None = None) -> Value:
    if engine.current().exact and summed_axis is None:
        return x.mul(factor)
    numerator, divisor = _as_fraction(factor)
    bits = fraction_bits(x)
    if bits == 0 and divisor > 1:
        bits = precision()
        if (factor * 2**bits).frac().any():
            x = fixed(x)
        else:
            numerator, divisor = (factor * 2**bits).long(), 1
    product = reinterpret(x, 0).mul(numerator)
    if summed_axis is not None:
        product = product.sum(summed_axis)
    product = reinterpret(product, bits)
    return product.div(divisor) if divisor > 1 else product


def mul(a: Value, b: Value) -> Value:
    if not is_secret(a):
        return mul(b, a) if is_secret(b) else a * b
    with crypten.no_grad():
        result = a.mul(b) if is_secret(b) else _times_public(a, representable(b))
    return differentiable(
        result,
        (a, lambda grad: unbroadcast(mul(grad, b), a.shape)),
        (b, lambda grad: unbroadcast(mul(grad, a), b.shape)),
    )


def weighted_sum(terms: Value, weights: Sequence[float]) -> Value:
    """Sums the first axis of a secret with public weights, truncating at most once. No gradient."""
    factor = representable(weights).reshape(-1, *[1] * (terms.dim() - 1))
    with crypten.no_grad():
        return _times_public(terms, factor, summed_axis=0)


def mean(x: Value, axes: Sequence[int]) -> Value:
    """Averages over axes, which stay with size one."""
    count = math.prod(x.shape[axis] for axis in axes)
    return mul(total(x, axes), 1 / count if count else math.nan)


def transposed(matrix: Value) -> Value:
    return move_axis(matrix, -1, -2)


def alike(a: Value, b: Value) -> tuple[Value, Value]:
    """Two secrets if either is one, and otherwise two tensors of one dtype."""
    if is_secret(a, b):
        return a if is_secret(a) else lift(a), b if is_secret(b) else lift(b)
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype), b.to(dtype)


def factors(a: Value, b: Value) -> tuple[Value, Value]:
    """Like `alike`, but a public `b` stays so if the engine can multiply by it without loss."""
    if is_secret(a) and not is_secret(b) and engine.current().exact:
        return a, representable(b)
    return alike(a, b)


def matmul(a: Value, b: Value) -> Value:
    if not is_secret(a) and is_secret(b) and engine.current().exact:
        flipped = matmul(*(transposed(x) if x.dim() > 1 else x for x in (b, a)))
        return transposed(flipped) if min(a.dim(), b.dim()) > 1 else flipped
    a, b = factors(a, b)
    if not is_secret(a):
        return a @ b
    if b.dim() == 1:
        column = matmul(a, b.unsqueeze(1))
        return reshape(column, column.shape[:-1])
    if a.dim() == 1:
        row = matmul(a.unsqueeze(0), b)
        return reshape(row, (*row.shape[:-2], row.shape[-1]))
    if a.dim() > 2 and b.dim() == 2:  # one product, and so one truncation of b's gradient
        rows = matmul(reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])), b)
        return reshape(rows, (*a.shape[:-1], b.shape[-1]))
    with crypten.no_grad():
        result = a.matmul(b)
    return differentiable(
        result,
        (a, lambda grad: unbroadcast(matmul(grad, transposed(b)), a.shape)),
        (b, lambda grad: unbroadcast(matmul(transposed(a), grad), b.shape)),
    )


def dot(a: Value, b: Value) -> Value:
    """The inner product over the last axis, which stays with size one."""
    return reshape(matmul(a.unsqueeze(-2), b.unsqueeze(-1)), (*a.shape[:-1], 1))
