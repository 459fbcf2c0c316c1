"""Beaver triples from the same random streams, without copies or products that are thrown away.

Under TFP every rank draws a triple and multiplies it out, but only rank 0's is used. The others
need just the sizes, and their keystream moved on as far.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor
from crypten.mpc.provider.ttp_provider import TTPClient

from mpcpack.compat.fast.products import product, product_size
from mpcpack.compat.fast.shares import empty, is_cpu, is_first_party, shared
from mpcpack.compat.launching import masks

Method = Callable[..., Any]


def _local_masks(first: bool, *sizes: Any) -> list[torch.Tensor]:
    buffers = [empty(size) for size in sizes]
    for buffer in buffers:
        if first:
            masks.local_stream().fill(buffer.numpy())
        else:
            masks.local_stream().skip(buffer.nbytes)
    return buffers


def _arithmetic(*shares: torch.Tensor) -> tuple[Any, ...]:
    return tuple([shared(ArithmeticSharedTensor, share) for share in shares])


def first_party_triple(original: Method) -> Method:
    @wraps(original)
    def triple(
        self: Any, size0: Any, size1: Any, op: str, device: Any = None, *args: Any, **options: Any
    ) -> Any:
        if args or not is_cpu(device):
            return original(self, size0, size1, op, device, *args, **options)
        first = is_first_party()
        a, b = _local_masks(first, size0, size1)
        if first:
            c = product(op, a, b, **options).contiguous()
        else:
            c = empty(product_size(op, a, b, **options))
        masks.hide(a, b, c, binary=False, holds_value=first)
        return _arithmetic(a, b, c)

    return triple


def first_party_square(original: Method) -> Method:
    @wraps(original)
    def square(self: Any, size: Any, device: Any = None) -> Any:
        if not is_cpu(device):
            return original(self, size, device)
        first = is_first_party()
        [root], squared = _local_masks(first, size), empty(size)
        if first:
            torch.mul(root, root, out=squared)
        masks.hide(root, squared, binary=False, holds_value=first)
        return _arithmetic(root, squared)

    return square


def first_party_binary_triple(original: Method) -> Method:
    @wraps(original)
    def triple(self: Any, size0: Any, size1: Any, device: Any = None) -> Any:
        if size0 != size1 or not is_cpu(device):
            return original(self, size0, size1, device)
        first = is_first_party()
        (a, b), c = _local_masks(first, size0, size1), empty(size0)
        if first:
            torch.bitwise_and(a, b, out=c)
        masks.hide(a, b, c, binary=True, holds_value=first)
        return tuple([shared(BinarySharedTensor, share) for share in (a, b, c)])

    return triple


def third_party_triple(original: Method) -> Method:
    @wraps(original)
    def triple(
        self: Any, size0: Any, size1: Any, op: str, device: Any = None, *args: Any, **options: Any
    ) -> Any:
        if args or not is_cpu(device) or is_first_party():
            return original(self, size0, size1, op, device, *args, **options)
        stream = TTPClient.get().get_generator(device)
        # Drawn even if the sizes do not fit, as the dealer does.
        a, b = (torch.from_numpy(stream.draw(size)) for size in (size0, size1))
        c = torch.from_numpy(stream.draw(product_size(op, a, b, **options)))
        return _arithmetic(a, b, c)

    return triple


def dealer_triple(original: Method) -> Method:
    @wraps(original)
    def additive(self: Any, size0: Any, size1: Any, op: str, *args: Any, **options: Any) -> Any:
        if args or not is_cpu(self.device):
            return original(self, size0, size1, op, *args, **options)
        a, b = self._get_additive_PRSS(size0), self._get_additive_PRSS(size1)
        c = product(op, a, b, **options)
        return c - self._get_additive_PRSS(c.size(), remove_rank=True)

    return additive
