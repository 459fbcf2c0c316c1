"""CrypTen's primitives, on tensors whose numbers of fractional bits differ.

A new result has the finer of its operands' precisions, and the operands stay as they were. A tensor
with no fractional bits, which is what a comparison returns, gains them to hold a fraction.
"""

from typing import Any

import crypten
import torch
from crypten.encoder import FixedPointEncoder
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor, converters

from mpcpack.compat.dtypes import from_numpy
from mpcpack.compat.handovers import torch_ops
from mpcpack.compat.patching import Method, Patch
from mpcpack.compat.tensors.engine import is_native
from mpcpack.compat.tensors.limits import check_product

_SUMS = ("add", "sub")
_NO_ROOM_FOR_A_FACTOR = 2**31  # CrypTen gives a public factor as many fractional bits

_arithmetic = Patch("mixed-precision-arithmetic", "Scales were mixed up, and 0.5 * (x > 0) was 0.")
_comparisons = Patch("mixed-precision-comparisons", "They were right at the default one alone.")
_writes = Patch("mixed-precision-writes", "They copied shares without regard to their scales.")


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
    if not inplace:
        product.encoder = encoder
        return product
    if product.share.shape == tensor.share.shape and encoder.scale == tensor.encoder.scale:
        tensor.share.copy_(product.share)
    else:
        tensor.share, tensor.encoder = product.share, encoder
    return tensor


def _natively(op: str, tensor: Any, y: Any, inplace: bool, options: Any = None) -> Any:
    """For a program that computes on CrypTen's primitives themselves."""
    if not isinstance(y, ArithmeticSharedTensor | torch.Tensor | int | float):
        raise TypeError(f"Cannot {op} {type(y)} with {type(tensor)}")
    result = torch_ops.methods.on_primitives(op, tensor, y, options)
    return _finish(tensor, result, result.encoder, inplace)


@_arithmetic.around(ArithmeticSharedTensor, "_arithmetic_function")
def _apply(
    original: Method, self: Any, y: Any, op: str, inplace: bool = False, *args: Any, **kwargs: Any
) -> Any:
    y = from_numpy(y)
    scale, is_secret = self.encoder._scale, isinstance(y, ArithmeticSharedTensor)
    mixed = y.encoder._scale != scale if is_secret else scale == 1 and _has_fraction(y)
    if op in _SUMS:
        self = self.shallow_copy() if mixed and not inplace else self
        result = original(self, _make_room_for(y, self) if mixed else y, op, inplace)
        if not is_secret and 0 in result.share.stride():  # only rank 0 made a new tensor
            result.share = result.share.contiguous()
        return result
    if is_native() or (not is_secret and scale >= _NO_ROOM_FOR_A_FACTOR):
        return _natively(op, self, y, inplace, kwargs)
    if is_secret:
        check_product(self.encoder._precision_bits, y.encoder._precision_bits)
    if mixed and not is_secret:
        encoder = FixedPointEncoder()
        product = original(self, encoder.encode(y, self.device), op, False, *args, **kwargs)
        return _finish(self, product, encoder, inplace)
    if mixed and min(scale, y.encoder.scale) > 1:
        # CrypTen divides a product by the scale of its left operand.
        coarse, fine = sorted((self.encoder, y.encoder), key=lambda encoder: encoder.scale)
        product = original(_relabelled(self, coarse), y, op, False, *args, **kwargs)
        return _finish(self, product, fine, inplace)
    return original(self, y, op, inplace, *args, **kwargs)


@_arithmetic.around(ArithmeticSharedTensor, "square_")
def _square(original: Method, self: Any) -> Any:
    if is_native():
        return _natively("mul", self, self, True)
    check_product(self.encoder._precision_bits, self.encoder._precision_bits)
    return original(self)


