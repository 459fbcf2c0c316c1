"""The rate at which a call of torch's drops elements, wherever the function takes it."""

from typing import Any

import numpy
import torch
from torch.nn import functional

# The position and keyword of each function's rate, then of the flag that turns it on.
_NO_FLAG = (99, "")
_PLACES = {
    functional.dropout: ((1, "p"), (2, "training")),
    functional.dropout1d: ((1, "p"), (2, "training")),
    functional.dropout2d: ((1, "p"), (2, "training")),
    functional.dropout3d: ((1, "p"), (2, "training")),
    torch.dropout: ((1, "p"), (2, "train")),
    functional.multi_head_attention_forward: ((10, "dropout_p"), (13, "training")),
    functional.scaled_dot_product_attention: ((4, "dropout_p"), _NO_FLAG),
}


def rate_of(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[float, bool] | None:
    """The rate and whether it is turned on, or None for a function that has no dropout."""
    if func not in _PLACES:
        return None
    rate, flag = (
        args[position] if position < len(args) else kwargs.get(keyword, default)
        for (position, keyword), default in zip(_PLACES[func], (0.0, True), strict=True)
    )
    return float(rate), bool(flag)


def at_rate(func: Any, args: Any, kwargs: dict[str, Any], rate: float) -> tuple[Any, Any]:
    """The same arguments, with dropout turned on at this rate."""
    args, kwargs = list(args), dict(kwargs)
    for (position, keyword), value in zip(_PLACES[func], (rate, True), strict=True):
        if position < len(args):
            args[position] = value
        elif keyword:
            kwargs[keyword] = value
    return args, kwargs


def as_always_on(rate: float) -> float:
    """The float32 just below it, by which the export shows a dropout that ignores the mode."""
    return float(numpy.nextafter(numpy.float32(rate), numpy.float32(0)))
