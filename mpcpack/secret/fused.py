"""The protocols that stand in for steps of `engine.functions`, on CrypTensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import crypten
import numpy as np
import torch
from crypten.encoder import FixedPointEncoder
from crypten.mpc.primitives import ArithmeticSharedTensor as Shared

from mpcpack.compat.fast.config import setting
from mpcpack.compat.fast.shares import shared
from mpcpack.compat.fast.tensors import wrapped
from mpcpack.compat.stubs import Protocols
from mpcpack.protocols import powers, statistics
from mpcpack.protocols.operations import Operations, as_array

Secret = Any

# A stored curve, its value on the left and on the right, and whether it is sped up into tanh.
_PIECES = {
    "sigmoid": ("sigmoid", 0, 1, 0),
    "erf": ("erf", -1, 1, 0),
    "erf_slope": ("erf_slope", 0, 0, 0),
    "gelu": ("gelu", 0, None, 0),
    "gelu_slope": ("gelu_slope", 0, 1, 0),
    "gelu_tanh": ("gelu_tanh", 0, None, 0),
    "gelu_tanh_slope": ("gelu_tanh_slope", 0, 1, 0),
    "softplus": ("softplus", 0, None, 0),
    "softplus_slope": ("sigmoid", 0, 1, 0),
}
_PROTOCOLS: dict[str, Callable[..., Any]] = {}


def as_share(array: np.ndarray, shape: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array).reshape(shape))


def _ring(x: Secret) -> tuple[np.ndarray, int]:
    """A secret's share and fractional bits."""
    if x.ptype != crypten.mpc.arithmetic:
        raise TypeError(
            "This needs an arithmetic tensor. Convert it: x.to(crypten.mpc.arithmetic)."
        )
    inner = x._tensor
    return as_array(inner._tensor), inner.encoder._precision_bits


def _fixed(x: Secret) -> tuple[np.ndarray, int]:
    share, bits = _ring(x)
    if bits:
        return share, bits
    bits = setting("encoder", "precision_bits")
    return share << bits, bits


def _rows(x: Secret, read: Callable[[Secret], tuple[np.ndarray, int]]) -> tuple[np.ndarray, int]:
    if not x.shape[-1]:
        raise IndexError("Cannot reduce over a dimension of size zero.")
    share, bits = read(x)
    return share.reshape(-1, x.shape[-1]), bits


def _secret(array: np.ndarray, shape: Sequence[int], bits: int) -> Secret:
    inner = shared(Shared, as_share(array, shape), FixedPointEncoder(bits))
    return wrapped(inner, crypten.mpc.arithmetic)


def _protocol(function: Callable[..., Any]) -> Callable[..., Any]:
    _PROTOCOLS[function.__name__] = function
    return function


def protocols(party: Callable[[], Operations]) -> dict[str, Callable[..., Any]]:
    def run(name: str, *operands: Any, least: float = 0, most: float = 0) -> Any:
        """The known bounds on an operand would save nothing here."""
        return Protocols.run(name, partial(_PROTOCOLS[name], party()), *operands)

    return {name: partial(run, name) for name in _PROTOCOLS}


def is_negative(party: Operations, x: Secret) -> Secret:
    return _secret(party.below(_ring(x)[0]).bits, x.shape, 0)


@_protocol
def is_zero(party: Operations, x: Secret) -> Secret:
    negative, under_one = party.below(_ring(x)[0], (0, 1)).bits
    return _secret(under_one - negative, x.shape, 0)


@_protocol
def below(party: Operations, x: Secret, bounds: Sequence[float]) -> Secret:
    share, bits = _ring(x)
    limits = np.ceil(np.array(bounds, np.float64) * 2.0**bits).clip(-(2.0**61), 2.0**61)
    found = party.below(share, limits.astype(np.int64).tolist())
    return _secret(found.bits, (len(limits), *x.shape), 0)


@_protocol
def when_negative(party: Operations, x: Secret, *others: Secret) -> tuple[Secret, ...]:
    shape = np.broadcast_shapes(*(each.shape for each in (x, *others))) if others else x.shape
    shares, bits = zip(*map(_ring, (x, *others)), strict=True)
    first, *rest = (np.broadcast_to(share, shape or (1,)) for share in shares)
    found = party.below(first, (0,), *rest, times_x=True)
    return _secret(found.bits, shape, 0), *map(_secret, found.products, [shape] * len(bits), bits)


@_protocol
def relu(party: Operations, x: Secret) -> Secret:
    share, bits = _ring(x)
    [[part]] = party.below(share, times_x=True).products
    return _secret(np.subtract(share, part, out=part), x.shape, bits)


def _elementwise(kernel: Callable[..., np.ndarray], *constants: Any) -> Callable[..., Secret]:
    def apply(party: Operations, x: Secret) -> Secret:
        share, bits = _fixed(x)
        return _secret(party.as_one(kernel, share, bits, *constants), x.shape, bits)

    return apply


