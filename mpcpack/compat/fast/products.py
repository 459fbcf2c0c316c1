"""CrypTen's six ring products, with large matmuls and convolutions sent to the fastest kernel.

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

MIN_MULTIPLICATIONS = 2**16  # in one matrix product; below this torch's lower overhead wins
_CONVOLUTION_OPTIONS = {"stride", "padding", "dilation", "groups", "output_padding"}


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
    if op.startswith("conv") and left.dim() == right.dim() and _is_plain_convolution(options):
        size = getattr(torch, op)(left[:0], right, **options).shape[1:]
        return torch.Size((left.size(0), *size)) if min(size) > 0 else None
    return None


def _is_plain_convolution(options: dict[str, Any]) -> bool:
    if not options.keys() <= _CONVOLUTION_OPTIONS or isinstance(options.get("padding"), str):
        return False
    # The one rule that torch does not check on an empty batch.
    extras = _per_axis(options.get("output_padding", 0), 2)
    strides, gaps = (_per_axis(options.get(name, 1), 2) for name in ("stride", "dilation"))
    return all(extra < max(limits) for extra, *limits in zip(extras, strides, gaps, strict=False))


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
            convolve = _transposed_convolution if "transpose" in op else _convolution
            result = convolve(left, right, size, **options)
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


def _per_axis(value: int | Sequence[int], axes: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * axes if len(values) == 1 else values


def _windows(
    images: torch.Tensor, window: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> torch.Tensor:
    """A view of [batch, channel, *space] as [batch, channel, *positions, *window]."""
    for axis, (width, step, gap) in enumerate(zip(window, stride, dilation, strict=True)):
        images = images.unfold(2 + axis, (width - 1) * gap + 1, step)[..., ::gap]
    return images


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
    margins = [side for margin in reversed(_per_axis(padding, axes)) for side in (margin, margin)]
    padded = torch.nn.functional.pad(images, margins)
    windows = _windows(
        padded, weights.shape[2:], _per_axis(stride, axes), _per_axis(dilation, axes)
    )
    windows = windows.permute(0, 1, *range(2 + axes, 2 + 2 * axes), *range(2, 2 + axes))
    result = empty(size)
    outputs = result.view(size[0], groups, -1, positions)
    columns = empty((weights.size(1), *windows.shape[2:]))
    for image, group in itertools.product(range(size[0]), range(groups)):
        columns.copy_(windows[image].chunk(groups)[group])
        outputs[image, group] = kernel(filters[group], columns.view(-1, positions))
    return result


def _transposed_convolution(
    images: torch.Tensor,
    weights: torch.Tensor,
    size: torch.Size,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_padding: Any = 0,  # already counted in `size`
) -> torch.Tensor | None:
    """For each image and group, one product gives a window for each pixel; the windows overlap."""
    axes, window, space = weights.dim() - 2, weights.shape[2:], images.shape[2:]
    filters = weights.reshape(groups, weights.size(0) // groups, -1).transpose(1, 2)
    kernel = _kernel_for(filters.size(1), filters.size(2), math.prod(space))
    if kernel is None:
        return None
    filters = filters.contiguous()
    margins = _per_axis(padding, axes)
    sides = [side + 2 * margin for side, margin in zip(size[2:], margins, strict=True)]
    canvas = empty((*size[:2], *sides)).zero_()
    windows = _windows(canvas, window, _per_axis(stride, axes), _per_axis(dilation, axes))
    windows = windows[(slice(None), slice(None), *map(slice, space))]
    window_axes, leading_axes = tuple(range(-axes, 0)), tuple(range(axes))
    for image, group in itertools.product(range(size[0]), range(groups)):
        pixels = images[image].chunk(groups)[group].flatten(1)
        patches = kernel(filters[group], pixels).view(-1, *window, *space).movedim(0, axes)
        targets = windows[image].chunk(groups)[group].movedim(window_axes, leading_axes)
        for offset in itertools.product(*map(range, window)):
            targets[offset].add_(patches[offset])
    for axis, margin in enumerate(margins, start=2):
        canvas = canvas.narrow(axis, margin, size[axis])
    return canvas.contiguous()
