"""Comparisons, and the choices and roundings built on them. Secret results are exact."""

import math
from collections.abc import Callable, Sequence

import crypten
import crypten.communicator as comm
import torch

from mpcpack.secret.arithmetic import add, mul, neg, sub
from mpcpack.secret.layout import concat, move_axis, narrow, reshape, take
from mpcpack.secret.values import (
    Value,
    differentiable,
    fixed,
    fraction_bits,
    fused,
    is_secret,
    is_whole,
    precision,
    reinterpret,
    unless_fused,
)
from mpcpack.torch_ops import engines as engine


def _comparable(x: Value) -> Value:
    """A public bound beyond the ring becomes one that is still beyond every secret."""
    if is_secret(x):
        return x
    limit = 2.0 ** (59 - precision())
    return torch.as_tensor(x, dtype=torch.float64).clamp(-limit, limit)


def less(a: Value, b: Value) -> Value:
    if not is_secret(a, b):
        return a < b
    with crypten.no_grad():
        return sub(_comparable(a), _comparable(b)).lt(0)


def equal(a: Value, b: Value) -> Value:
    """Among three or more parties CrypTen's 0 * 0 is a step or two off, which counts as equal."""
    if not is_secret(a, b):
        return a == b
    parties = comm.get().get_world_size()
    with crypten.no_grad():
        difference = sub(_comparable(a), _comparable(b))
        if is_zero := fused("is_zero"):
            return is_zero(difference)
        slack = parties * 2.0 ** -precision() if parties > 2 else 0
        return negation(less(crypten.stack([difference, -difference]), -slack).sum(0))


@unless_fused("below")
def below(x: Value, bounds: Sequence[float]) -> Value:
    """Compares a secret with several bounds in the rounds of one. They index a new first axis."""
    stacked = torch.tensor(bounds, dtype=torch.float64).reshape(-1, *[1] * x.dim())
    return less(x, stacked)


def truth(x: Value) -> Value:
    """A boolean as a bool tensor or a whole secret. Users share theirs in fixed point."""
    if not is_secret(x):
        return x.bool()
    return x if is_whole(x) else less(0.5, x)


def negation(bit: Value) -> Value:
    return sub(1, bit) if is_secret(bit) else ~bit


def select(bit: Value, a: Value, b: Value) -> Value:
    """`a` where the bit is set, and `b` elsewhere."""
    if is_secret(bit):
        return add(b, mul(bit, sub(a, b) if is_secret(a, b) else _difference(a, b)))
    if not is_secret(a, b):
        return torch.where(bit, a, b)

    def only(x: Value, mask: torch.Tensor) -> Value:
        return mul(x, mask) if is_secret(x) else torch.where(mask, x, 0)

    return add(only(a, bit), only(b, ~bit))


def _difference(a: Value, b: Value) -> torch.Tensor:
    return neg(b) - neg(a)  # neg makes a public operand finite


@unless_fused("when_negative")
def when_negative(x: Value, *others: Value) -> tuple[Value, ...]:
    """The bit `x < 0` of a secret, then x and each other secret times that bit. No gradient."""
    with crypten.no_grad():
        bit = less(x, 0)
        return bit, *(mul(value, bit) for value in (x, *others))


def relu(x: Value) -> Value:
    if not is_secret(x):
        return torch.relu(x)
    # Only a tensor's owner may know that it needs a gradient, so that must change no message.
    if protocol := fused("relu"):
        result = protocol(x)
        output = result.shallow_copy()
        return differentiable(result, (x, lambda grad: when_negative(-output, grad)[2]))
    with crypten.no_grad():
        positive, negated = when_negative(-x)
        result = -negated
    return differentiable(result, (x, lambda grad: mul(grad, positive)))


def polarity(x: Value) -> Value:
    """-1 for a negative secret, and 1 otherwise."""
    return sub(1, mul(less(x, 0), 2))


def absolute(x: Value) -> Value:
    if not is_secret(x):
        return x.abs()
    with crypten.no_grad():
        negative, part = when_negative(x)
        result = sub(x, part.mul(2))
    return differentiable(result, (x, lambda grad: mul(grad, sub(1, mul(negative, 2)))))


