"""CrypTen's six ring products, of which large matmuls and convolutions take the fastest kernel.

Torch first runs each large operation on an empty batch. That checks the arguments, raises torch's
usual errors and gives the shape of the result.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from mpcpack.compat.fast import kernels
from mpcpack.compat.fast.shares import empty

# Those for which CrypTen multiplies two secrets with one Beaver triple.
PRODUCTS = ("mul", "matmul", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
MIN_MULTIPLICATIONS = 2**16  # in one matrix product; below this torch's lower overhead wins
_CONVOLUTION_OPTIONS = {"stride", "padding", "dilation", "groups"}


def _size_without_work(
    op: str, left: torch.Tensor, right: torch.Tensor, options: dict[str, Any]
) -> torch.Size | None:
    if left.numel() == 0 or right.numel() == 0:
        return None
    if op == "matmul" and min(left.dim(), right.dim()) >= 2:
        if left.size(-1) != right.size(-2):
            return None
        batch = torch.matmul(left[..., :0, :0], right[..., :0, :0]).shape[:-2]
        return torch.Size((*batch, left.size(-2), right.size(-1)))
    is_plain = options.keys() <= _CONVOLUTION_OPTIONS and type(options.get("padding")) is not str
    if op in ("conv1d", "conv2d") and left.dim() == right.dim() and is_plain:
        size = getattr(torch, op)(left[:0], right, **options).shape[1:]
        return torch.Size((left.size(0), *size)) if min(size) > 0 else None
    return None


def product_size(op: str, left: torch.Tensor, right: torch.Tensor, **options: Any) -> torch.Size:
    """The size of `torch.<op>(left, right)`, computing the product only in unusual cases."""
    if op == "mul" and left.shape == right.shape:
        return left.shape
    size = _size_without_work(op, left, right, options)
    return getattr(torch, op)(left, right, **options).shape if size is None else size


def product(op: str, left: torch.Tensor, right: torch.Tensor, **options: Any) -> torch.Tensor:
    """`torch.<op>(left, right, **options)` for int64 tensors on the CPU."""
    result = None
    if op != "mul" and left.numel() * right.numel() >= MIN_MULTIPLICATIONS:
        size = _size_without_work(op, left, right, options)
        if size is not None and op == "matmul":
            result = _matmul(left, right, size)
        elif size is not None:
            result = _convolution(left, right, size, **options)
    return getattr(torch, op)(left, right, **options) if result is None else result


def _kernel_for(m: int, k: int, n: int) -> kernels.Kernel | None:
    return kernels.choose(m, k, n) if m * k * n >= MIN_MULTIPLICATIONS else None


def _matmul(left: torch.Tensor, right: torch.Tensor, size: torch.Size) -> torch.Tensor | None:
    if right.dim() == 2:
        left = left.flatten(0, -2)
    kernel = _kernel_for(left.size(-2), left.size(-1), size[-1])
    if kernel is None:
        return None
    if right.dim() == 2:
        return kernel(left, right).view(size)
    batch = size[:-2]
    left, right = left.expand(*batch, -1, -1), right.expand(*batch, -1, -1)
    result = empty(size)
    for index in itertools.product(*map(range, batch)):
        result[index] = kernel(left[index], right[index])
    return result


def per_axis(value: int | Sequence[int], axes: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * axes if len(values) == 1 else values


def _convolution(
    images: torch.Tensor,
    weights: torch.Tensor,
    size: torch.Size,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> torch.Tensor | None:
    """For each image and group, the filters times a matrix with one window in each column."""
    axes, positions = weights.dim() - 2, math.prod(size[2:])
    filters = weights.reshape(groups, size[1] // groups, -1)
    kernel = _kernel_for(filters.size(1), filters.size(2), positions)
    if kernel is None:
        return None
    margins = [side for margin in reversed(per_axis(padding, axes)) for side in (margin, margin)]
    windows = torch.nn.functional.pad(images, margins)
    geometry = zip(weights.shape[2:], per_axis(stride, axes), per_axis(dilation, axes), strict=True)
    for axis, (width, step, gap) in enumerate(geometry, start=2):
        windows = windows.unfold(axis, (width - 1) * gap + 1, step)[..., ::gap]
    windows = windows.permute(0, 1, *range(2 + axes, 2 + 2 * axes), *range(2, 2 + axes))
    result = empty(size)
    outputs = result.view(size[0], groups, -1, positions)
    columns = empty((weights.size(1), *windows.shape[2:]))
    for image, group in itertools.product(range(size[0]), range(groups)):
        columns.copy_(windows[image].chunk(groups)[group])
        outputs[image, group] = kernel(filters[group], columns.view(-1, positions))
    return result
