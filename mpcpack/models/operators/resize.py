"""Resize: along each axis, every output is a public weighted sum of a few inputs."""

import math
from typing import Literal

import torch
from torch import Tensor

from mpcpack.models.operators.registry import operator
from mpcpack.secret import layout
from mpcpack.secret.arithmetic import mul
from mpcpack.secret.comparisons import select
from mpcpack.secret.values import Value, is_secret

Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
    "half_pixel_for_nn",  # tf_half_pixel_for_nn, which opset 13 dropped
]
# The last is not ONNX's. Before opset 11, an axis that shrinks rounds up and any other down.
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "by_direction"]

_ROUND = {
    "round_prefer_floor": lambda places: (places - 0.5).ceil(),
    "round_prefer_ceil": lambda places: (places + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


def _places(how: Transformation, size: int, count: int, scale: float, crop: list[float]) -> Tensor:
    """Where in the input each output lies."""
    steps = torch.arange(count, dtype=torch.float64)
    if how == "asymmetric":
        return steps / scale
    if how == "half_pixel_for_nn":
        return (steps + 0.5) / scale
    if how == "align_corners":
        return steps * (size - 1) / max(count - 1, 1)
    if how == "tf_crop_and_resize":
        start, end = crop
        fractions = steps / (count - 1) if count > 1 else steps + 0.5
        return (start + fractions * (end - start)) * (size - 1)
    if how == "pytorch_half_pixel" and count == 1:
        return steps
    offset = size / 2 * (1 - count / (size * scale)) if how == "half_pixel_symmetric" else 0
    return offset + (steps + 0.5) / scale - 0.5


def _taps(places: Tensor, cubic: float | None, stretch: float) -> tuple[Tensor, Tensor]:
    """The inputs around each place and their weights. Stretching the filter antialiases."""
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    index = places.floor().long()[:, None] + torch.arange(1 - reach, reach + 1)
    distance = (index - places[:, None]).abs() / stretch
    if cubic is None:
        return index, (1 - distance).clamp(min=0)
    near = ((cubic + 2) * distance - (cubic + 3)) * distance**2 + 1
    far = cubic * (distance - 1) * (distance - 2) ** 2
    return index, torch.where(distance <= 1, near, far * (distance < 2))


def _given(tensor: Tensor | None) -> list[float]:
    return [] if tensor is None else tensor.tolist()


@operator("Resize")
def resize(
    x: Value,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: bool = False,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    resized = [axis % x.dim() for axis in axes or range(x.dim())]
    lengths = [x.shape[axis] for axis in resized]
    if counts := _given(sizes):
        factors = [count / length for count, length in zip(counts, lengths, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            factor = min(factors) if keep_aspect_ratio_policy == "not_larger" else max(factors)
            factors, counts = [factor] * len(lengths), [factor * n + 0.5 for n in lengths]
    else:
        factors = _given(scales)
        # In float32, as the scales are: 10 * 0.7 must be 7.
        counts = (torch.tensor(factors) * torch.tensor(lengths)).tolist()
    corners = _given(roi) or [0.0] * len(resized) + [1.0] * len(resized)
    outside = torch.zeros((), dtype=torch.bool)
    for position, (axis, size, scale) in enumerate(zip(resized, lengths, factors, strict=True)):
        count, crop = int(counts[position]), corners[position :: len(resized)]
        places = _places(coordinate_transformation_mode, size, count, scale, crop)
        places = places.round(decimals=9)  # so that float error does not decide a tie
        if torch.equal(places, torch.arange(size).double()):
            continue
        trailing = [1] * (x.dim() - axis - 1)
        if coordinate_transformation_mode == "tf_crop_and_resize":
            outside = outside | ((places < 0) | (places > size - 1)).reshape(-1, *trailing)
        if mode == "nearest":
            rounding = _ROUND.get(nearest_mode, torch.ceil if scale < 1 else torch.floor)
            # In float32 again: 6 / 1.2 must be 5.
            x = layout.take(x, axis, rounding(places.float()).long().clamp(0, size - 1))
            continue
        stretch = max(1 / scale, 1) if antialias else 1
        index, weights = _taps(places, cubic_coeff_a if mode == "cubic" else None, stretch)
        if exclude_outside:
            weights = weights * ((index >= 0) & (index < size))
        weights = (weights / weights.sum(1, keepdim=True)).nan_to_num()
        weights = weights.reshape(*index.shape, *trailing)
        taps = layout.take(x, axis, index.clamp(0, size - 1))
        sums = layout.total(mul(taps, weights), [axis + 1]).squeeze(axis + 1)
        x = sums if is_secret(x) else sums.to(x.dtype)
    return select(outside, extrapolation_value, x) if outside.any() else x
