"""Options of pooling that CrypTen misreads or drops."""

from functools import wraps
from typing import Any

import torch
from crypten import CrypTensor
from crypten.common.functions import pooling
from crypten.gradients import AutogradAvgPool2D

from mpcpack.compat.patching import Method, repair, replace


def _padded_windows(original: Method) -> Method:
    """CrypTen counts the windows for a padding of (rows, columns), but pads by (columns, rows)."""

    @wraps(original)
    def windows(share: torch.Tensor, kernel_size: Any, padding: Any = None, **options: Any) -> Any:
        if not isinstance(padding, tuple | list) or len(padding) != 2 or padding[0] == padding[1]:
            return original(share, kernel_size, padding=padding, **options)
        rows, columns = padding
        pad_value = options.pop("pad_value", 0)
        stride = options.pop("stride", None) or kernel_size
        blank = torch.zeros(1, *share.shape[-2:])
        size = torch.max_pool2d(blank, kernel_size, stride, padding, **options).shape[-2:]
        padded = torch.nn.functional.pad(share, (columns, columns, rows, rows), value=pad_value)
        found, grid = original(padded, kernel_size, stride=stride, pad_value=pad_value, **options)
        # With ceil_mode, the last window may now start in the padding.
        found = found.view(*grid, -1)[..., : size[0], : size[1], :]
        return found.flatten(-3, -2), (*grid[:-2], *size)

    return windows


def _adaptive(original: Method) -> Method:
    @wraps(original)
    def pool(self: Any, output_size: Any, *args: Any, **options: Any) -> Any:
        sides = output_size if isinstance(output_size, tuple | list) else (output_size,) * 2
        if len(sides) == 2:
            own = self.shape[-2:]
            sides = tuple(own[axis] if side is None else side for axis, side in enumerate(sides))
        return original(self, sides, *args, **options)

    return pool


def _recorded_average(original: Method) -> Method:
    """Autograd dropped ceil_mode, which CrypTen otherwise refuses."""

    @wraps(original)
    def forward(
        ctx: Any,
        tensor: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
    ) -> Any:
        output = original(ctx, tensor, kernel_size, stride, padding)
        if ceil_mode:
            blank = torch.zeros(1, *tensor.shape[-2:])
            wanted = torch.nn.functional.avg_pool2d(blank, kernel_size, stride, padding, True)
            if wanted.shape[-2:] != output.shape[-2:]:
                raise NotImplementedError("CrypTen's avg_pool2d has no ceil_mode. Pad the input.")
        return output

    return forward


@repair
def pooling_options() -> None:
    """max_pool2d swapped the sides of its padding, and other kinds of pooling dropped options."""
    replace(pooling, "_pool2d_reshape", _padded_windows)
    for name in ("adaptive_avg_pool2d", "adaptive_max_pool2d"):
        replace(CrypTensor, name, _adaptive)
    replace(AutogradAvgPool2D, "forward", _recorded_average)
