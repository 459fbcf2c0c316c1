"""`crypten.load`, `crypten.load_from_party` and `load_state_dict`."""

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence, Set
from numbers import Integral, Number
from typing import Any

import crypten
import numpy as np
import torch
from crypten.common import serial

from mpcpack.compat.files import unpickling
from mpcpack.compat.patching import Method, Patch
from mpcpack.errors import RefusedElsewhere

_MOST_INTEGERS = 64  # more than any list of sizes

_load = Patch("load", "torch.load refuses what crypten.save wrote, unless it may run any code.")
_from_party = Patch("load-from-party", "It sent a model's buffers in the clear.")
_state = Patch("load-state-dict", "It skipped buffers, so a model lost its BatchNorm statistics.")


def _numbers(value: Any) -> Iterator[Any]:
    if isinstance(value, Sequence | Set | Mapping) and not isinstance(value, str):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers(item)
    elif isinstance(value, Number):
        yield value


def _refuse_listed_weights(owner: Any) -> None:
    """A single number is a setting, and so is whatever torch's layers declare as a constant."""
    for name, value in vars(owner).items():
        if isinstance(value, Number) or name in getattr(type(owner), "__constants__", ()):
            continue
        numbers = list(_numbers(value))
        if len(numbers) > _MOST_INTEGERS or not all(isinstance(n, Integral) for n in numbers):
            raise TypeError(
                f"{type(owner).__name__}.{name} holds numbers in a {type(value).__name__}, which "
                "every party would get in the clear. Keep them in a tensor, a parameter or a "
                "buffer. If they are public, set the attribute on each party after loading."
            )


class _OutlinePickler(pickle.Pickler):
    """Writes an object with only the shape and dtype of each tensor, wherever it is kept."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._numbers: dict[int, tuple[int, Any]] = {}  # holds each tensor, so no id is reused

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, torch.Tensor):
            number, _ = self._numbers.setdefault(id(value), (len(self._numbers), value))
            kind = "parameter" if isinstance(value, torch.nn.Parameter) else "tensor"
            return kind, number, tuple(value.shape), value.dtype, value.device, value.requires_grad
        if isinstance(value, np.ndarray):
            return "array", value.shape, value.dtype.str
        if isinstance(value, np.number | np.bool_):
            return "number", value.item()
        if isinstance(value, type) and issubclass(value, torch.nn.Module):
            # By name alone, because pickle turns down a class that was defined in a function.
            return "class", value.__module__, value.__qualname__
        if torch.is_storage(value):
            raise TypeError("A model that holds a bare torch storage cannot be sent without it.")
        if hasattr(value, "__dict__") and not isinstance(value, type):
            _refuse_listed_weights(value)
        return None


class _OutlineUnpickler(unpickling.PeerUnpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._tensors: dict[int, torch.Tensor] = {}

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case ("tensor" | "parameter" as kind, number, shape, dtype, device, requires_grad):
                if number not in self._tensors:
                    zeros = torch.zeros(shape, dtype=dtype, device=device)
                    zeros = torch.nn.Parameter(zeros, False) if kind == "parameter" else zeros
                    self._tensors[number] = zeros.requires_grad_(requires_grad)
                return self._tensors[number]
            case ("array", shape, dtype):
                return np.zeros(shape, dtype)
            case ("number", number):
                return number
            case ("class", module, name):
                return self.find_class(module, name)
        raise pickle.UnpicklingError("The source party did not send a tensor or a model.")


def _restricted(load_closure: Method) -> Method:
    return unpickling.load if load_closure is torch.load else load_closure


@_load.around(crypten, "load")
def _load_shares(original: Method, f: Any, load_closure: Method = torch.load, **kwargs: Any) -> Any:
    return original(f, _restricted(load_closure), **kwargs)


def _announce(value: Any, src: int) -> None:
    outline = b""  # tells the others that nothing follows
    try:
        if not isinstance(value, torch.Tensor | torch.nn.Module):
            raise TypeError(
                f"load_from_party takes a tensor or a torch.nn.Module, not {type(value)}"
            )
        _OutlinePickler(buffer := io.BytesIO()).dump(value)
        outline = buffer.getvalue()
    finally:
        crypten.communicator.get().broadcast_obj(outline, src)


def _receive(src: int) -> Any:
    outline = crypten.communicator.get().broadcast_obj(None, src)
    if not outline:
        raise RefusedElsewhere(
            f"Rank {src} loaded something that it cannot share. Its own error says why."
        )
    value = _OutlineUnpickler(io.BytesIO(outline)).load()
    if isinstance(value, torch.nn.Module) and any(part._backward_hooks for part in value.modules()):
        raise ValueError(f"The model from rank {src} has backward hooks; remove them there first")
    return value


@_from_party.around(crypten, "load_from_party")
def _load_at_source(
    original: Method,
    f: Any = None,
    preloaded: Any = None,
    encrypted: bool = False,
    model_class: type | None = None,
    src: int = 0,
    load_closure: Method = torch.load,
    **kwargs: Any,
) -> Any:
    communicator = crypten.communicator.get()
    is_source = communicator.get_rank() == src
    has_source = isinstance(src, int) and 0 <= src < communicator.get_world_size()
    if encrypted or not has_source or (is_source and (f is None) == (preloaded is None)):
        return original(f, preloaded, encrypted, model_class, src)  # raises CrypTen's error
    if model_class is not None:
        serial.register_safe_class(model_class)
    if is_source:
        value = preloaded if f is None else _restricted(load_closure)(f, **kwargs)
        _announce(value, src)
    else:
        value = _receive(src)
    if isinstance(value, torch.Tensor):
        value = crypten.cryptensor(value, src=src)
    value.src = src
    return value


@_state.around(crypten.nn.Module, "_load_from_state_dict_crypten")
def _load_buffers(original: Method, self: Any, state_dict: Any, prefix: str, strict: bool) -> None:
    original(self, state_dict, prefix, strict)
    for name, buffer in list(self.named_buffers(recurse=False)):
        saved = state_dict.get(prefix + name)
        if saved is None:
            continue
        if crypten.is_encrypted_tensor(saved) != crypten.is_encrypted_tensor(buffer):
            raise ValueError(
                f"The buffer {prefix}{name} is encrypted in only one of the model and the "
                "state dict. Encrypt or decrypt the model first."
            )
        self.set_buffer(name, saved.detach().clone())
