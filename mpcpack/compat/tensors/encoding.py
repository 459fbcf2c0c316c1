"""Values on their way into and out of fixed point."""

from typing import Any

import crypten
import numpy as np
import torch
from crypten.encoder import FixedPointEncoder
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor

from mpcpack.compat import dtypes
from mpcpack.compat.patching import Method, Patch
from mpcpack.compat.tensors.engine import require_cpu
from mpcpack.compat.tensors.limits import require_room

_PYTHONS = bool | int | float | list | tuple | range

_encoding = Patch("encoding", "Inputs passed through float32 and were cut, and bools failed.")
_decoding = Patch("decoding", "All opened as float32, and some negative values too low by 1.")
_encoding.sets(crypten.CrypTensor, __array_ufunc__=None)  # NumPy then defers to __radd__
_decoding.sets(MPCTensor, dtype=property(dtypes.dtype_of))


def as_tensor(value: Any) -> Any:
    """Python's and NumPy's numbers with all their digits; anything else as it is."""
    value = dtypes.from_numpy(value)
    if not isinstance(value, _PYTHONS):
        return value
    tensor = torch.tensor(value, dtype=torch.float64)
    is_whole = tensor.numel() and (tensor.abs() < 2.0**63).all() and not tensor.frac().any()
    typed = torch.tensor(value) if is_whole else tensor
    return tensor if typed.is_floating_point() else typed


@_encoding.around(FixedPointEncoder, "encode")
def _encode(original: Method, self: FixedPointEncoder, x: Any, device: Any = None) -> Any:
    values, bits = as_tensor(x), self._precision_bits
    if not isinstance(values, torch.Tensor) or values.is_complex():
        return original(self, x, device)
    values = values.detach() if values is x else values.to(device)
    if not values.is_floating_point():
        return (require_room(values.long(), bits) if bits else values.long()) << bits
    values = values if values.itemsize > 2 else values.float()  # a half overflows when scaled
    return require_room(values, bits).mul(2.0**bits).round_().long()


@_encoding.around(ArithmeticSharedTensor, "__init__")
def _share_integers(
    original: Method,
    self: ArithmeticSharedTensor,
    tensor: Any = None,
    size: Any = None,
    broadcast_size: bool = False,
    precision: int | None = None,
    src: int = 0,
    device: Any = None,
) -> None:
    """CrypTen turns them into float32 unless they are to have no fractional bits."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_floating_point():
        original(self, tensor, size, broadcast_size, precision, src, device)
        return
    encoder = FixedPointEncoder(precision)
    vars(units := encoder.encode(tensor)).update(vars(tensor))  # `src` names its owner
    original(self, units, size, broadcast_size, 0, src, device)
    self.encoder = encoder


def _refuse_input(value: Any) -> None:
    if value is None:
        raise ValueError(
            "Cannot initialize tensor with None. Every party passes a tensor of the value's shape "
            "and dtype, and those that do not own it pass a placeholder: torch.zeros(shape). If "
            "they do not know the shape, pass torch.zeros(0) and broadcast_size=True."
        )
    way = "torch.tensor(...) of its numbers"
    if hasattr(value, "to_numpy"):
        way = 'its numeric columns as table.to_numpy(dtype="float64")'
    elif isinstance(value, crypten.CrypTensor):
        way = "the secret's clone()"
    raise TypeError(
        f"Cannot encrypt a {type(value).__name__}. Pass a tensor, a NumPy array, a number or a "
        f"list of numbers: here, {way}."
    )


@_encoding.around(MPCTensor, "__init__")
def _label(
    original: Method,
    self: MPCTensor,
    tensor: Any,
    ptype: Any = crypten.mpc.arithmetic,
    device: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    values = as_tensor(tensor)
    if not crypten.common.tensor_types.is_tensor(values):
        _refuse_input(tensor)
    if device is not None or not values.is_cpu:
        require_cpu(device or values.device)
    original(self, values, ptype, device, *args, **kwargs)
    label = values.dtype
    if self.requires_grad and not label.is_floating_point:
        label = float
    elif not self.encoder._precision_bits and ptype is crypten.mpc.arithmetic:
        label = label if label is torch.bool else int
    elif isinstance(tensor, _PYTHONS) and not isinstance(tensor, np.generic):
        label = {torch.int64: int, torch.float64: float}.get(label, label)
    dtypes.set_dtype(self, label if ptype is crypten.mpc.arithmetic else None)


@_decoding.around(MPCTensor, "get_plain_text")
def _open(original: Method, self: MPCTensor, dst: int | None = None) -> Any:
    inner = self._tensor
    if self.ptype is not crypten.mpc.arithmetic:
        return original(self, dst)
    units = inner.reveal(dst=dst) if inner._tensor.numel() else inner._tensor.clone()
    if units is None:
        return None
    return dtypes.opened(units.data, inner.encoder._precision_bits, dtypes.label_of(self))


@_decoding.around(FixedPointEncoder, "decode")
def _decode(original: Method, self: FixedPointEncoder, tensor: Any) -> Any:
    if self.scale == 1 or not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.int64:
        return original(self, tensor)
    return dtypes.opened(tensor, self._precision_bits, torch.float32)
