"""Turns a value into a JSON structure and a list of payloads.

None, booleans and ordinary numbers and strings stand for themselves. Everything else is a
list that starts with a tag; docs/formats.md has the table.
"""

import math
import struct
import sys
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

from mpcpack.packing import model_state
from mpcpack.packing.container import (
    MAX_DEPTH,
    MAX_RANGE_BITS,
    Chunk,
    Payload,
    make_payload,
    too_deep,
)
from mpcpack.packing.encrypted import is_crypten_model, refuse_encrypted
from mpcpack.packing.nodes import Node

_MAX_INLINE_TEXT = 1024
_MAX_INLINE_BYTES = 32
_MIN_NUMBER_RUN = 64


class Writer:
    """One value's trip out. Objects with no native form collect in `foreign`."""

    def __init__(self, *, models_by_name: bool, attributes: bool) -> None:
        self.payloads: list[Payload] = []
        self.foreign: list[object] = []
        self._models_by_name = models_by_name
        self._attributes = attributes
        self._depth = 0
        # Holding each object keeps its id from being reused by a temporary.
        self._seen: dict[int, tuple[int, object]] = {}

    def node(self, value: Any) -> Node:
        write = _BUILTINS.get(type(value))
        return write(self, value) if write else self._once(value, Writer._library_value)

    def nodes(self, items: Iterable[object]) -> list[Node]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise too_deep()
        nodes = list(map(self.node, items))
        self._depth -= 1
        return nodes

    def payload(
        self, data: Chunk, element: str = "", shape: list[int] | None = None, alignment: int = 1
    ) -> int:
        self.payloads.append(make_payload(data, element, shape, alignment))
        return len(self.payloads) - 1

    def _once(self, value: object, write: Callable[["Writer", Any], Node]) -> Node:
        """Stores an object once, however often it appears."""
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        node = write(self, value)
        self._seen[id(value)] = (len(self._seen), value)
        return ["first", node]

    def _library_value(self, value: object) -> Node:
        refuse_encrypted(value)
        node = None
        library = str(type(value).__module__).partition(".")[0]
        if library == "torch" and "torch" in sys.modules:
            from mpcpack.packing import tensors

            if not (self._attributes and tensors.is_more_than_data(value)):
                node = tensors.write(self, value)
        elif library == "numpy":
            from mpcpack.packing import arrays

            node = arrays.write(self, value)
        elif self._models_by_name and is_crypten_model(value):
            node = ["model", self.node(model_state.state_of(value))]
        return node or self._foreign(value)

    def _foreign(self, value: object) -> Node:
        self.foreign.append(value)
        return ["object", len(self.foreign) - 1]

    def _itself(self, value: object) -> Node:
        return value

    def _int(self, value: int) -> Node:
        return value if value.bit_length() < 64 else ["int", format(value, "x")]

    def _float(self, value: float) -> Node:
        return value if math.isfinite(value) else ["float", struct.pack(">d", value).hex()]

    def _complex(self, value: complex) -> Node:
        return ["complex", self._float(value.real), self._float(value.imag)]

    def _str(self, value: str) -> Node:
        # JSON would fuse two adjacent surrogates into one character.
        if len(value) <= _MAX_INLINE_TEXT and (value.isascii() or not _has_surrogates(value)):
            return value
        return ["str", self.payload(value.encode("utf-8", "surrogatepass"))]

    def _bytes(self, value: bytes | bytearray) -> Node:
        inline = len(value) <= _MAX_INLINE_BYTES
        return [type(value).__name__, value.hex() if inline else self.payload(memoryview(value))]

    def _sequence(self, value: Collection[Any]) -> Node:
        tag = type(value).__name__
        if len(value) >= _MIN_NUMBER_RUN and self._depth < MAX_DEPTH:
            types = set(map(type, value))
            if types in ({int}, {float}):
                code, element = ("q", "int64") if int in types else ("d", "float64")
                with suppress(OverflowError):
                    data = memoryview(array(code, value)).cast("B")
                    return ["numbers", tag, element, self.payload(data, element, [len(value)])]
        return [tag, *self.nodes(value)]

    def _set(self, value: Collection[Any]) -> Node:
        # The order of strings in a set changes with the process; the packed bytes should not.
        if set(map(type, value)) in ({str}, {bytes}):
            return [type(value).__name__, *self.nodes(sorted(value))]
        return self._sequence(value)

    def _dict(self, value: dict[Any, Any]) -> Node:
        return ["dict", *self.nodes(chain.from_iterable(value.items()))]

    def _ordered_dict(self, value: OrderedDict[Any, Any]) -> Node:
        # A state dict keeps its layers' versions in this attribute, and CrypTen insists on it.
        attributes = vars(value)
        if attributes.keys() - {"_metadata"}:
            return self._once(value, Writer._foreign)
        items = chain([attributes.get("_metadata")], chain.from_iterable(value.items()))
        return ["ordereddict", *self.nodes(items)]

    def _steps(self, value: range | slice) -> Node:
        parts = (value.start, value.stop, value.step)
        if type(value) is range and max(map(int.bit_length, parts)) > MAX_RANGE_BITS:
            return self._once(value, Writer._foreign)
        return [type(value).__name__, *self.nodes(parts)]


def _has_surrogates(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


_BUILTINS: dict[type, Callable[[Writer, Any], Node]] = {
    type(None): Writer._itself,
    bool: Writer._itself,
    int: Writer._int,
    float: Writer._float,
    complex: Writer._complex,
    str: Writer._str,
    bytes: Writer._bytes,
    bytearray: Writer._bytes,
    list: Writer._sequence,
    tuple: Writer._sequence,
    set: Writer._set,
    frozenset: Writer._set,
    dict: Writer._dict,
    OrderedDict: Writer._ordered_dict,
    range: Writer._steps,
    slice: Writer._steps,
}
