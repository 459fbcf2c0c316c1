"""Rebuilds a value from a structure that nobody has vouched for."""

import struct
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any

from mpcpack import packing
from mpcpack.errors import PackError
from mpcpack.packing.container import MAX_DEPTH, MAX_RANGE_BITS, Container, Node, damaged, too_deep
from mpcpack.packing.memory import address_of
from mpcpack.packing.model_state import PendingModels

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAX_EQUAL_HASHES = 1000
_MIN_VIEW_BYTES = 1 << 16
_MAX_PINNED_RATIO = 1024


class Reader:
    """One value's trip back."""

    def __init__(
        self, container: Container, foreign: list[object], models: PendingModels, *, lend: bool
    ) -> None:
        self.take = container.take
        self._foreign = foreign
        self._models = models
        self._depth = 0
        self._seen: list[object] = []
        view = container.view
        self._lends = lend and not view.readonly
        self._min_view_bytes = max(_MIN_VIEW_BYTES, len(view) // _MAX_PINNED_RATIO)

    def value(self, node: Node) -> Any:
        if type(node) is not list:
            if type(node) is dict:
                raise damaged("the structure holds a JSON object")
            return node
        tag, *fields = node
        match tag:
            case "first":
                return self._first(*fields)
            case "again":
                return _item(self._seen, *fields)
            case "object":
                return _item(self._foreign, *fields)
            case "model":
                return self._models.match(self.value(*fields))
            case "list" | "tuple" | "set" | "frozenset":
                return _collect(tag, self.values(fields))
            case "numbers":
                collection, element, index = fields
                code: Any = {"int64": "q", "float64": "d"}[element]
                return _collect(collection, self.take(index).cast(code).tolist())
            case "dict":
                return dict(_pairs(self.values(fields)))
            case "ordereddict":
                return _ordered_dict(*self.values(fields))
            case "int":
                (digits,) = fields
                return int(digits, 16)
            case "float":
                return struct.unpack(">d", bytes.fromhex(*fields))[0]
            case "complex":
                real, imaginary = map(self.value, fields)
                return complex(real, imaginary)
            case "str":
                return str(self.take(*fields), "utf-8", "surrogatepass")
            case "bytes" | "bytearray":
                (source,) = fields
                data = bytes.fromhex(source) if type(source) is str else self.take(source)
                return bytes(data) if tag == "bytes" else bytearray(data)
            case "range" | "slice":
                return _steps(tag, *self.values(fields))
        if tag.startswith("torch."):
            return packing.tensors.READERS[tag](self, *fields)
        if tag.startswith("numpy."):
            return packing.arrays.READERS[tag](self, *fields)
        raise damaged(f"the structure has the unknown tag {tag[:40]!r}")

    def values(self, nodes: list[Node]) -> list[Any]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise too_deep()
        values = list(map(self.value, nodes))
        self._depth -= 1
        return values

    def may_view(self, data: memoryview, alignment: int) -> bool:
        """Whether a tensor may live in the caller's buffer, which it would then keep alive."""
        is_worthwhile = self._lends and len(data) >= self._min_view_bytes
        return is_worthwhile and address_of(data) % alignment == 0

    def _first(self, node: Node) -> Any:
        # Repeats of nested tuples would let a few bytes stand for an exponential hash.
        if not node[0].startswith(("torch.", "numpy.", "model", "object")):
            raise damaged("a plain value is marked for reuse")
        value = self.value(node)
        self._seen.append(value)
        return value


def _ordered_dict(metadata: Any, *items: Any) -> OrderedDict[Any, Any]:
    ordered = OrderedDict(_pairs(items))
    if metadata is not None:
        vars(ordered)["_metadata"] = metadata
    return ordered


def _steps(tag: str, start: Any, stop: Any, step: Any) -> range | slice:
    if tag == "slice":
        return slice(start, stop, step)
    if max(map(int.bit_length, (start, stop, step))) > MAX_RANGE_BITS:
        raise damaged("a range is too large")
    return range(start, stop, step)


def _item(items: list[object], index: object) -> object:
    if type(index) is not int or not 0 <= index < len(items):
        raise damaged("the structure refers to an object that is not there")
    return items[index]


def _collect(tag: str, items: list[Any]) -> Any:
    if tag in ("set", "frozenset"):
        _refuse_collisions(items)
    return items if tag == "list" else _COLLECTIONS[tag](items)


def _pairs(items: Sequence[Any]) -> "zip[tuple[Any, Any]]":
    keys = items[::2]
    _refuse_collisions(keys)
    return zip(keys, items[1::2], strict=True)


def _refuse_collisions(keys: Sequence[Any]) -> None:
    """Numbers hash predictably, and a table of keys with one hash takes quadratic time."""
    if len(keys) > _MAX_EQUAL_HASHES and max(Counter(map(hash, keys)).values()) > _MAX_EQUAL_HASHES:
        raise PackError(
            f"A packed dict or set has more than {_MAX_EQUAL_HASHES} keys with the same hash. "
            "Pack it as a list."
        )
