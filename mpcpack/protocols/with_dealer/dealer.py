"""The dealer's side of the protocols, and the reader of the requests that it is sent."""

import json
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar, cast

import numpy as np

from mpcpack.compat.keystreams import Keystream, derive
from mpcpack.protocols.wide_ring import Wide, is_under
from mpcpack.wire.sites import is_library_file

Shape = int | Sequence[int]
Request = tuple[Any, ...]  # a recipe's name, and then sizes
Corrections = Iterator[np.ndarray]
Layout = tuple[bool, list[list[int]]]  # of the results of a user's function: is it one, and shapes
Combine = Callable[..., Any]  # as np.add, with `out`
Recipe = TypeVar("Recipe", bound=Callable[..., Corrections])

MOST_ELEMENTS = 1 << 30  # in one mask or answer: 8 GiB
_CHUNK = 1 << 14
_RECIPES: dict[str, Callable[..., Corrections]] = {}


def recipe(deal: Recipe) -> Recipe:
    _RECIPES[deal.__name__.removeprefix("deal_")] = deal
    return deal


def party_stream(key: bytes) -> Keystream:
    return Keystream(key, "native")


class Dealer:
    """Draws what each party draws, and so knows every mask.

    Every share of a dealt value but rank 0's is drawn too, so only rank 0 is sent anything.
    """

    def __init__(self, keys: Sequence[bytes]) -> None:
        self.keys = keys
        self.tuples: Any = None  # the server of CrypTen's, once one is asked for
        self._streams = list(map(party_stream, keys))
        self.private = Keystream(derive(keys[0], b"".join(keys).hex()), "dealer")  # no party's
        self.weight_masks: dict[int, Any] = {}

    def random(self, shape: Shape, combine: Combine = np.add) -> np.ndarray:
        """The value of which each party's `random` is a share."""
        return _combined(self._streams, shape, combine)

    def others(self, shape: Shape, combine: Combine = np.add) -> np.ndarray:
        """What the ranks from 1 up hold of the next value that is dealt."""
        return _combined(self._streams[1:], shape, combine)

    def wide_random(self, shape: Shape) -> Wide:
        """`random`, with the carries of its shares as the high word."""
        return _with_carries(self._streams, shape)

    def wide_others(self, shape: Shape) -> Wide:
        return _with_carries(self._streams[1:], shape)

    def correction(self, value: np.ndarray) -> np.ndarray:
        """Rank 0's additive share of the value."""
        others = self.others(value.shape)
        return np.subtract(value, others, out=others)

    def deal(self, request: Request) -> Corrections:
        try:
            yield from _RECIPES[request[0]](self, *request[1:])
        except Exception as error:  # NumPy and torch have checked the sizes, each in its way
            raise ValueError(f"The dealer cannot make {request!s:.120}: {error}") from None

    def answer(self, body: bytes) -> Corrections:
        return chain.from_iterable(map(self.deal, read_requests(body)))

    def run(self, call: "OwnCall") -> tuple[Layout | str, Corrections]:
        """A user's function. If it fails, nothing is dealt, and its traceback stands for shapes."""
        try:
            return call(self)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if not is_library_file(frame.filename)]
            return "".join(
                traceback.format_list(own) + traceback.format_exception_only(error)
            ), iter(())


OwnCall = Callable[[Dealer], tuple[Layout, Corrections]]


def _combined(streams: Sequence[Keystream], shape: Shape, combine: Combine) -> np.ndarray:
    require_size(shape)
    if not streams:
        return np.zeros(shape, np.int64)
    total = streams[0].draw(shape)
    for stream in streams[1:]:
        if total.size <= _CHUNK:
            combine(total, stream.draw(shape), out=total)
        else:
            stream.mix_into(total, cast(np.ufunc, combine))
    return total


def _with_carries(streams: Sequence[Keystream], shape: Shape) -> Wide:
    total = _combined(streams[:1], shape, np.add)
    carries = np.zeros(shape, np.int8)
    for stream in streams[1:]:
        for chunk in chunks(total.size):
            part, drawn = total.reshape(-1)[chunk], stream.draw(chunk.stop - chunk.start)
            carries.reshape(-1)[chunk] += is_under(np.add(part, drawn, out=part), drawn)
    return Wide(total, carries)


def chunks(count: int, size: int = _CHUNK) -> Iterator[slice]:
    """Pieces that stay in the cache."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def require_size(shape: Shape) -> None:
    if (shape if isinstance(shape, int) else math.prod(shape)) > MOST_ELEMENTS:
        raise ValueError(f"One operation takes at most {MOST_ELEMENTS:,} values, not {shape}.")


def _is_plain(value: Any, depth: int = 3) -> bool:
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and len(value) <= 64 and all(_is_plain(item, depth - 1) for item in items)
    if isinstance(value, int):
        return 0 <= value <= MOST_ELEMENTS
    return value is None or isinstance(value, str)


@lru_cache(maxsize=1024)
def read_requests(body: bytes) -> list[Request]:
    try:
        requests = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The request to the dealer is not JSON: {error}") from None
    for request in requests if isinstance(requests, list) else [None]:
        is_known = isinstance(request, list) and request and str(request[0]) in _RECIPES
        if not (is_known and _is_plain(request)):
            raise ValueError(f"The dealer was asked for {request!s:.80}, which it does not do.")
    return list(map(tuple, requests))
