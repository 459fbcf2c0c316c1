"""The five operations that all secret maths stands on: open, multiply, truncate, below, series."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import crypten.communicator
import numpy as np
import torch
from torch.distributed import ReduceOp

from mpcpack.compat.fast.config import setting
from mpcpack.protocols.ring import shifted
from mpcpack.protocols.wide_ring import Wide
from mpcpack.wire.communicator import PartyCommunicator

Share: TypeAlias = np.ndarray
"""One party's int64 addends modulo 2^64, with at least one axis."""

Options: TypeAlias = dict[str, Any]
Own: TypeAlias = tuple[torch.Tensor, torch.Tensor] | None  # the operands, if they are a program's
Result = TypeVar("Result")

# A value that is truncated must be smaller than this.
LIMIT = 1 << 62
# With no more fractional bits than this, a narrow product still holds results up to 2^30.
NARROW_BITS = 16
_SUM_BITS = 7  # room in a word for one number from each party


class Below(NamedTuple):
    """Each array has one row for each bound."""

    bits: Share  # whether x is below it
    products: list[Share]  # each factor times that bit


class Operations(ABC):
    """One party's side. None of these writes to its operands."""

    is_first: bool
    is_pair = False  # there are exactly two shares
    frugal = False  # each bound of `below` costs a whole comparison, and a product several
    in_model = False  # inside a call of a model

    @property
    def narrow_layers(self) -> bool:
        """Whether a layer may give up range for speed."""
        return self.in_model and setting("encoder", "precision_bits") <= NARROW_BITS

    def is_narrow(self, op: str, shift: int) -> bool:
        """Whether such a `product` must be under LIMIT before its shift."""
        return op != "mul" and shift <= NARROW_BITS and self.narrow_layers

    def open(self, *shares: Share, xor: bool = False) -> list[np.ndarray]:
        """The values behind these shares, for all parties, in one round."""
        wire = crypten.communicator.get()
        is_ours = isinstance(wire, PartyCommunicator)
        if is_ours and (opened := wire.open_shares(shares, xor)):
            return opened
        # Under CrypTen's own launchers gloo adds the shares up, and it lacks the shorter integers.
        sent = shares if is_ours else [np.ascontiguousarray(share, np.int64) for share in shares]
        op = ReduceOp.BXOR if xor else ReduceOp.SUM
        totals = wire.all_reduce(list(map(torch.from_numpy, sent)), op=op, batched=True)
        pairs = zip(totals, shares, strict=True)
        return [total.numpy().astype(share.dtype, copy=False) for total, share in pairs]

    def multiply(
        self,
        x: Share,
        y: Share,
        shift: int = 0,
        op: str = "mul",
        options: Options | None = None,
        *,
        wide: bool = False,
    ) -> Share:
        """`ring.bilinear` of x and y, over 2^shift, to within a unit. A shift under 1 is exact.

        A narrow product must be under LIMIT before its shift. Of a `wide` one, only the operands
        and the result must be.
        """
        return self._multiply(x, y, shift, op, options or {}, wide, None)

    @abstractmethod
    def _multiply(
        self, x: Share, y: Share, shift: int, op: str, options: Options, wide: bool, own: Own
    ) -> Share: ...

    @abstractmethod
    def truncate(self, x: Share, *shifts: int) -> list[Share]:
        """x / 2^shift for each shift from 1 to 62, rounded up or down without bias."""

    @abstractmethod
    def below(
        self, x: Share, bounds: Sequence[int] = (0,), *others: Share, times_x: bool = False
    ) -> Below:
        """Whether x - bound is negative, and that times x if `times_x` and times each other."""

    @abstractmethod
    def series(self, name: str, x: Share, bits: int, result_bits: int, factor: float = 1) -> Share:
        """One of `curves` times `factor`, at an x of `bits` fractional bits. Noise outside it."""

    def plus(self, share: Share, public: Any) -> Share:
        """A share of the sum. `public` must not be the larger array."""
        return share + public if self.is_first else share

    def times_bit(self, x: Share, bit: Share) -> Share:
        """x times a secret 0 or 1 that broadcasts to it. Without a dealer that is far cheaper."""
        return self.multiply(x, bit)

    def shift(self, x: Share, shift: int) -> Share:
        """x / 2^shift, which takes no message unless the shift is positive."""
        return self.truncate(x, shift)[0] if shift > 0 else x << -shift

    def widen(self, x: Share) -> Wide:
        """A share of x modulo 2^128. Here it is made of truncations; a provider may do better.

        The shares' upper parts add up to x's, and to how often their sum wrapped. The rounding
        miscounts that less than once in 2^53 times.
        """
        excess = shifted(x, _SUM_BITS) - self.shift(x, _SUM_BITS)
        return Wide(x, -self.shift(excess, 64 - _SUM_BITS))

    def round(self, x: Wide) -> Share:
        """A wide share over 2^64, without bias. A pair rounds opposite ways, with no message."""
        if self.is_pair:
            return x.high if self.is_first else x.high + (x.low != 0)
        return x.high + self.shift(shifted(x.low, _SUM_BITS), 64 - _SUM_BITS)

    def pretend(self, protocol: Callable[..., Any], *operands: Any) -> None:  # noqa: B027
        """Makes a shortcut that the parties took look, to a helper of theirs, like the protocol."""

    def as_one(self, protocol: Callable[..., Result], *operands: Any) -> Result:
        """Runs a protocol whose steps follow from its arrays' shapes and its other operands."""
        return protocol(self, *operands)

    def product(
        self, x: torch.Tensor, y: torch.Tensor, shift: int, op: str, options: Options
    ) -> Share:
        """`multiply` for a program's own secrets, whose memory shows which recur."""
        left, wide = as_array(x), not self.is_narrow(op, shift)
        right = left if x is y else as_array(y)
        return self._multiply(left, right, shift, op, options, wide, (x, y))

    def keep(self, share: torch.Tensor) -> None:  # noqa: B027
        """A hint that `product` will meet this share again and again, as it does a weight."""

    def is_kept(self, share: torch.Tensor) -> bool:
        """Whether the share is a view of all of one so marked, and a copy of it would cost more."""
        return False


def as_array(share: Any) -> Share:
    """With at least one axis, since NumPy's scalars warn where its arrays wrap."""
    if not share.is_cpu:
        raise TypeError(
            f"The native engine computes on the CPU, and this share is on {share.device}. "
            'Call .cpu() on the tensor or model, or use engine="crypten".'
        )
    return share.numpy() if share.dim() else share.numpy()[None]
