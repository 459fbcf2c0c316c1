"""The rate at which a call of torch's drops elements, wherever the function takes it."""

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch.nn import functional

# The position and keyword of each function's rate, then of any flag that turns it on.
_PLACES = {
    functional.dropout: {1: "p", 2: "training"},
    functional.dropout1d: {1: "p", 2: "training"},
    functional.dropout2d: {1: "p", 2: "training"},
    functional.dropout3d: {1: "p", 2: "training"},
    torch.dropout: {1: "p", 2: "train"},
    functional.multi_head_attention_forward: {10: "dropout_p", 13: "training"},
    functional.scaled_dot_product_attention: {4: "dropout_p"},
}


def at_rate(
    choose: Callable[[float, bool], float], func: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The same arguments, with any dropout turned on at the rate `choose(rate, was_on)`."""
    if func not in _PLACES:
        return args, kwargs
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    rate, *flags = (place if place in given else word for place, word in _PLACES[func].items())
    given[rate] = choose(float(given.get(rate, 0)), all(given.get(flag, True) for flag in flags))
    given |= dict.fromkeys(flags, True)
    return [given.pop(place) for place in range(len(args))], given


def as_always_on(rate: float) -> float:
    """The float32 just below it, by which the export shows a dropout that ignores the mode."""
    return float(numpy.nextafter(numpy.float32(rate), numpy.float32(0)))