def _decay(party: Operations, x: np.ndarray, bits: int) -> np.ndarray:
    return powers.decay(party, x, bits, bits)


def _log(party: Operations, x: np.ndarray, bits: int) -> np.ndarray:
    return powers.log(party, x, bits, bits)


def _tanh(party: Operations, x: np.ndarray, bits: int) -> np.ndarray:
    return party.plus(powers.piecewise(party, x, bits, "sigmoid", 0, 2, 1), -1 << bits)


def _wave(party: Operations, x: np.ndarray, bits: int, quarters: int) -> np.ndarray:
    return party.series(("sin", "cos")[quarters % 2], x, bits, bits, (-1) ** (quarters // 2))


_PROTOCOLS |= {name: _elementwise(powers.piecewise, *piece) for name, piece in _PIECES.items()}
_PROTOCOLS |= {
    "exp": _elementwise(powers.exp),
    "decay": _elementwise(_decay),
    "log": _elementwise(_log),
    "sqrt": _elementwise(powers.sqrt),
    "tanh": _elementwise(_tanh),
}


@_protocol
def rsqrt(party: Operations, x: Secret, factor: float = 1) -> Secret:
    return _elementwise(powers.rsqrt, factor)(party, x)


@_protocol
def wave(party: Operations, x: Secret, phase: float) -> Secret:
    return _elementwise(_wave, round(4 * phase))(party, x)


@_protocol
def divide(party: Operations, a: Any, b: Secret) -> Secret:
    divisor, b_bits = _ring(b)
    if isinstance(a, crypten.CrypTensor):
        dividend, a_bits = _ring(a)
    else:
        a = torch.as_tensor(a, dtype=torch.float64).detach()
        dividend, a_bits = np.atleast_1d(a.numpy()), 0
    shape = torch.broadcast_tensors(torch.empty(()).expand(a.shape), b.share)[0].shape
    bits = max(a_bits, b_bits) or setting("encoder", "precision_bits")
    return _secret(
        party.as_one(powers.divide, dividend, divisor, a_bits, b_bits, bits), shape, bits
    )


@_protocol
def tournament(party: Operations, x: Secret) -> list[Secret]:
    rows, bits = _rows(x, _ring)
    peak, *wins = party.as_one(statistics.tournament, rows)
    return [_secret(peak.copy(), x.shape[:-1], bits), *(_secret(w, w.shape, 0) for w in wins)]


@_protocol
def place(party: Operations, like: Secret, *wins: Secret) -> Secret:
    """`like` has the shape of the tournament's result."""
    found = party.as_one(statistics.place_of, like.numel(), *(_ring(each)[0] for each in wins))
    return _secret(found, (*like.shape, found.shape[-1]), 0)


@_protocol
def largest_and_place(party: Operations, x: Secret) -> tuple[Secret, Secret]:
    rows, bits = _rows(x, _ring)
    peak, place = party.as_one(statistics.largest_and_place, rows)
    return _secret(peak.copy(), x.shape[:-1], bits), _secret(place, x.shape, 0)


@_protocol
def largest_and_label(party: Operations, x: Secret, labels: torch.Tensor) -> tuple[Secret, Secret]:
    """The labels are whole numbers, and so is the second result."""
    rows, bits = _rows(x, _ring)
    shares = labels.long().expand(x.shape).reshape(rows.shape).numpy() * party.is_first
    peak, label = party.as_one(statistics.largest_and_label, rows, shares)
    return _secret(peak.copy(), x.shape[:-1], bits), _secret(label, x.shape[:-1], 0)


@_protocol
def softmax(party: Operations, x: Secret) -> Secret:
    rows, bits = _rows(x, _fixed)
    return _secret(party.as_one(statistics.softmax, rows, bits), x.shape, bits)


@_protocol
def log_sum_exp(party: Operations, x: Secret) -> Secret:
    rows, bits = _rows(x, _fixed)
    return _secret(party.as_one(statistics.log_sum_exp, rows, bits), (*x.shape[:-1], 1), bits)


@_protocol
def mean_square(party: Operations, x: Secret, divisor: float) -> Secret:
    rows, bits = _rows(x, _fixed)
    result = party.as_one(statistics.mean_square, rows, bits, divisor)
    return _secret(result, (*x.shape[:-1], 1), bits)


@_protocol
def unit_rms(party: Operations, x: Secret, epsilon: float) -> tuple[Secret, Secret]:
    rows, bits = _rows(x, _fixed)
    values, gain = party.as_one(statistics.unit_rms, rows, bits, epsilon)
    return _secret(values, x.shape, bits), _secret(gain, (*x.shape[:-1], 1), bits)
