"""Any product as products of matrices. Every array here has one more axis, for a number's words."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mpcpack.protocols.ring import result_shape

Matrices = tuple[np.ndarray, np.ndarray, Callable[[np.ndarray], np.ndarray]]


def as_matrices(op: str, x: np.ndarray, y: np.ndarray, options: dict[str, Any]) -> Matrices:
    """[batch, m, k], [batch, k, n], and what makes `ring.bilinear` of their product."""
    words = x.shape[-1]
    shape = (*result_shape(op, x[..., 0].view(np.int64), y[..., 0].view(np.int64), options), words)
    if op.startswith("conv"):
        return _convolution(x, y, shape, "transpose" in op, **options)
    x = x[None] if x.ndim == 2 else x
    y = y.swapaxes(-2, -3) if op == "gram" else y[:, None] if y.ndim == 2 else y
    (m, k), n = x.shape[-3:-1], y.shape[-2]
    batch = np.broadcast_shapes(x.shape[:-3], y.shape[:-3])
    count = math.prod(batch)
    if math.prod(y.shape[:-3]) == 1:
        left, right = x.reshape(1, count * m, k, words), y.reshape(1, k, n, words)
    elif math.prod(x.shape[:-3]) == 1:
        left = x.reshape(1, m, k, words)
        right = np.moveaxis(y, -3, 0).reshape(1, k, count * n, words)
        return left, right, lambda z: z.reshape(m, count, n, words).swapaxes(0, 1).reshape(shape)
    else:
        left = np.broadcast_to(x, (*batch, m, k, words)).reshape(count, m, k, words)
        right = np.broadcast_to(y, (*batch, k, n, words)).reshape(count, k, n, words)
    return left, right, lambda z: z.reshape(shape)


def _convolution(
    images: np.ndarray,
    weights: np.ndarray,
    shape: tuple[int, ...],
    is_transposed: bool,
    groups: int = 1,
    **options: Any,
) -> Matrices:
    """For each group, a matrix with one window in each row, times one with a filter a column."""
    images = images if images.ndim == weights.ndim else images[None]
    window, words = np.array(weights.shape[2:-1]), shape[-1]
    axes, positions = tuple(range(2, 2 + len(window))), shape[-1 - len(window) : -1]
    stride, dilation = (np.resize(options.get(key, 1), len(axes)) for key in ("stride", "dilation"))
    reach, padding = (window - 1) * dilation, options.get("padding", 0)
    if isinstance(padding, str):
        padding = reach // 2 * (padding == "same")
    filters = weights.reshape(groups, len(weights) // groups, *weights.shape[1:])
    before, spread = np.resize(padding, len(axes)), np.ones_like(stride)
    if is_transposed:  # a convolution of the pixels, spread out, with the filters turned round
        filters = np.flip(filters.swapaxes(1, 2), tuple(axis + 1 for axis in axes))
        before, spread, stride = reach - before, stride, spread
    for axis, count, step, gap, start, extra in zip(
        axes, positions, stride, spread, before, reach, strict=True
    ):
        pixel, between = np.divmod(np.arange((count - 1) * step + extra + 1) - start, gap)
        inside = (between == 0) & (pixel >= 0) & (pixel < images.shape[axis])
        images = images.take(pixel, axis, mode="clip")
        np.moveaxis(images, axis, 0)[~inside] = 0
    windows = np.moveaxis(sliding_window_view(images, reach + 1, axes), len(axes) + 2, -1)
    windows = windows[tuple(slice(None, None, by) for by in (1, 1, *stride, *dilation))]
    count, depth = len(images), math.prod(filters.shape[2:-1])
    left = np.moveaxis(windows, 1, len(axes) + 1)
    left = left.reshape(count * math.prod(positions), groups, depth, words).swapaxes(0, 1)
    right = filters.reshape(groups, filters.shape[1], depth, words).swapaxes(1, 2)
    each = (groups, count, math.prod(positions), filters.shape[1], words)
    return left, right, lambda z: z.reshape(each).transpose(1, 0, 3, 2, 4).reshape(shape)
