"""The dtype of a secret that is known to hold a mask or integers. Any other counts as a float."""

from typing import Any

import torch

_attribute = object.__getattribute__  # a CrypTensor's own look-up is slow


def dtype_of(secret: Any) -> torch.dtype | None:
    return _attribute(secret, "__dict__").get("_dtype")


def set_dtype(secret: Any, dtype: torch.dtype | None) -> Any:
    state = _attribute(secret, "__dict__")
    if dtype is None or dtype.is_floating_point:
        state.pop("_dtype", None)
    else:
        state["_dtype"] = dtype
    return secret
