"""Sums and products of additive shares, with fewer copies and fewer ring products.

Each function takes the common case and leaves the rest, errors included, to CrypTen's own.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import crypten
import torch
from crypten.mpc.primitives import ArithmeticSharedTensor, beaver

from mpcpack.compat.fast.config import setting
from mpcpack.compat.fast.products import product
from mpcpack.compat.fast.shares import empty, is_first_party, is_ring_tensor, shared
from mpcpack.compat.products import PRODUCTS

Method = Callable[..., Any]

_SUMS = {"add": torch.add, "sub": torch.sub}


def _masked(share: torch.Tensor, mask: Any) -> torch.Tensor:
    return torch.sub(share, mask._tensor, out=empty(share.shape))


def beaver_product(original: Method) -> Method:
    """With x = a + e and y = b + d, x y = c + e (b + d) + a d: two products, not three."""

    @wraps(original)
    def multiply(op: str, x: Any, y: Any, *args: Any, **options: Any) -> Any:
        left, right = x._tensor, y._tensor
        usual = is_ring_tensor(left) and is_ring_tensor(right) and not args
        if not usual or setting("mpc", "active_security"):
            return original(op, x, y, *args, **options)
        a, b, c = crypten.mpc.get_default_provider().generate_additive_triple(
            left.shape, right.shape, op, device=left.device, **options
        )
        masked = [_masked(left, a), _masked(right, b)]
        e, d = crypten.communicator.get().all_reduce(masked, batched=True)
        del masked
        if is_first_party():
            b._tensor.add_(d)
        if op == "mul":
            c._tensor.addcmul_(e, b._tensor).addcmul_(a._tensor, d)
        else:
            c._tensor.add_(product(op, e, b._tensor, **options))
            c._tensor.add_(product(op, a._tensor, d, **options))
        return c

    return multiply


def beaver_square(original: Method) -> Method:
    """With x = r + e, x^2 = r^2 + e (2 r + e)."""

    @wraps(original)
    def square(x: Any) -> Any:
        share = x._tensor
        if not is_ring_tensor(share):
            return original(x)
        r, squared = crypten.mpc.get_default_provider().square(share.shape, device=share.device)
        e = crypten.communicator.get().all_reduce(_masked(share, r))
        factor = r._tensor.add_(r._tensor)
        if is_first_party():
            factor.add_(e)
        squared._tensor.addcmul_(e, factor)
        return squared

    return square


def _with_secret(x: Any, y: Any, op: str, options: dict[str, Any]) -> Any:
    scale, other_scale = x.encoder._scale, y.encoder._scale
    if op in _SUMS and scale == other_scale and x._tensor.is_contiguous():
        return shared(ArithmeticSharedTensor, _SUMS[op](x._tensor, y._tensor), x.encoder)
    if op not in PRODUCTS or setting("mpc", "protocol") != "beaver":
        return None
    share = getattr(beaver, op)(x, y, **options)._tensor
    result = shared(ArithmeticSharedTensor, share, x.encoder if scale > 1 else y.encoder)
    return result.div_(scale) if scale > 1 and other_scale > 1 else result


def _with_public(x: Any, y: Any, op: str, options: dict[str, Any]) -> Any:
    share, encoder = x._tensor, x.encoder
    if op not in PRODUCTS or (op == "mul" and not share.is_contiguous()):
        return None
    share = product(op, share, encoder.encode(y, device=share.device), **options)
    result = shared(ArithmeticSharedTensor, share, encoder)
    return result.div_(encoder._scale) if encoder._scale > 1 else result


def _is_ordinary_plaintext(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.layout is torch.strided
    return isinstance(value, int | float)


def arithmetic_function(original: Method) -> Method:
    """CrypTen starts by cloning the left operand, and then replaces the clone's share."""

    @wraps(original)
    def apply(self: Any, y: Any, op: str, inplace: bool = False, *args: Any, **options: Any) -> Any:
        result = None
        if not (inplace or args) and is_ring_tensor(self._tensor):
            if isinstance(y, ArithmeticSharedTensor) and is_ring_tensor(y._tensor):
                result = _with_secret(self, y, op, options)
            elif _is_ordinary_plaintext(y):
                result = _with_public(self, y, op, options)
        return original(self, y, op, inplace, *args, **options) if result is None else result

    return apply
