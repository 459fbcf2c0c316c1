"""Reads what rank 0 asks of the default engine's dealer, which need not trust it."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from mpcpack.compat.products import PRODUCTS
from mpcpack.packing import unpack_values

MOST_REQUEST_BYTES = 1 << 16
MOST_ELEMENTS = 1 << 30  # in one mask or answer: 8 GiB
_MOST_DIMENSIONS = 64
_SHAPES_OF = {"additive": 2, "binary": 2, "square": 1, "wraps": 1, "B2A": 1}


class Request(NamedTuple):
    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    answer_bytes: int


@lru_cache(maxsize=1024)
def read_request(packed: bytes) -> Request:
    """Raises ValueError unless it is for one of CrypTen's five generators, of a bounded size."""
    match unpack_values(packed):
        case (str(function), str(), tuple(args), dict(kwargs)) if function in _SHAPES_OF:
            shapes, rest = args[: _SHAPES_OF[function]], args[_SHAPES_OF[function] :]
        case _:
            raise ValueError("Rank 0 asked the dealer for something that it does not do.")
    if function == "additive":
        options = (*rest, *kwargs.values())
        fits = rest and all(map(_is_option, options)) and rest[0] in PRODUCTS
    else:
        fits = not (rest or kwargs)
    if not (fits and len(shapes) == _SHAPES_OF[function] and all(map(_is_shape, shapes))):
        raise ValueError(f"Rank 0 asked the dealer for {function} with arguments that do not fit.")
    for shape in shapes:
        _elements(shape)
    try:
        answer = _answer_shape(shapes, *(rest or ["mul"]), **kwargs)
    except RuntimeError:  # the product itself will fail likewise, at the user's line
        answer = (0,)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"Rank 0 asked the dealer for a product that cannot be: {error}") from None
    return Request(function, args, kwargs, 8 * _elements(answer))


def _is_shape(value: Any) -> bool:
    return (
        isinstance(value, tuple | list)
        and len(value) <= _MOST_DIMENSIONS
        and all(type(size) is int and size >= 0 for size in value)
    )


def _is_option(value: Any) -> bool:
    items = value if isinstance(value, tuple | list) else [value]
    return all(item is None or isinstance(item, int | str) for item in items)


def _elements(shape: Any) -> int:
    if math.prod(size or 1 for size in shape) > MOST_ELEMENTS:
        raise ValueError(
            f"The dealer makes at most {MOST_ELEMENTS:,} values at a time, and was asked for the "
            f"shape {list(shape)}. Split the operation."
        )
    return math.prod(shape)


def _answer_shape(
    shapes: tuple[Any, ...], op: str, /, *args: Any, **kwargs: Any
) -> tuple[int, ...]:
    """Without the work. torch's meta tensors would do, but take seconds to import."""
    left, right = tuple(shapes[0]), tuple(shapes[-1])
    if op.startswith("conv"):
        batch = left[:1] if len(left) == len(right) else ()
        nothing = torch.empty(0, *left[len(batch) :])
        return (*batch, *getattr(torch, op)(nothing, torch.empty(right), *args, **kwargs).shape[1:])
    if args or kwargs:
        raise TypeError(f"{op} takes no options")
    if op == "mul":
        return _broadcast(left, right)
    columns = right[-1:] if len(right) > 1 else ()
    return (*_broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns)


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    return torch.broadcast_tensors(*(torch.empty(()).expand(shape) for shape in shapes))[0].shape
