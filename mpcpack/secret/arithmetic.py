"""Sums and products."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from mpcpack import protocols
from mpcpack.compat.fast import products
from mpcpack.compat.fast.products import PRODUCTS
from mpcpack.protocols import public_factors
from mpcpack.protocols.operations import as_array
from mpcpack.secret.layout import locally, move_axis, reshape, total, unbroadcast, unsqueeze
from mpcpack.secret.publics import as_public, representable
from mpcpack.secret.scales import common_bits, lift
from mpcpack.secret.steps import fixed_ring, from_ring, from_share, share_with, step
from mpcpack.secret.values import Public, Secret, Value, differentiable, is_secret, parts, precision

_ONE = torch.ones((), dtype=torch.float64)


def _combined(combine: Any, a: Value, b: Value) -> Secret:
    bits = common_bits(a, b)
    return from_share(combine(share_with(a, bits), share_with(b, bits)), bits)


_add = step("add")(partial(_combined, torch.add))
_sub = step("sub")(partial(_combined, torch.sub))
_neg = locally("neg", torch.neg)


def _shape(x: Value) -> Sequence[int]:
    return parts(x)[0].shape if is_secret(x) else ()


def add(a: Value, b: Value) -> Value:
    if not is_secret(a):
        return add(b, a) if is_secret(b) else a + b
    passed = [(x, partial(unbroadcast, shape=_shape(x))) for x in (a, b)]
    return differentiable(_add(a, b), *passed)


def sub(a: Value, b: Value) -> Value:
    if not is_secret(a, b):
        return a - b
    left, right = _shape(a), _shape(b)
    return differentiable(
        _sub(a, b),
        (a, lambda grad: unbroadcast(grad, left)),
        (b, lambda grad: neg(unbroadcast(grad, right))),
    )


def neg(x: Value) -> Value:
    if is_secret(x):
        return differentiable(_neg(x), (x, neg))
    return -x if isinstance(x, int) else -as_public(x)


def _scaled(x: Secret, factor: torch.Tensor, divisor: torch.Tensor) -> Secret:
    share, bits = parts(x)
    shape = torch.broadcast_tensors(share, factor, divisor)[0].shape
    factor = factor if bits else factor * 2.0 ** precision()
    public = np.atleast_1d(factor.numpy(), divisor.numpy())
    result = protocols.current().as_one(public_factors.scale, as_array(share), *public)
    return from_ring(result, shape, bits or precision())


def _product(op: str, x: Secret, y: Value, options: dict[str, Any] | None = None) -> Secret:
    (share, bits), options = parts(x), options or {}
    other, other_bits = parts(y) if is_secret(y) else (as_public(y), None)
    if other_bits is None and not other.is_floating_point():
        return from_share(products.product(op, share, other, **options), bits)
    if op != "mul" and not (share.dim() and other.dim()):
        getattr(torch, op)(share, other.long(), **options)  # raises torch's error
    if other_bits is not None:
        result = protocols.current().product(share, other, min(bits, other_bits), op, options)
        bits = max(bits, other_bits)
    elif op == "mul":  # a factor is infinite if not even one unit times it fits
        return _scaled(x, representable(other, 0 if bits else precision()), _ONE)
    else:
        (array, bits), factors = fixed_ring(x), representable(other).numpy()
        result = public_factors.multiply_public(protocols.current(), array, factors, op, options)
    is_scalar = share.dim() == other.dim() == (op == "matmul")
    return from_ring(result, () if is_scalar else result.shape, bits)


# `torch.<op>` of a secret and a secret or public value, with no gradient.
BILINEAR = {op: step(op)(partial(_product, op)) for op in PRODUCTS}


def mul(a: Value, b: Value) -> Value:
    if not is_secret(a):
        return mul(b, a) if is_secret(b) else a * b
    left, right = _shape(a), _shape(b)
    return differentiable(
        BILINEAR["mul"](a, b),
        (a, lambda grad: unbroadcast(mul(grad, b), left)),
        (b, lambda grad: unbroadcast(mul(grad, a), right)),
    )


@step("div")
def _over_public(x: Secret, divisor: Public) -> Secret:
    numbers = as_public(divisor).double()
    if not numbers.all():
        raise ZeroDivisionError("Cannot divide a secret by a public zero. Clamp the divisor first.")
    is_extreme = ~(numbers.abs() > 2.0**-63) | numbers.isinf()
    factor = torch.where(is_extreme, representable(1 / numbers, 0), 1) if is_extreme.any() else _ONE
    return _scaled(x, factor, numbers.masked_fill(is_extreme, 1))


def over_public(x: Secret, divisor: Public) -> Secret:
    """x / divisor, to within a unit."""
    shape = _shape(x)
    return differentiable(
        _over_public(x, divisor), (x, lambda grad: unbroadcast(over_public(grad, divisor), shape))
    )


def mean(x: Value, axes: Sequence[int]) -> Value:
    """Averages over axes, which stay with size one."""
    count = math.prod(x.shape[axis] for axis in axes) or math.nan
    return over_public(total(x, axes), count) if is_secret(x) else total(x, axes) / count


def transposed(matrix: Value) -> Value:
    return move_axis(matrix, -1, -2)


def factors(a: Value, b: Value) -> tuple[Value, Value]:
    """Operands for a matrix product: the first is secret if either is, or both have one dtype."""
    if is_secret(a, b):
        return a if is_secret(a) else lift(a), b
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype), b.to(dtype)


def matmul(a: Value, b: Value) -> Value:
    if not is_secret(a):
        if not is_secret(b):
            return torch.matmul(*factors(a, b))
        flipped = matmul(*(transposed(x) if x.dim() > 1 else x for x in (b, a)))
        return transposed(flipped) if min(a.dim(), b.dim()) > 1 else flipped
    if b.dim() == 1:
        column = matmul(a, unsqueeze(b, 1))
        return reshape(column, column.shape[:-1])
    if a.dim() == 1:
        row = matmul(unsqueeze(a, 0), b)
        return reshape(row, (*row.shape[:-2], row.shape[-1]))
    if a.dim() > 2 and b.dim() == 2:  # one product, and so one truncation of b's gradient
        rows = matmul(reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])), b)
        return reshape(rows, (*a.shape[:-1], b.shape[-1]))
    left, right = a.shape, b.shape
    return differentiable(
        BILINEAR["matmul"](a, b),
        (a, lambda grad: unbroadcast(matmul(grad, transposed(b)), left)),
        (b, lambda grad: unbroadcast(matmul(transposed(a), grad), right)),
    )


def dot(a: Value, b: Value) -> Value:
    """The inner product over the last axis, which stays with size one."""
    return reshape(matmul(unsqueeze(a, -2), unsqueeze(b, -1)), (*a.shape[:-1], 1))
