"""Operations on tensors whose numbers of fractional bits differ.

A new result has the finer of its operands' precisions, and the operands stay as they were. A write
into part of a tensor keeps that tensor's precision. A tensor with no fractional bits, which is what
a comparison returns, gains them when it has to hold a fraction.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import crypten
import torch
from crypten.common.functions import pooling
from crypten.encoder import FixedPointEncoder
from crypten.mpc.primitives import ArithmeticSharedTensor

from mpcpack.compat.patching import intercept
from mpcpack.compat.stubs import Protocols
from mpcpack.compat.tensors.limits import check_product

Method = Callable[..., Any]

_SUMS = ("add", "sub")
_POOLING_PAD_BITS = 16  # the precision that CrypTen chose max_pool2d's padding value for


def _relabelled(tensor: Any, encoder: Any) -> Any:
    """The same share, read at another scale."""
    result = tensor.shallow_copy()
    result.encoder = encoder
    return result


def _converted(tensor: Any, encoder: Any) -> Any:
    """The same value, at the encoder's precision."""
    return tensor if tensor.encoder.scale == encoder.scale else tensor.encode(encoder)


def _refine(tensor: Any, encoder: Any) -> None:
    """Raises a tensor's precision, in a new share: views of the old one keep the old encoder."""
    if encoder.scale > tensor.encoder.scale:
        tensor.share = tensor.encode(encoder).share
        tensor.encoder = encoder


