"""The tuples of CrypTen's own protocols, as one more recipe. CrypTen's server makes them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from crypten.mpc.provider.ttp_provider import TTPServer

from mpcpack.compat.fast.products import PRODUCTS, product_size
from mpcpack.compat.keystreams import Keystream
from mpcpack.compat.launching.masks import dealt_stream
from mpcpack.protocols.with_dealer.dealer import Corrections, Dealer, recipe, require_size
from mpcpack.protocols.with_dealer.supply import RemoteDealer
from mpcpack.wire.steps import Steps

_SHAPES_OF = {"additive": 2, "binary": 2, "square": 1, "wraps": 1, "B2A": 1}


def _answer_shape(function: str, args: Sequence[Any], options: dict[str, Any]) -> torch.Size:
    """Raises torch's error for shapes that do not fit, and ours for what is too large."""
    shapes, [op] = args[: _SHAPES_OF[function]], args[_SHAPES_OF[function] :] or ["mul"]
    if op not in PRODUCTS:
        raise ValueError(f"{op!r} is not a product.")
    for shape in shapes:
        require_size([size or 1 for size in shape])
    likes = [torch.zeros((), dtype=torch.long).expand(shape) for shape in shapes]
    is_elementwise = op == "mul"
    shape = (
        torch.broadcast_tensors(*likes)[0].shape
        if is_elementwise
        else product_size(op, *likes, **options)
    )
    require_size(shape)
    return shape


class _Server(TTPServer):
    device = "cpu"

    def __init__(self, keys: Sequence[bytes]) -> None:
        # CrypTen's constructor is its serving loop, which hides its own errors.
        self.generators = self.generators_cuda = list(map(dealt_stream, keys))

    # With one party, CrypTen's sum of the other parties' shares is None.
    def _get_additive_PRSS(self, *args: Any, **kwargs: Any) -> Any:
        total = super()._get_additive_PRSS(*args, **kwargs)
        return 0 if total is None else total

    def _get_binary_PRSS(self, *args: Any, **kwargs: Any) -> Any:
        total = super()._get_binary_PRSS(*args, **kwargs)
        return 0 if total is None else total


@recipe
def deal_tuple(
    dealer: Dealer, function: str, args: Sequence[Any], options: dict[str, Any]
) -> Corrections:
    _answer_shape(function, args, options)
    dealer.tuples = dealer.tuples or _Server(dealer.keys)
    yield getattr(dealer.tuples, function)(*args, **options).numpy()


@recipe
def deal_unused_masks(dealer: Dealer, *shapes: Sequence[int]) -> Corrections:
    dealer.tuples = dealer.tuples or _Server(dealer.keys)
    for stream in dealer.tuples.generators:
        stream.skip(8 * sum(map(math.prod, shapes)))
    yield from ()


class DealerClient:
    """Stands where CrypTen's TTPClient does."""

    def __init__(self, steps: Steps, key: bytes) -> None:
        self._supply = RemoteDealer(steps)
        self.generator = dealt_stream(key)

    def get_generator(self, device: Any = None) -> Keystream:
        return self.generator

    def ttp_request(self, func_name: str, device: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        try:
            shape = _answer_shape(func_name, args, kwargs)
        except RuntimeError:  # every party has drawn both masks, and may catch this and go on
            self._supply.ask([("unused_masks", *args[:2])])
            raise
        self._supply.ask([("tuple", func_name, args, kwargs)])
        return torch.from_numpy(self._supply.take(shape)).to(device, copy=True)