@_arithmetic.around(ArithmeticSharedTensor, "div_")
def _divide_share(original: Method, self: Any, y: Any) -> Any:
    if is_native() and not isinstance(y, ArithmeticSharedTensor):
        return _natively("div", self, y, True)
    is_fraction = isinstance(y, float) and not y.is_integer()
    return original(self, torch.tensor(y) if is_fraction and self.dim() == 0 else y)


@_arithmetic.around(MPCTensor, "div")
def _divide(original: Method, self: Any, y: Any) -> Any:
    is_public = isinstance(y, int | float | torch.Tensor)
    if is_public and self.encoder.scale == 1 and self.ptype == crypten.mpc.arithmetic:
        self = self.shallow_copy()
        self._tensor = _converted(self._tensor, FixedPointEncoder())
    return original(self, y)


@_arithmetic.around(ArithmeticSharedTensor, "avg_pool2d")
def _average_pool(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    tensor = _converted(self, FixedPointEncoder()) if self.encoder.scale == 1 else self
    return original(tensor, *args, **kwargs)


@_comparisons.around(MPCTensor, "_ltz", "_eqz_2PC")
def _compare(original: Method, self: Any) -> Any:
    """A sign does not depend on the scale, but CrypTen's is 0 or 1 only at the default one."""
    default = FixedPointEncoder()
    if self.encoder.scale != default.scale:
        self = self.shallow_copy()
        self._tensor = _relabelled(self._tensor, default)
    return original(self)


@_comparisons.around(converters, "_B2A")
def _to_arithmetic(original: Method, binary: Any, precision: Any = None, bits: Any = None) -> Any:
    wanted = FixedPointEncoder(precision)
    if wanted.scale >= binary.encoder.scale:
        return original(binary, precision, bits)
    result = original(binary, binary.encoder._precision_bits, bits)
    return result if precision is None else result.encode_(wanted)


@_writes.around(ArithmeticSharedTensor, "cat", "stack")
def _join(original: Method, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if tensors and all(isinstance(tensor, ArithmeticSharedTensor) for tensor in tensors):
        finest = max(tensors, key=lambda tensor: tensor.encoder.scale).encoder
        tensors = [_converted(tensor, finest) for tensor in tensors]
    return original(tensors, *args, **kwargs)


@_writes.around(ArithmeticSharedTensor, "index_add_", "scatter_add_", "scatter_")
def _write(original: Method, self: Any, dim: int, index: Any, *source: Any, **named: Any) -> Any:
    """MPCTensor calls these on a fresh clone."""
    [value] = [*source, *named.values()]
    return original(self, dim, index, _make_room_for(value, self))


@_writes.around(ArithmeticSharedTensor, "pad")
def _pad(original: Method, self: Any, pad: Any, mode: str = "constant", value: Any = 0) -> Any:
    self = self.shallow_copy()
    value = _make_room_for(value, self)
    if not isinstance(value, ArithmeticSharedTensor) or value.dim() != 0:
        return original(self, pad, mode, value)
    # torch takes a padding value as a double, which would drop the low bits of a share.
    result = original(self, pad, mode, 0)
    border = torch.nn.functional.pad(torch.zeros_like(self.share), pad, value=1)
    result.share += border * value.share
    return result


@_writes.around(ArithmeticSharedTensor, "__setitem__")
def _set_item(original: Method, self: Any, index: Any, value: Any) -> None:
    if isinstance(value, ArithmeticSharedTensor):
        if self.encoder.scale == 1:
            _refine(self, value.encoder)
        value = _converted(value, self.encoder)
    original(self, index, value)


@_writes.around(ArithmeticSharedTensor, "copy_")
def _copy(original: Method, self: Any, other: Any) -> None:
    if isinstance(other, ArithmeticSharedTensor) and other.encoder.scale != self.encoder.scale:
        whole = getattr(self.share, "_base", None)
        if whole is not None and whole.numel() > self.numel() and self.encoder.scale > 1:
            other = other.encode(self.encoder)
        else:
            self.share = self.share.clone()
    original(self, other)