def maximum(a: Value, b: Value) -> Value:
    if is_secret(a) and is_secret(b):
        return add(a, relu(sub(b, a)))
    return select(less(a, b), b, a) if is_secret(a, b) else torch.maximum(a, b)


def minimum(a: Value, b: Value) -> Value:
    if is_secret(a) and is_secret(b):
        return sub(a, relu(sub(a, b)))
    return select(less(b, a), b, a) if is_secret(a, b) else torch.minimum(a, b)


def clamp(x: Value, low: float, high: float) -> Value:
    if not is_secret(x):
        return x.clamp(low, high)
    with crypten.no_grad():
        under, inside = below(x, [low + 2.0 ** -precision(), high]).unbind(0)
    edges = add(mul(under, low), mul(negation(inside), high))
    return add(mul(x, sub(inside, under)), edges)


def fold(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combines neighbours along the last axis, in logarithmically many steps, until it is gone."""
    while (size := x.shape[-1]) > 1:
        left = torch.arange(0, size - 1, 2)
        pairs = combine(take(x, -1, left), take(x, -1, left + 1))
        x = concat([pairs, narrow(x, -1, size - 1, 1)], -1) if size % 2 else pairs
    return reshape(x, x.shape[:-1])


def largest(x: Value) -> Value:
    """The maximum over the last axis. As in torch's pooling, a tie goes to the first."""
    if not is_secret(x):
        return x.max(-1).values
    if not (tournament := fused("tournament")):
        return fold(x, maximum)
    peak, *wins = tournament(x)

    def gradient(grad: Value) -> Value:
        return mul(engine.current().fused["place"](grad, *wins), grad.unsqueeze(-1))

    return differentiable(peak, (x, gradient))


def largest_and_place(x: Value) -> tuple[Value, Value]:
    """Also the one-hot code of the first maximum. Only for an engine that has this protocol."""
    peak, place = engine.current().fused["largest_and_place"](x)
    return differentiable(peak, (x, lambda grad: mul(place, grad.unsqueeze(-1)))), place


def label_of_largest(x: Value, labels: torch.Tensor) -> Value:
    """The label at the first maximum over the last axis."""
    labels = labels.expand(x.shape)
    if not is_secret(x):
        return labels.gather(-1, x.argmax(-1, keepdim=True)).squeeze(-1)
    if protocol := fused("largest_and_label"):
        return fixed(protocol(x, labels)[1])
    with crypten.no_grad():
        pairs = concat([x.unsqueeze(0), labels.unsqueeze(0)], 0)
        return fold(pairs, lambda a, b: select(less(a[:1], b[:1]), b, a))[1]


def floor(x: Value) -> Value:
    """A secret result is whole, and has no gradient."""
    if not is_secret(x):
        return x.floor()
    if is_whole(x):
        return x
    with crypten.no_grad():
        bits = fraction_bits(x)
        estimate = reinterpret(x.div(2**bits), 0)
        # Otherwise each party rounds its own share.
        slack = 1 if engine.current().exact else comm.get().get_world_size()
        too_high = below(sub(x, estimate), range(1 - slack, slack + 1)).sum(0)
        return sub(add(estimate, slack), too_high)


def _digit(number: Value, count: int, unit: int) -> Value:
    """The one-hot code of `number // unit`, in a new last axis; all zeros if out of range."""
    under = move_axis(below(number, [digit * unit - 0.5 for digit in range(count + 1)]), 0, -1)
    return sub(narrow(under, -1, 1, count), narrow(under, -1, 0, count))


def one_hot(index: Value, size: int) -> Value:
    """Encodes a secret index, which may count from the end, in a new last axis.

    A large range is split into two digits, so it takes 2 * sqrt(size) comparisons, not `size`.
    """
    with crypten.no_grad():
        if size <= 16:
            either_end = _digit(add(index, size), 2 * size, 1)
            return add(narrow(either_end, -1, 0, size), narrow(either_end, -1, size, size))
        index = add(index, mul(less(index, -0.5), size))
        base = math.isqrt(size - 1) + 1
        high = _digit(index, base, base)
        low = _digit(sub(index, mul(high, torch.arange(base) * base).sum(-1)), base, 1)
        both = mul(high.unsqueeze(-1), low.unsqueeze(-2))
        return narrow(reshape(both, (*index.shape, base * base)), -1, 0, size)
