"""The geometry that convolutions and pools share."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.secret.layout import positions, reshape, take_or_fill, total
from mpcpack.secret.values import Value

Ints = list[int] | None
AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]

PADDING = -1
OVERHANG = -2  # where ceil_mode lets a window pass the padding too


def split_padding(amount: int, auto_pad: AutoPad) -> tuple[int, int]:
    half = amount // 2
    return (half, amount - half) if auto_pad == "SAME_UPPER" else (amount - half, half)


class Windows:
    def __init__(
        self,
        shape: Sequence[int],
        kernel: Sequence[int],
        strides: Ints = None,
        dilations: Ints = None,
        pads: Ints = None,
        auto_pad: AutoPad = "NOTSET",
        ceil_mode: int = 0,
    ) -> None:
        rank = len(kernel)
        if len(shape) != rank:
            raise ValueError(f"the kernel has {rank} spatial axes, but the input has {len(shape)}")
        self.shape = tuple(shape)
        self.strides = strides or [1] * rank
        self.dilations = dilations or [1] * rank
        self.spans = [
            (size - 1) * gap + 1 for size, gap in zip(kernel, self.dilations, strict=True)
        ]
        self.ceil_mode = ceil_mode and auto_pad == "NOTSET"
        pads = pads or [0] * 2 * rank
        self.pads = list(zip(pads[:rank], pads[rank:], strict=True))
        if auto_pad.startswith("SAME"):
            self.pads = [
                split_padding(
                    max((math.ceil(size / stride) - 1) * stride + span - size, 0), auto_pad
                )
                for size, stride, span in zip(shape, self.strides, self.spans, strict=True)
            ]

    def _overhang(self, axis: int) -> int:
        (before, after), size, stride = self.pads[axis], self.shape[axis], self.strides[axis]
        room = before + size + after - self.spans[axis]
        last_start = math.ceil(room / stride) * stride
        return last_start - room if self.ceil_mode and last_start < before + size else 0

    def index(self) -> Tensor:
        """Flat input positions, or PADDING or OVERHANG, in the shape (*output, kernel size)."""
        axes = range(len(self.shape))
        grid = positions(self.shape)
        grid = functional.pad(grid, [n for a in axes[::-1] for n in self.pads[a]], value=PADDING)
        overhangs = [n for axis in axes[::-1] for n in (0, self._overhang(axis))]
        grid = functional.pad(grid, overhangs, value=OVERHANG)
        for axis in axes:
            grid = grid.unfold(axis, self.spans[axis], self.strides[axis])
            grid = grid[..., :: self.dilations[axis]]
        return torch.flatten(grid, len(axes))


def planes(x: Value) -> Value:
    return reshape(x, (*x.shape[:2], math.prod(x.shape[2:])))


def window_sums(x: Value, axis: int, index: Tensor) -> Value:
    taps = take_or_fill(x, axis, index)
    last = axis + index.dim() - 1
    return reshape(total(taps, [last]), (*taps.shape[:last], *taps.shape[last + 1 :]))


def without_padding(index: Tensor) -> Tensor:
    """Repeating a real element leaves a maximum alone, and needs no minus infinity."""
    first = index.gather(-1, (index >= 0).byte().argmax(-1, keepdim=True)).clamp(min=0)
    return torch.where(index >= 0, index, first)


def adaptive_index(size: int, count: int) -> Tensor:
    starts = torch.arange(count) * size // count
    ends = -(-torch.arange(1, count + 1) * size // count)
    index = starts[:, None] + torch.arange(int((ends - starts).max()))
    return index.masked_fill(index >= ends[:, None], PADDING)
