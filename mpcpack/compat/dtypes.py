"""A secret's dtype: a label that says how it opens and how torch sees it, never what its scale is.

A party that shares another's input gives a placeholder, whose dtype may not be the owner's. So all
inputs get the same fractional bits, and opening drops nothing that a label cannot account for.

A secret made of Python's numbers has the label `int` or `float`. It counts as int64 or float32, but
no program declared that, so it gives way where it would lose digits.
"""

from collections.abc import Iterable
from functools import cache, reduce
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

Label: TypeAlias = torch.dtype | type
Secret = TypeVar("Secret")

_DTYPES = {int: torch.int64, float: torch.float32, bool: torch.bool}
_NAMED = {"int": int, "float": float}  # kept by name, since no loader takes a type from a file
_KEPT = frozenset({int, float, torch.bool, torch.int32, torch.int64, torch.float32, torch.float64})
_NOISE_UNITS = 2  # what rounding may add to a whole number
_SMALL = 2.0**16  # under this, float32 is right to two decimals


def label_of(secret: Any) -> Label:
    if (label := vars(secret).get("_dtype")) is not None:
        return _NAMED.get(label, label)
    return torch.float32 if secret._tensor.encoder._precision_bits else int


def as_dtype(label: Label) -> torch.dtype:
    return _DTYPES.get(label, label)  # type: ignore[arg-type]


def dtype_of(secret: Any) -> torch.dtype:
    return as_dtype(label_of(secret))


def set_dtype(secret: Secret, label: Any) -> Secret:
    """A secret neither wraps around nor has half precision, so narrow dtypes widen."""
    if label is None:
        vars(secret).pop("_dtype", None)
    elif label in _KEPT:
        vars(secret)["_dtype"] = label.__name__ if isinstance(label, type) else label
    else:
        vars(secret)["_dtype"] = torch.float32 if label.is_floating_point else torch.int64
    return secret


def undeclared(dtype: torch.dtype, labels: Iterable[Label]) -> Label:
    """The label of a result with this dtype, from secrets with these labels."""
    kinds = set(labels) - {torch.bool}
    if kinds and kinds <= {int, float}:
        return {torch.int64: int, torch.float32: float}.get(dtype, dtype)
    return dtype


@cache
def _promoted(kinds: tuple[tuple[Label, int | None, bool], ...], real: bool) -> Label:
    def dummy(label: Label, axes: int | None, _: bool) -> Any:
        if axes is None:
            return label(1)  # type: ignore[operator]
        return torch.ones([1] * axes, dtype=as_dtype(label))

    def joined(left: torch.Tensor, right: Any) -> torch.Tensor:
        return (left * right).to(torch.result_type(left, right))

    dtype = reduce(joined, [dummy(*kind) for kind in kinds]).dtype
    dtype = torch.float32 if real and not dtype.is_floating_point else dtype
    return undeclared(dtype, [label for label, _, is_secret in kinds if is_secret])


def promoted(operands: Iterable[Any], *, real: bool = False) -> Label:
    """By torch's rules, for a secret and what else is among the operands. `real` wants a float."""
    kinds: list[tuple[Label, int | None, bool]] = []
    for value in operands:
        if (kind := type(value)) in _DTYPES:
            kinds.append((kind, None, False))
        elif isinstance(value, torch.Tensor):
            kinds.append((value.dtype, min(value.dim(), 1), False))
        elif hasattr(value, "ptype"):
            kinds.append((label_of(value), min(value._tensor._tensor.dim(), 1), True))
    return _promoted(tuple(dict.fromkeys(kinds)), real)


def from_numpy(value: Any) -> Any:
    """A NumPy array as a tensor and a NumPy scalar as a Python number; anything else as it is."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype.kind not in "biuf":
        raise TypeError(f"Cannot encode a NumPy value of dtype {value.dtype}; it must be real.")
    if isinstance(value, np.generic):
        return float(value) if value.dtype.kind == "f" else value.item()
    real = np.float64 if value.itemsize > 4 or value.dtype == np.uint64 else np.float32
    is_real = value.dtype.kind == "f" or (value.dtype.kind == "u" and (value >= 2**63).any())
    dtype = real if is_real else bool if value.dtype.kind == "b" else np.int64
    # The copy also serves arrays that are read-only, reversed or in another byte order.
    return torch.from_numpy(np.array(value, dtype=dtype, order="C"))


def opened(units: torch.Tensor, bits: int, label: Label) -> torch.Tensor:
    """The values of ring elements. Masks and integers of any width open as int64."""
    dtype = as_dtype(label)
    if not dtype.is_floating_point:
        whole = units + (1 << bits >> 1) >> bits
        if not bits or ((units - (whole << bits)).abs() <= _NOISE_UNITS).all():
            return whole
        label, dtype = float, torch.float32  # the owner's value had fractions
    if label is not float:
        return units.to(dtype).mul_(2.0**-bits)
    exact = units.double().mul_(2.0**-bits)
    short = exact.float()
    if ((exact.abs() < _SMALL) | ((short - exact).abs() <= _NOISE_UNITS * 2.0**-16)).all():
        return short
    return exact if bits else units
