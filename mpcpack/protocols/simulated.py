"""The five operations for a lone party, whose share is the value. They round as real ones do."""

from collections.abc import Sequence

import numpy as np

from mpcpack.compat.keystreams import Keystream
from mpcpack.protocols.operations import Below, Options, Own, Share
from mpcpack.protocols.ring import bilinear, result_shape
from mpcpack.protocols.wide_ring import Wide, wide_bilinear
from mpcpack.protocols.with_dealer import waves
from mpcpack.protocols.with_dealer.dealer import Dealer
from mpcpack.protocols.with_dealer.party import MaskHolder
from mpcpack.protocols.with_dealer.supply import OwnDealer


class Simulated(MaskHolder):
    """It still deals to itself, for series and for `@mpcpack.dealt`."""

    series = waves.series

    def __init__(self, key: bytes) -> None:
        super().__init__(key, OwnDealer(Dealer([key])))
        self._roundings = Keystream(key, "roundings")

    def open(self, *shares: Share, xor: bool = False) -> list[np.ndarray]:
        return [share.copy() for share in shares]

    def _multiply(
        self, x: Share, y: Share, shift: int, op: str, options: Options, wide: bool, own: Own
    ) -> Share:
        result_shape(op, x, y, options)  # raises torch's error
        if shift <= 0 or not wide:
            return self.shift(bilinear(op, x, y, options), shift)
        return self.round(wide_bilinear(op, Wide.of(x), Wide.of(y), shift, options).up(64 - shift))

    def truncate(self, x: Share, *shifts: int) -> list[Share]:
        chance = self._roundings.draw(x.shape)
        return [x + (chance & (1 << shift) - 1) >> shift for shift in shifts]

    def widen(self, x: Share) -> Wide:
        return Wide.of(x)

    def below(
        self, x: Share, bounds: Sequence[int] = (0,), *others: Share, times_x: bool = False
    ) -> Below:
        bits = -(x - np.array(bounds, np.int64).reshape(-1, *[1] * x.ndim) >> 63)
        return Below(bits, [bits * factor for factor in (x, *others)[not times_x :]])
