"""Refuses the values and products that the 64-bit ring cannot hold."""

import inspect
import math
import traceback
from typing import Any

import crypten.communicator as comm
import numpy as np
import torch
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor

from mpcpack.compat.patching import Method, Patch

_RING_BITS = 63
# With this many fractional bits in a product, not even 1 * 1 can be truncated.
_PRODUCT_BITS = 62
_ORDINARY_NAN = 0x7FC00000
_ALLOCATORS = frozenset({"empty", "empty_like", "new_empty"})
_LAYOUT_QUERIES = (
    *("__get__", "__hash__", "__len__", "data_ptr", "dim", "is_contiguous", "is_inference"),
    *("nelement", "numel", "size", "storage_offset", "stride", "untyped_storage"),
)

_limits = Patch("ring-limits", "NaN and values beyond the ring were shared as nonsense.", "front")


class UnencodableError(ValueError):
    """Its message never shows the value, which may be a secret."""


def require_room(values: torch.Tensor, bits: int) -> torch.Tensor:
    """The values, if the ring holds them with so many fractional bits."""
    low, high = map(torch.Tensor.item, values.aminmax()) if values.numel() else (0, 0)
    if low != low:
        raise UnencodableError(
            "Cannot encode NaN: fixed point has none. Fill in the missing values first, "
            "for instance with torch.nan_to_num, and share a mask of them if you need one."
        )
    if max(-low, high) >= 2 ** (_RING_BITS - bits):
        raise UnencodableError(
            f"Cannot encode an infinity, or any value of 2^{_RING_BITS - bits} or more in "
            f"size, with {bits} fractional bits. Scale or clamp the values first, or share whole "
            "numbers with precision=0. In a mask, use a large finite number, such as -1e4."
        )
    return values


def _caller_makes_empty_tensors() -> bool:
    """Freed memory can hold an ordinary NaN too, so the values alone cannot tell."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("crypten", "mpcpack"):
            return not _ALLOCATORS.isdisjoint(frame.f_code.co_names)
    return False


def _may_be_uninitialized(tensor: Any) -> bool:
    """False where a program plainly wrote the value: an ordinary NaN, or a round number."""
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float32:
        return False
    if _caller_makes_empty_tensors():
        return True
    sizes = tensor.detach().abs()
    if (sizes.view(torch.int32) == _ORDINARY_NAN).any() or sizes.isinf().any():
        return False
    if math.isnan(largest := sizes.max().item()):
        return True
    round_numbers = torch.tensor([float(f"{largest:.4g}"), torch.finfo().max], dtype=sizes.dtype)
    return not (largest in round_numbers or (math.frexp(largest)[0] * 256).is_integer())


class _Unfilled(torch.Tensor):
    """A share that may be written to, but not read before that.

    Programs encrypt a `torch.empty` tensor and then fill it, and its memory may hold anything.
    """

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ in ("copy_", "__setitem__") and type(args[0]) is cls:
            args[0].__class__ = torch.Tensor  # type: ignore[assignment]
            return function(*args, **kwargs or {})
        if function.__name__ not in _LAYOUT_QUERIES:
            raise UnencodableError(
                "This secret was made from a tensor with NaN or with values too large for the "
                "ring, so it cannot be read. Scale or clamp the values before sharing them. "
                "If it came from torch.empty, use torch.zeros."
            )
        return super().__torch_function__(function, types, args, kwargs)


@_limits.around((ArithmeticSharedTensor, BinarySharedTensor), "__init__")
def _share(original: Method, self: Any, tensor: Any = None, *args: Any, **kwargs: Any) -> None:
    """Only the owner refuses. Elsewhere the tensor is a placeholder, and only its shape counts."""
    try:
        original(self, tensor, *args, **kwargs)
    except UnencodableError:
        # The owner shares zeros too, so that its generators stay in step with the others'.
        shape = tensor.shape if isinstance(tensor, torch.Tensor) else np.shape(tensor)
        original(self, torch.zeros(shape, device=getattr(tensor, "device", None)), *args, **kwargs)
        arguments = inspect.signature(original).bind(self, tensor, *args, **kwargs).arguments
        if comm.get().get_rank() == arguments.get("src", 0):
            if not _may_be_uninitialized(tensor):
                raise
            self.share.__class__ = _Unfilled


def check_product(first_bits: int, second_bits: int) -> None:
    if first_bits + second_bits >= _PRODUCT_BITS and first_bits and second_bits:
        raise ValueError(
            f"Cannot multiply values with {first_bits} and {second_bits} fractional bits: the "
            f"product has {first_bits + second_bits}, which leaves no room in the 64-bit ring. "
            "Use fewer bits: with p of them, a product must stay well below 2^(63 - 2p). "
            "The native engine has no such limit."
        )
