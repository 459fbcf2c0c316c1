"""Comparisons, and the choices and roundings built on them. Secret results are exact."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from mpcpack import protocols
from mpcpack.compat.fast.shares import is_first_party
from mpcpack.protocols import Operations, Share, statistics
from mpcpack.protocols.operations import LIMIT, as_array
from mpcpack.secret import layout, values
from mpcpack.secret.arithmetic import add, mul, neg, sub
from mpcpack.secret.publics import as_public, encoded, is_fractional, representable
from mpcpack.secret.scales import common_bits, fixed, reinterpret
from mpcpack.secret.steps import from_ring, ring, ring_rows, share_with, step
from mpcpack.secret.values import Public, Secret, Value, differentiable, is_secret, parts


def _bound(public: Public, bits: int, towards: Callable[..., torch.Tensor]) -> torch.Tensor:
    """In units. It is rounded as a secret was, unless that was exact or the bound would vanish."""
    numbers = as_public(public)
    if not numbers.is_floating_point():
        return numbers.clamp(-LIMIT >> bits, LIMIT >> bits) << bits if bits else numbers
    units = representable((numbers * 2.0**bits).clamp(-LIMIT, LIMIT), 0)
    is_rounded = (units.abs() > 0.5) & bool(bits)
    return torch.where(is_rounded, units.round(), towards(units)).long()


def _difference(a: Value, b: Value) -> torch.Tensor:
    """A share of a number that is negative just if a is less than b."""
    if not is_secret(b):
        share, bits = parts(a)
        return share - _bound(b, bits, torch.ceil) * is_first_party()
    if not is_secret(a):
        share, bits = parts(b)
        return _bound(a, bits, torch.floor) * is_first_party() - share
    bits = common_bits(a, b)
    return share_with(a, bits) - share_with(b, bits)


@step("less")
def _less(a: Value, b: Value) -> Secret:
    difference = _difference(a, b)
    return from_ring(protocols.current().below(as_array(difference)).bits, difference.shape, 0)


def less(a: Value, b: Value) -> Value:
    return _less(a, b) if is_secret(a, b) else a < b


@step("equal")
def _equal(a: Secret, b: Value) -> Secret:
    difference = _difference(a, b)
    negative, under_one = protocols.current().below(as_array(difference), (0, 1)).bits
    result = under_one - negative
    if not is_secret(b):  # no secret equals a bound that lies between two of its values
        bits = values.fraction_bits(a)
        result *= (_bound(b, bits, torch.ceil) == _bound(b, bits, torch.floor)).numpy()
    return from_ring(result, difference.shape, 0)


def equal(a: Value, b: Value) -> Value:
    if is_secret(a):
        return _equal(a, b)
    return _equal(b, a) if is_secret(b) else a == b


@step("below")
def below(x: Secret, bounds: Sequence[float]) -> Secret:
    """Compares a secret with several bounds in the rounds of one. They index a new first axis."""
    share, bits = ring(x)
    limits = np.ceil(np.array(bounds, np.float64) * 2.0**bits).clip(-LIMIT, LIMIT)
    found = protocols.current().below(share, limits.astype(np.int64).tolist())
    return from_ring(found.bits, (len(limits), *x.shape), 0)


def truth(x: Value) -> Value:
    """A boolean as a bool tensor or a whole secret. Users share theirs in fixed point."""
    if not is_secret(x):
        return x.bool()
    return x if values.is_whole(x) else less(0.5, x)


def negation(bit: Value) -> Value:
    return sub(1, bit) if is_secret(bit) else ~bit


def _where_set(bit: Value, x: Value, bits: int) -> Value:
    """x where the bit is set, and zero elsewhere."""
    if is_secret(x) or not is_fractional(x):
        return mul(x, bit)
    if is_secret(bit):
        return reinterpret(mul(bit, encoded(x, bits)), bits)
    return torch.where(bit, as_public(x), 0)


def select(bit: Value, a: Value, b: Value) -> Value:
    """`a` where the bit is set, and `b` elsewhere."""
    if not is_secret(bit, a, b):
        return torch.where(bit, a, b)
    if is_secret(bit) and is_secret(a, b):
        return add(b, mul(bit, sub(a, b)))
    bits = common_bits(a, b)
    return add(_where_set(bit, a, bits), _where_set(negation(bit), b, bits))


@step("when_negative")
def when_negative(x: Secret, *others: Secret) -> tuple[Secret, ...]:
    """The bit `x < 0` of a secret, then x and each other secret times that bit. No gradient."""
    shares, bits = zip(*map(parts, (x, *others)), strict=True)
    shares = torch.broadcast_tensors(*shares) if others else shares
    first, *rest = map(as_array, shares)
    found = protocols.current().below(first, (0,), *rest, times_x=True)
    results = zip((found.bits, *found.products), (0, *bits), strict=True)
    return tuple(from_ring(result, shares[0].shape, own) for result, own in results)


@step("relu")
def _relu(x: Secret) -> Secret:
    share, bits = ring(x)
    [[part]] = protocols.current().below(share, times_x=True).products
    return from_ring(np.subtract(share, part, out=part), parts(x)[0].shape, bits)


def relu(x: Secret) -> Secret:
    # Only a tensor's owner may know that it needs a gradient, so that must change no message.
    result = _relu(x)
    output = result.shallow_copy()
    return differentiable(result, (x, lambda grad: when_negative(neg(output), grad)[2]))


def polarity(x: Secret) -> Secret:
    """-1 for a negative secret, and 1 otherwise."""
    return sub(1, mul(less(x, 0), 2))


def absolute(x: Value) -> Value:
    if not is_secret(x):
        return x.abs()
    negative, part = when_negative(x)
    result = sub(x.shallow_copy(), mul(part, 2))
    return differentiable(result, (x, lambda grad: mul(grad, sub(1, mul(negative, 2)))))


def maximum(a: Value, b: Value) -> Value:
    if is_secret(a) and is_secret(b):
        return add(a, relu(sub(b, a)))
    return select(less(a, b), b, a) if is_secret(a, b) else torch.maximum(a, b)


def minimum(a: Value, b: Value) -> Value:
    if is_secret(a) and is_secret(b):
        return sub(a, relu(sub(a, b)))
    return select(less(b, a), b, a) if is_secret(a, b) else torch.minimum(a, b)


def clamp(x: Secret, low: float, high: float, *, closed: bool = True) -> Secret:
    """In one batch of comparisons. The gradient passes at the bounds if they are `closed`."""
    unit = 2.0 ** -max(values.fraction_bits(x), values.precision())
    bounds = [low, high + unit] if closed else [low + unit, max(high, low + unit)]
    under, not_over = layout.unbind(below(x, bounds))
    edges = add(select(under, low, 0), select(not_over, 0, high))
    return add(mul(x, sub(not_over, under)), edges)


def fold(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combines neighbours along the last axis, in logarithmically many steps, until it is gone."""
    while (size := x.shape[-1]) > 1:
        left = torch.arange(0, size - 1, 2)
        pairs = combine(layout.take(x, -1, left), layout.take(x, -1, left + 1))
        x = layout.concat([pairs, layout.narrow(x, -1, size - 1, 1)], -1) if size % 2 else pairs
    return layout.reshape(x, x.shape[:-1])


