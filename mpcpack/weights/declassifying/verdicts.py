"""Decides from its uses whether a tensor stays. Where a use is ambiguous, the values decide."""

import math

import numpy as np

from mpcpack.weights.declassifying.operators import Role
from mpcpack.weights.declassifying.randomising import is_integer
from mpcpack.weights.declassifying.uses import STRUCTURAL, Use

_GELU = (0.044715, 1.702, math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi))
_HEAD_WIDTHS = (4, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 256, 512)
_ATTENTION_SCALES = [width**power for width in _HEAD_WIDTHS for power in (0.5, -0.5, -0.25)]
_FORMULA_NUMBERS = np.array(
    [
        *(0, 0.5, 2, 3, 6, 1 / 6, 255, 1 / 255, math.pi, 2 * math.pi),
        *_GELU,
        *_ATTENTION_SCALES,
        *(10.0**power for power in range(-30, 13) if power not in (-1, 1)),
    ]
)
_NEUTRAL_ZERO_POINTS = (0, 128, -128, 32768, -32768)


def reason_to_keep(values: np.ndarray, uses: list[Use]) -> str | None:
    """None means that the tensor is to be randomised."""
    if values.dtype.kind in "OSU":
        return "text"
    if values.size == 0:
        return "empty"
    is_weight = any(use.role in (Role.WEIGHT, Role.VARIANCE) for use in uses)
    for use in uses:
        if use.role in STRUCTURAL and (use.direct or not is_weight):
            return f"{use.label}, though ALSO USED AS A WEIGHT" if is_weight else use.label
    if is_weight:
        return None
    reason = _reason_by_uses(values, [use for use in uses if use.role is not Role.INGREDIENT])
    # Weights of few values look like masks and indices, but positions and shifts do not repeat.
    makes_a_weight = any(use.role in (Role.INGREDIENT, Role.CODE) for use in uses)
    return None if reason and makes_a_weight and len(np.unique(values)) < values.size else reason


def _reason_by_uses(values: np.ndarray, uses: list[Use]) -> str | None:
    codes = [use.label for use in uses if use.role is Role.CODE]
    if codes and (values.size == 1 or is_integer(values.dtype)):
        return codes[0]
    if values.dtype == np.bool_:
        return "mask"
    if not uses or values.dtype.kind == "c":
        return None
    first_uses = [use for use in uses if use.direct] or uses
    reasons = [_reason_by_value(values, use) for use in first_uses]
    return reasons[0] if all(reasons) else None


def _reason_by_value(values: np.ndarray, use: Use) -> str | None:
    numbers = values.astype(np.float64 if values.itemsize > 4 else np.float32)
    low, high = float(numbers.min()), float(numbers.max())
    integer = is_integer(values.dtype)
    if use.role is Role.ZERO_POINT or (use.role is Role.UNKNOWN and values.itemsize == 1):
        return "neutral zero point" if low == high and low in _NEUTRAL_ZERO_POINTS else None
    two_valued = bool(((numbers == low) | (numbers == high)).all())
    if two_valued and ((low, high) == (0, 1) or (high == 0 and low <= -100) or high <= -1e4):
        return "mask"
    if use.role is Role.SETTING:
        chosen = integer or (two_valued and all(_is_round(n, values.dtype) for n in (low, high)))
        return f"setting of {use.label}" if chosen else None
    if integer and values.itemsize >= 4:
        # Quantized weights that are packed into int32 fill its whole range.
        if use.role is Role.UNKNOWN and (values.itemsize > 4 or high - low < 1 << 24):
            return f"integers for {use.label}, an unknown operator"
        if values.size == 1:
            return "count or offset"
        if (np.diff(numbers.ravel()) == 1).all():
            return "positions"
    is_scalar = values.ndim == 0 or (values.size == 1 and use.label == "Sub" and low == 1)
    if is_scalar and not integer and _is_formula_number(low, values.dtype):
        return f"well-known constant {low:.6g}"
    return None


def _is_round(number: float, dtype: np.dtype) -> bool:
    """Training does not end on a number that three digits describe."""
    # Three digits round to most half-precision numbers, so those must match them exactly.
    digits = 3 if dtype.itemsize >= 4 else 1
    with np.errstate(all="ignore"):
        written = float(np.array(float(f"{number:.{digits}g}")).astype(dtype))
    return number in (written, float(f"{number:.3g}")) or _is_formula_number(number, dtype)


def _is_formula_number(number: float, dtype: np.dtype) -> bool:
    with np.errstate(all="ignore"):
        known = _FORMULA_NUMBERS.astype(dtype).astype(np.float64)
        return abs(number) >= 1e30 or bool(np.isclose(known, abs(number), 3e-7, 0).any())
