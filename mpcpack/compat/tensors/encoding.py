"""Values on their way into and out of fixed point."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch

from mpcpack.compat.stubs import Protocols

Method = Callable[..., Any]

_FLOAT32_EXACT = 2**24


def from_numpy(value: Any) -> Any:
    """A NumPy array as a tensor and a NumPy scalar as a Python number; anything else as it is."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype.kind not in "biuf":
        raise TypeError(f"Cannot encode a NumPy value of dtype {value.dtype}; it must be real.")
    if isinstance(value, np.generic):
        return float(value) if value.dtype.kind == "f" else int(value)
    # The copy also serves arrays that are read-only, reversed or in another byte order.
    dtype = np.float64 if value.dtype.kind == "f" else np.int64
    return torch.from_numpy(np.array(value, dtype=dtype, order="C"))


def encode(original: Method) -> Method:
    @wraps(original)
    def encode_any(self: Any, x: Any, device: Any = None) -> Any:
        if isinstance(x, np.ndarray):
            x = from_numpy(x).to(device)
        elif isinstance(x, torch.Tensor) and x.dtype is torch.float16:
            x = x.float()  # scaled by 2^16, any value from 1 up is infinite in half precision
        return original(self, from_numpy(x), device)

    return encode_any


def accepting_numpy(original: Method) -> Method:
    @wraps(original)
    def with_operand(self: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, from_numpy(y), *args, **kwargs)

    return with_operand


def as_operand(original: Method) -> Method:
    """Autograd makes a float32 tensor of a number, which on an exact engine would cost digits."""

    @wraps(original)
    def ensure_tensor(value: Any) -> Any:
        value = from_numpy(value)
        if isinstance(value, float) and Protocols.engine and Protocols.engine.exact:
            return torch.tensor(value, dtype=torch.float64)
        return original(value)

    return ensure_tensor


def share_large_integers(original: Method) -> Method:
    @wraps(original)
    def init(self: Any, tensor: Any = None, *args: Any, **kwargs: Any) -> None:
        is_wide = isinstance(tensor, torch.Tensor) and tensor.dtype in (torch.int32, torch.int64)
        if is_wide and ((tensor > _FLOAT32_EXACT) | (tensor < -_FLOAT32_EXACT)).any():
            precision = args[2] if len(args) > 2 else kwargs.get("precision")
            tensor = tensor if precision == 0 else tensor.double()
        original(self, tensor, *args, **kwargs)

    return init


def decode(original: Method) -> Method:
    @wraps(original)
    def decode_exactly(self: Any, tensor: Any) -> Any:
        if self.scale == 1 or not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.int64:
            return original(self, tensor)
        whole, fraction = tensor.div(self.scale, rounding_mode="floor"), tensor % self.scale
        return whole.float() + fraction.float() / self.scale

    return decode_exactly
