"""Comparisons, booleans and choices."""

from collections.abc import Callable
from typing import Any

import crypten
import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.secret import comparisons
from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.layout import broadcast, unbroadcast
from mpcpack.secret.values import Value, differentiable, is_secret
from mpcpack.torch_ops.refusals import Refusal
from mpcpack.torch_ops.registry import primitive, rule

primitive("lt")(comparisons.less)
primitive("gt")(lambda a, b: comparisons.less(b, a))
primitive("le")(lambda a, b: comparisons.negation(comparisons.less(b, a)))
primitive("ge")(lambda a, b: comparisons.negation(comparisons.less(a, b)))
primitive("eq")(comparisons.equal)
primitive("ne")(lambda a, b: comparisons.negation(comparisons.equal(a, b)))
primitive("relu")(comparisons.relu)
rule("signbit")(lambda x: x < 0)


def _bits(combine: Callable[..., Value]) -> Callable[..., Value]:
    def evaluate(*operands: Value) -> Value:
        return combine(
            *(comparisons.truth(x) if is_secret(x) else torch.as_tensor(x).long() for x in operands)
        )

    return evaluate


primitive("bitwise_not")(_bits(comparisons.negation))
primitive("bitwise_and")(_bits(mul))
primitive("bitwise_or")(_bits(lambda a, b: sub(add(a, b), mul(a, b))))
primitive("bitwise_xor")(_bits(lambda a, b: sub(add(a, b), mul(mul(a, b), 2))))
rule("logical_not")(lambda x: ~x.bool())
rule("logical_and")(lambda a, b: a.bool() & b.bool())
rule("logical_or")(lambda a, b: a.bool() | b.bool())
rule("logical_xor")(lambda a, b: a.bool() ^ b.bool())


@rule("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor")
def _of_masks_only(*operands: Any) -> Tensor:
    if any(torch.as_tensor(x).dtype is not torch.bool for x in operands):
        raise Refusal("only masks have bitwise operators. If this is one, write mask.bool()")
    return NotImplemented


@primitive("where.self")
def _where(condition: Value, a: Value, b: Value, *, results: Any) -> Value:
    return broadcast(comparisons.select(comparisons.truth(condition), a, b), results[0].shape)


@rule("masked_fill")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, x.new_empty(()).fill_(value), x)


def _sharing_ties(extreme: Callable[..., Value], direction: int) -> Callable[..., Value]:
    """As in torch, two equal operands get half of the gradient each."""

    def evaluate(a: Value, b: Value) -> Value:
        a, b = (x if is_secret(x) else x.double() for x in (a, b))
        with crypten.no_grad():
            result = extreme(a, b)

        def gradient(x: Value, other: Value) -> Callable[[Value], Value]:
            def of_x(grad: Value) -> Value:
                lead = mul(sub(comparisons.less(other, x), comparisons.less(x, other)), direction)
                return unbroadcast(mul(mul(grad, add(lead, 1)), 0.5), x.shape)

            return of_x

        return differentiable(result, (a, gradient(a, b)), (b, gradient(b, a)))

    return evaluate


primitive("maximum", "fmax")(_sharing_ties(comparisons.maximum, 1))
primitive("minimum", "fmin")(_sharing_ties(comparisons.minimum, -1))


def _are_bounds(low: Any, high: Any) -> bool:
    return all(isinstance(bound, int | float) for bound in (low, high)) and low <= high


@rule("clamp")
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    if _are_bounds(low, high):
        return NotImplemented
    x = x if low is None else torch.where(x < low, low, x)
    return x if high is None else torch.where(x > high, high, x)


primitive("clamp")(lambda x, low, high: comparisons.clamp(x, low, high))
primitive("hardtanh")(lambda x, low=-1, high=1: comparisons.clamp(x, low, high, closed=False))
rule("hardsigmoid")(lambda x: functional.hardtanh(x, -3, 3) / 6 + 0.5)
rule("hardswish")(lambda x: x * functional.hardsigmoid(x))


@rule("leaky_relu", "_prelu_kernel")
def _leaking(x: Tensor, slope: Any = 0.01) -> Tensor:
    return (positive := x.relu()) + (x - positive) * slope


rule("clamp_min")(lambda x, low: _clamp(x, low))
rule("clamp_max")(lambda x, high: _clamp(x, None, high))


@rule("isclose")
def _isclose(
    a: Tensor, b: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    return (a * 1.0 - b * 1.0).abs() <= atol + rtol * (b * 1.0).abs()