@step("tournament")
def _tournament(x: Secret, with_place: bool = False) -> list[Secret]:
    rows, bits = ring_rows(x)
    peak, *wins = protocols.current().as_one(statistics.tournament, rows, with_place)
    wins = [from_ring(won, x.shape if with_place else won.shape, 0) for won in wins]
    return [from_ring(peak.copy(), x.shape[:-1], bits), *wins]


@step("place")
def _place(shape: Sequence[int], *wins: Secret) -> Secret:
    shares = [ring(won)[0] for won in wins]
    found = protocols.current().as_one(statistics.place_of, math.prod(shape[:-1]), *shares)
    return from_ring(found, shape, 0)


def largest(x: Value) -> Value:
    """The maximum over the last axis. As in torch's pooling, a tie goes to the first."""
    if not is_secret(x):
        return x.max(-1).values
    shape, (peak, *wins) = x.shape, _tournament(x)
    return differentiable(
        peak, (x, lambda grad: mul(_place(shape, *wins), layout.unsqueeze(grad, -1)))
    )


def largest_and_place(x: Secret) -> tuple[Secret, Secret]:
    """Also the one-hot code of the first maximum."""
    peak, place = _tournament(x, True)
    return differentiable(peak, (x, lambda grad: mul(place, layout.unsqueeze(grad, -1)))), place


@step("largest_and_label")
def largest_and_label(x: Secret, labels: torch.Tensor) -> tuple[Secret, Secret]:
    """Also the whole label at the first maximum. No gradient."""
    rows, bits = ring_rows(x)
    shares = share_with(labels.long(), 0).expand(x.shape).reshape(rows.shape).numpy()
    peak, label = protocols.current().as_one(statistics.largest_and_label, rows, shares)
    return from_ring(peak.copy(), x.shape[:-1], bits), from_ring(label, x.shape[:-1], 0)


def label_of_largest(x: Value, labels: torch.Tensor) -> Value:
    """The label at the first maximum over the last axis."""
    if is_secret(x):
        return fixed(largest_and_label(x, labels)[1])
    return labels.expand(x.shape).gather(-1, x.argmax(-1, keepdim=True)).squeeze(-1)


def _rounded_down(ops: Operations, x: Share, bits: int) -> Share:
    either = ops.shift(x, bits)
    return either - ops.below(x - (either << bits)).bits[0]


@step("floor")
def _floor(x: Secret) -> Secret:
    return from_ring(protocols.current().as_one(_rounded_down, *ring(x)), x.shape, 0)


def floor(x: Value) -> Value:
    """A secret result is whole, and has no gradient."""
    if not is_secret(x):
        return x.floor()
    return x if values.is_whole(x) else _floor(x)


def _digit(number: Secret, count: int, unit: int) -> Secret:
    """The one-hot code of `number // unit`, in a new last axis; all zeros if out of range."""
    under = layout.move_axis(
        below(number, [digit * unit - 0.5 for digit in range(count + 1)]), 0, -1
    )
    return sub(layout.narrow(under, -1, 1, count), layout.narrow(under, -1, 0, count))


def one_hot(index: Secret, size: int) -> Secret:
    """Encodes a secret index, which may count from the end, in a new last axis.

    A large range is split into two digits, so it takes 2 * sqrt(size) comparisons, not `size`.
    """
    index = index.shallow_copy()
    if size <= 16:
        either_end = _digit(add(index, size), 2 * size, 1)
        return add(
            layout.narrow(either_end, -1, 0, size), layout.narrow(either_end, -1, size, size)
        )
    index = add(index, mul(less(index, -0.5), size))
    base = math.isqrt(size - 1) + 1
    high = _digit(index, base, base)
    low = _digit(sub(index, layout.summed(mul(high, torch.arange(base) * base), -1)), base, 1)
    both = mul(layout.unsqueeze(high, -1), layout.unsqueeze(low, -2))
    return layout.narrow(layout.reshape(both, (*index.shape, base * base)), -1, 0, size)
