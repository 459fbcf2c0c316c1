"""The base of all codecs, and how a user's own codec becomes a stage."""

import inspect
import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch

from mpcpack.errors import PackError
from mpcpack.packing.values import pack_document
from mpcpack.weights.chain import KIND, Receiver, decode, encode_stages
from mpcpack.weights.tree import FLOATS, Tree, dtype_name


class Codec:
    """An encode and decode pair over tensors, state dicts and batches of (features, labels).

    To write your own, subclass this and define either `encode_tensor` and `decode_tensor`, which
    see each floating-point tensor that is not a label, or `encode` and `decode`, which see all
    the data. If `__init__` takes arguments that decoding needs, return them from `settings`.
    """

    # A built-in stage's name in packed bytes.
    _stage = ""

    def encode(self, data: Any) -> Any:
        """Packed bytes that hold the encoded data and say how to decode it."""
        return pack_document(KIND, encode_stages(self._stages(), data))

    def decode(self, encoded: Any, *, key: Any = None) -> Any:
        """The data, in the structure and dtypes that it had. This codec supplies its own key."""
        return decode(encoded, key=[key, self])

    def encode_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define encode_tensor or encode.")

    def decode_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define decode_tensor or decode.")

    def settings(self) -> dict[str, Any] | None:
        """Keyword arguments that rebuild this codec for a receiver. They travel in the clear.

        None means that the receiver must bring an instance, as `key=`.
        """
        return None if inspect.signature(type(self)).parameters else {}

    def _stages(self) -> list["Codec"]:
        return [self if self._stage else OwnStage(self, whole=False)]

    def _encode(self, tree: Tree) -> Any:
        """Replaces tensors in `tree`, without writing to them. Returns notes for `_decode`."""
        raise NotImplementedError

    @staticmethod
    def _decode(tree: Tree, notes: Any, receiver: Receiver) -> None:
        """Puts back what `_encode` replaced, as far as that can be done."""


def stages_of(codec: Any) -> list[Codec]:
    """The flat chain that one codec stands for."""
    if isinstance(codec, type):
        raise TypeError(f"Expected a codec, not its class. Write {codec.__name__}().")
    if isinstance(codec, Codec) and type(codec).encode is Codec.encode:
        return codec._stages()
    if not all(callable(getattr(codec, method, None)) for method in ("encode", "decode")):
        raise TypeError(
            f"Expected a codec, such as mpcpack.weights.Zstd(), not {type(codec).__name__}."
        )
    return [OwnStage(codec, whole=True)]


class OwnStage(Codec):
    """A codec that the user wrote, as one stage of a chain."""

    _stage = "own"

    def __init__(self, codec: Any, *, whole: bool) -> None:
        self.codec = codec
        self._whole = whole

    def __repr__(self) -> str:
        return type(self.codec).__name__

    def _encode(self, tree: Tree) -> Any:
        notes: dict[str, Any] = {
            "class": _full_name(type(self.codec)),
            "settings": self.codec.settings() if isinstance(self.codec, Codec) else None,
            "dtypes": None,
        }
        # Copies keep the caller's tensors safe from a codec that works in place.
        if self._whole:
            tree.tensors = [tensor.clone() for tensor in tree.tensors]
            tree.take(self.codec.encode(tree.build()))
            tree.tensors = [tensor.detach() for tensor in tree.tensors]
            return notes
        notes["dtypes"] = {index: dtype_name(tree.tensors[index]) for index in tree.weights()}
        for index in notes["dtypes"]:
            encoded = self.codec.encode_tensor(tree.tensors[index].clone())
            if not isinstance(encoded, torch.Tensor):
                raise TypeError(
                    f"{self}.encode_tensor must return a tensor, not {type(encoded).__name__}. "
                    "To return something else, define encode and decode instead."
                )
            tree.tensors[index] = encoded.detach()
        return notes

    @staticmethod
    def _decode(tree: Tree, notes: Any, receiver: Receiver) -> None:
        codec = _find_own(notes["class"], notes["settings"], receiver)
        if type(codec).__module__.startswith("mpcpack."):
            # Its `decode` would start afresh, past the limits on stages and size.
            raise ValueError("a built-in codec is recorded as one of the user's own")
        if notes["dtypes"] is None:
            tree.take(codec.decode(tree.build()))
        for index, dtype in (notes["dtypes"] or {}).items():
            tree.tensors[index] = codec.decode_tensor(tree.tensors[index]).to(FLOATS[dtype])


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _subclasses(cls: type[Codec]) -> Iterator[type[Codec]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _find_own(name: str, settings: dict[str, Any] | None, receiver: Receiver) -> Any:
    """Looks among what the receiver brought or has defined. Packed bytes never cause an import."""
    short_name = name.rpartition(".")[2]
    brought = [key for key in receiver.keys if type(key).__name__ == short_name]
    if settings is None and brought:
        # Stages are undone last first, and a chain may hold one class twice.
        if len(brought) > 1:
            receiver.keys.pop(max(i for i, key in enumerate(receiver.keys) if key is brought[-1]))
        return brought[-1]
    if settings is None:
        raise PackError(
            f"These bytes need your own codec {name[:200]}, whose settings they do not record. "
            "Pass an instance as key=, or have the sender subclass Codec and define settings()."
        )
    for codec in brought:
        if isinstance(codec, Codec) and repr(codec.settings()) == repr(settings):
            return codec
    classes = [cls for cls in _subclasses(Codec) if _full_name(cls) == name]
    classes += [type(codec) for codec in brought]
    if not classes:
        raise PackError(
            f"These bytes need the codec {name[:200]}, which is not defined here. "
            "Import its module, or pass an instance as key=."
        )
    return classes[-1](**settings)


def _unwrapped(value: Any) -> Any:
    """A setting is often computed from the data, and so arrives as a tensor with no dimensions."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def positive_number(name: str, value: Any) -> float:
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}.")
    return float(value)


def whole_number(name: str, value: Any, low: int, high: float = math.inf) -> int:
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}.")
    if not low <= int(value) <= high:
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}, not {value}.")
    return int(value)
