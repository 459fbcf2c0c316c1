"""The engines for one party that holds the only share which is not zero.

A share is then the value itself, and each of CrypTen's protocols gives way to what it stands for.
"""

from typing import Any

import numpy
import torch
from crypten.encoder import FixedPointEncoder
from crypten.mpc import MPCTensor, ptype

from mpcpack.compat.fast.shares import shared
from mpcpack.compat.fast.tensors import wrapped
from mpcpack.torch_ops.engines.crypten import CrypTenEngine
from mpcpack.torch_ops.engines.interface import Public, Shared, SharedBits
from mpcpack.torch_ops.engines.native import NativeEngine


def whole_divisor(divisor: Any) -> Any:
    """The divisor as integers if CrypTen divides each share by it, and otherwise None."""
    if torch.is_tensor(divisor):
        fractional = divisor.is_floating_point() and bool(divisor.frac().ne(0).any())
        return None if fractional else divisor.long()
    return int(divisor) if isinstance(divisor, int | float) and divisor % 1 == 0 else None


def _floor_divide(values: torch.Tensor, divisor: Any) -> torch.Tensor:
    if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
        return values >> (divisor.bit_length() - 1)  # several times faster than a division
    return values.div(divisor, rounding_mode="floor")


def _remainder(values: torch.Tensor, divisor: Any) -> torch.Tensor:
    return values - _floor_divide(values, divisor) * divisor


def _bits(values: torch.Tensor) -> MPCTensor:
    return wrapped(shared(Shared, values.long()), ptype.arithmetic)


class SimulatedEngine(CrypTenEngine):
    def __init__(self, world_size: int, seed: int) -> None:
        self._world_size = world_size
        self._noise = numpy.random.SFC64(seed)

    def zero_sharing(self, *size: Any, device: Any = None) -> Shared:
        return shared(Shared, torch.zeros(*size, dtype=torch.long, device=device))

    def ring_product(self, op: str, x: Shared, y: Shared, **options: Any) -> Shared:
        return shared(Shared, getattr(torch, op)(x.share, y.share, **options))

    def square_(self, x: Shared) -> Shared:
        x.share = self.ring_product("mul", x, x).div_(x.encoder.scale).share
        return x

    def divide_(self, x: Shared, y: Public) -> Shared:
        """Every party rounds its own share, which rounds the value at random and without bias."""
        whole, values = whole_divisor(y), x.share
        if whole is None or self._world_size == 1:
            return super().divide_(x, y)
        if self._world_size == 2:  # the shares have opposite signs: one rounds up, one down
            values.copy_(_floor_divide(values + _remainder(self._draw(values), whole), whole))
            return x
        remainders = [_remainder(self._draw(values), whole) for _ in range(self._world_size - 1)]
        rest = values - sum(remainders)
        values.copy_(_floor_divide(rest, whole))
        for remainder in [*remainders, _remainder(rest, whole)]:  # a negative share is rounded up
            values += self._draw(values) & (remainder != 0)
        return x

    def is_negative(self, x: MPCTensor) -> MPCTensor:
        return _bits(x.share < 0)

    def is_zero(self, x: MPCTensor) -> MPCTensor:
        return _bits(x.share == 0)

    def to_binary(self, x: Shared) -> SharedBits:
        return shared(SharedBits, x.share.clone(), FixedPointEncoder(x.encoder._precision_bits))

    def _draw(self, like: torch.Tensor) -> torch.Tensor:
        words = self._noise.random_raw(like.numel()).view(numpy.int64)
        return torch.from_numpy(words).view(like.shape).to(like.device)


class SimulatedNativeEngine(NativeEngine):
    """The native protocols round alike among any number of parties, so they run as they are."""

    to_binary = SimulatedEngine.to_binary

    def keep_open(self, share: torch.Tensor) -> None:
        pass
