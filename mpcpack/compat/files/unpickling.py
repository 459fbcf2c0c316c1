"""Which names a pickle from a file or from another party may refer to."""

import dataclasses
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import wraps
from typing import Any

import crypten
import torch
from crypten.common.serial import RestrictedUnpickler
from crypten.encoder import FixedPointEncoder
from crypten.gradients import AutogradContext, AutogradFunction
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor
from torch.serialization import get_unsafe_globals_in_checkpoint

from mpcpack._moved import current_name
from mpcpack.compat.files import old_checkpoints


def full_name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


_SHARE_CLASSES = (
    crypten.mpc.MPCTensor,
    ArithmeticSharedTensor,
    BinarySharedTensor,
    FixedPointEncoder,
    AutogradContext,
    crypten.mpc.ptype,
)
_VALUE_CLASSES = (complex, frozenset, range, slice, torch.device)
_KNOWN: dict[str, Any] = {full_name(kind): kind for kind in (*_SHARE_CLASSES, *_VALUE_CLASSES)}
# Every module that torch saved before 1.3 calls this, which has since returned nothing.
_KNOWN["torch.nn.backends.thnn._get_thnn_function_backend"] = lambda: None
# Transformer layers keep their activation as a function.
_KNOWN_FUNCTIONS = {"torch._C._nn.gelu", "torch.nn.functional.gelu", "torch.nn.functional.relu"}


def registered_classes() -> dict[str, Any]:
    """CrypTen's own list, with what the program has given to `register_safe_class`."""
    return vars(RestrictedUnpickler)["_RestrictedUnpickler__SAFE_CLASSES"]


def _already_loaded(name: str) -> Any:
    """The object of this dotted name. A pickle may make only mpcpack's own layers load."""
    module, _, attribute = name.rpartition(".")
    if module.startswith("mpcpack.models."):
        with suppress(ImportError):
            importlib.import_module(module)
    return getattr(sys.modules.get(module), "__dict__", {}).get(attribute)


def _is_stock_class(value: Any) -> bool:
    if not isinstance(value, type):
        return False
    if issubclass(value, torch.nn.Module):
        return value.__module__.startswith("torch.nn.modules.")
    if value.__module__ == "mpcpack.models.program":  # the records of a converted model's steps
        return dataclasses.is_dataclass(value)
    is_cryptens = issubclass(value, crypten.nn.Module | AutogradFunction)
    return is_cryptens and value.__module__.startswith(("crypten.", "mpcpack."))


def harmless(name: str) -> Any:
    """What the name stands for, if that is a value type, a share or a stock layer; else None."""
    if name in _KNOWN:
        return _KNOWN[name]
    value = _already_loaded(name)
    is_harmless = name in _KNOWN_FUNCTIONS or isinstance(value, torch.dtype)
    return value if is_harmless or _is_stock_class(value) else None


def find_class(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def find(self: Any, module: str, name: str) -> Any:
        try:
            return original(self, module, name)
        except ValueError as refusal:
            if (value := harmless(f"{module}.{name}")) is not None:
                return value
            raise ValueError(
                f"{refusal}. If it is a class that you trust, call "
                f"crypten.common.serial.register_safe_class({name}) on the receiving party, or "
                "pass it to load_from_party as model_class."
            ) from None

    return find


def _own_model_class(name: str) -> type | None:
    """A model class of the running program whose instances can be filled in without its code."""
    kind = _already_loaded(name)
    if not (isinstance(kind, type) and issubclass(kind, torch.nn.Module | crypten.nn.Module)):
        return None
    restores_with = getattr(getattr(kind, "__setstate__", None), "__module__", None)
    if restores_with is not None and not restores_with.startswith("torch.nn.modules."):
        return None
    return None if kind.__module__.startswith("torch.") else kind


def _without_constructor(kind: type) -> type:
    """Stands in for a class, so that a file can make an instance but cannot call `__init__`."""
    return type(kind.__name__, (), {"__new__": lambda *_: object.__new__(kind)})


def _name_of(file: Any) -> str:
    return str(file if isinstance(file, str | os.PathLike) else getattr(file, "name", "The file"))


def _not_torchs(name: str) -> pickle.UnpicklingError:
    return pickle.UnpicklingError(
        f"{name} is not a torch file: neither torch.save nor crypten.save wrote it, or it is "
        "damaged. To read another format, pass a function that makes a tensor of it, as in\n"
        '    load_closure=lambda file: torch.from_numpy(numpy.loadtxt(file, delimiter=","))'
    )


def _allowing(names: Iterable[str], source: str) -> AbstractContextManager[Any]:
    allowed: list[Any] = []
    refused = []
    for name in names:
        if (value := registered_classes().get(current_name(name)) or harmless(name)) is not None:
            allowed.append((value, name))
        elif kind := _own_model_class(name):
            # torch fills in only instances of listed classes; no pickle can spell a newline.
            allowed += [(_without_constructor(kind), name), (kind, f"{name}\n")]
        else:
            refused.append(name)
    if refused:
        raise pickle.UnpicklingError(
            f"{source} was not loaded, because it refers to "
            f"{', '.join(sorted(refused))}. Define or import the model's classes first, and give "
            "any other class that you trust to crypten.common.serial.register_safe_class. "
            "allow_pickle=True loads anything, and lets the file run any code."
        )
    return torch.serialization.safe_globals(allowed)


def load(file: Any, *, allow_pickle: bool = False, **options: Any) -> Any:
    """`torch.load` for tensors, shares and models, under torch's `weights_only` unpickler."""
    if allow_pickle or options.get("weights_only") is False:
        return torch.load(file, **{**options, "weights_only": False})
    source, is_path = _name_of(file), isinstance(file, str | os.PathLike)
    with open(file, "rb") if is_path else nullcontext(file) as stream:
        start = stream.tell()
        try:
            old = old_checkpoints.Checkpoint(stream) if old_checkpoints.is_old(stream) else None
            names = old.names if old else get_unsafe_globals_in_checkpoint(stream)
        except pickle.UnpicklingError as error:
            raise pickle.UnpicklingError(
                f"{source} cannot be read safely ({error}). It is damaged, or was saved with a "
                "pickle_protocol other than torch's default. allow_pickle=True reads any protocol, "
                "and lets the file run any code."
            ) from error
        except (ValueError, RuntimeError, EOFError) as error:
            if not (is_path and source.endswith(".safetensors")):  # a recent torch reads these
                raise _not_torchs(source) from error
            old, names = None, []
        with _allowing(names, source):
            if old:
                return old.load(**options)
            stream.seek(start)
            return torch.load(file, **{**options, "weights_only": True})