def _has_fraction(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() and bool(value.frac().any())
    return isinstance(value, float) and not value.is_integer()


def _make_room_for(value: Any, target: Any) -> Any:
    """Refines `target` until it can hold `value`, and returns `value` at the same precision."""
    if isinstance(value, ArithmeticSharedTensor):
        _refine(target, value.encoder)
        return _converted(value, target.encoder)
    if target.encoder.scale == 1 and _has_fraction(value):
        _refine(target, FixedPointEncoder())
    return value


def _finish(tensor: Any, product: Any, encoder: Any, inplace: bool) -> Any:
    result = tensor if inplace else product
    result.share, result.encoder = product.share, encoder
    return result


def arithmetic(original: Method) -> Method:
    @wraps(original)
    def apply(self: Any, y: Any, op: str, inplace: bool = False, *args: Any, **kwargs: Any) -> Any:
        scale, is_secret = self.encoder._scale, isinstance(y, ArithmeticSharedTensor)
        if op not in _SUMS:
            check_product(
                *(each.encoder._precision_bits for each in (self, y if is_secret else self))
            )
        mixed = y.encoder._scale != scale if is_secret else scale == 1 and _has_fraction(y)
        if mixed and op in _SUMS:
            self = self if inplace else self.shallow_copy()
            y = _make_room_for(y, self)
        elif mixed and not is_secret:
            encoder = FixedPointEncoder()
            if Protocols.engine and Protocols.engine.exact and _has_fraction(y * encoder.scale):
                product = original(_converted(self, encoder), y, op, False, *args, **kwargs)
            else:
                product = original(self, encoder.encode(y, self.device), op, False, *args, **kwargs)
            return _finish(self, product, encoder, inplace)
        elif mixed and min(scale, y.encoder.scale) > 1:
            # CrypTen divides a product by the scale of its left operand.
            coarse, fine = sorted((self.encoder, y.encoder), key=lambda encoder: encoder.scale)
            product = original(_relabelled(self, coarse), y, op, False, *args, **kwargs)
            return _finish(self, product, fine, inplace)
        return original(self, y, op, inplace, *args, **kwargs)

    return apply


def divide(original: Method) -> Method:
    @wraps(original)
    def div(self: Any, y: Any) -> Any:
        is_public = isinstance(y, int | float | torch.Tensor)
        if is_public and self.encoder.scale == 1 and self.ptype == crypten.mpc.arithmetic:
            self = self.shallow_copy()
            self._tensor = _converted(self._tensor, FixedPointEncoder())
        return original(self, y)

    return div


def average_pool(original: Method) -> Method:
    @wraps(original)
    def avg_pool2d(self: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = _converted(self, FixedPointEncoder()) if self.encoder.scale == 1 else self
        return original(tensor, *args, **kwargs)

    return avg_pool2d


def max_pool(original: Method) -> Method:
    @wraps(original)
    def max_pool2d(self: Any, *args: Any, **kwargs: Any) -> Any:
        extra_bits = self.encoder._precision_bits - _POOLING_PAD_BITS
        if extra_bits <= 0:
            return original(self, *args, **kwargs)

        def with_lower_padding(reshape: Method) -> Method:
            return lambda *args, pad_value, **kwargs: reshape(
                *args, pad_value=pad_value << extra_bits, **kwargs
            )

        with intercept(pooling, "_pool2d_reshape", with_lower_padding):
            return original(self, *args, **kwargs)

    return max_pool2d


def comparison(original: Method) -> Method:
    """A sign does not depend on the scale, but CrypTen's is 0 or 1 only at the default one."""

    @wraps(original)
    def compare(self: Any) -> Any:
        default = FixedPointEncoder()
        if self.encoder.scale != default.scale:
            self = self.shallow_copy()
            self._tensor = _relabelled(self._tensor, default)
        return original(self)

    return compare


def binary_to_arithmetic(original: Method) -> Method:
    @wraps(original)
    def convert(binary: Any, precision: int | None = None, bits: int | None = None) -> Any:
        wanted = FixedPointEncoder(precision)
        if wanted.scale >= binary.encoder.scale:
            return original(binary, precision, bits)
        result = original(binary, binary.encoder._precision_bits, bits)
        return result if precision is None else result.encode_(wanted)

    return convert


def join(original: Method) -> Method:
    @wraps(original)
    def joined(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if tensors and all(isinstance(tensor, ArithmeticSharedTensor) for tensor in tensors):
            finest = max(tensors, key=lambda tensor: tensor.encoder.scale).encoder
            tensors = [_converted(tensor, finest) for tensor in tensors]
        return original(tensors, *args, **kwargs)

    return joined


def accumulate(original: Method) -> Method:
    """For `index_add_`, `scatter_add_` and `scatter_`, which MPCTensor calls on a fresh clone."""

    @wraps(original)
    def write(self: Any, dim: int, index: Any, *source: Any, **named_source: Any) -> Any:
        [value] = [*source, *named_source.values()]
        return original(self, dim, index, _make_room_for(value, self))

    return write


def pad(original: Method) -> Method:
    @wraps(original)
    def padded(self: Any, pad: Any, mode: str = "constant", value: Any = 0) -> Any:
        self = self.shallow_copy()
        value = _make_room_for(value, self)
        if not isinstance(value, ArithmeticSharedTensor) or value.dim() != 0:
            return original(self, pad, mode, value)
        # torch takes a padding value as a double, which would drop the low bits of a share.
        result = original(self, pad, mode, 0)
        border = torch.nn.functional.pad(torch.zeros_like(self.share), pad, value=1)
        result.share += border * value.share
        return result

    return padded


def set_shared_item(original: Method) -> Method:
    @wraps(original)
    def set_item(self: Any, index: Any, value: Any) -> None:
        if isinstance(value, ArithmeticSharedTensor):
            if self.encoder.scale == 1:
                _refine(self, value.encoder)
            value = _converted(value, self.encoder)
        original(self, index, value)

    return set_item


def set_public_item(original: Method) -> Method:
    @wraps(original)
    def set_item(self: Any, index: Any, value: Any) -> None:
        if not crypten.is_encrypted_tensor(value) and self.ptype == crypten.mpc.arithmetic:
            bits = self.encoder._precision_bits
            # The value is shared as rank 0's secret, so only its type may decide the precision.
            if bits > 0 or not torch.as_tensor(value).is_floating_point():
                value = self.new(value, device=self.device, precision=bits)
        original(self, index, value)

    return set_item


def copy(original: Method) -> Method:
    """Every in-place operation on an MPCTensor ends in this copy."""

    @wraps(original)
    def copy_(self: Any, other: Any) -> None:
        if isinstance(other, ArithmeticSharedTensor) and other.encoder.scale != self.encoder.scale:
            whole = getattr(self.share, "_base", None)
            if whole is not None and whole.numel() > self.numel() and self.encoder.scale > 1:
                other = other.encode(self.encoder)
            else:
                self.share = self.share.clone()
        original(self, other)

    return copy_
