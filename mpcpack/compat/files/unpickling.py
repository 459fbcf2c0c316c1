"""Which names a pickle from a file or from another party may refer to."""

import _compat_pickle
import dataclasses
import importlib
import io
import os
import pickle
import struct
import sys
from contextlib import nullcontext, suppress
from functools import partial
from types import SimpleNamespace
from typing import IO, Any

import crypten
import torch
from crypten.common import serial
from crypten.encoder import FixedPointEncoder
from crypten.gradients import AutogradContext, AutogradFunction
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor
from torch._weights_only_unpickler import _get_allowed_globals, _get_user_allowed_globals

from mpcpack.compat.files import old_checkpoints
from mpcpack.compat.files.checking import CheckedUnpickler, RefusedPickle
from mpcpack.compat.files.moved import current_name
from mpcpack.compat.patching import Patch
from mpcpack.errors import explaining

_SHARE_CLASSES = (
    crypten.mpc.MPCTensor,
    ArithmeticSharedTensor,
    BinarySharedTensor,
    FixedPointEncoder,
    AutogradContext,
    crypten.mpc.ptype,
)
_RESULTS = torch.return_types.all_return_types
_VALUE_CLASSES = (complex, frozenset, range, slice, tuple, torch.device, *_RESULTS)
_KNOWN: dict[str, Any] = {
    f"{kind.__module__}.{kind.__qualname__}": kind for kind in (*_SHARE_CLASSES, *_VALUE_CLASSES)
}
# Every module that torch saved before 1.3 calls this, which has since returned nothing.
_KNOWN["torch.nn.backends.thnn._get_thnn_function_backend"] = lambda: None
# Transformer layers keep their activation as a function.
_KNOWN_FUNCTIONS = {"torch._C._nn.gelu", "torch.nn.functional.gelu", "torch.nn.functional.relu"}

_peers = Patch("restricted-unpickler", "It refused dtypes and most layers, and checked no calls.")


def registered_classes() -> dict[str, Any]:
    """CrypTen's own list, with what the program has given to `register_safe_class`."""
    return vars(serial.RestrictedUnpickler)["_RestrictedUnpickler__SAFE_CLASSES"]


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


class PeerUnpickler(CheckedUnpickler):
    def admit(self, module: str, name: str) -> Any:
        dotted = f"{module}.{name}"
        if (value := registered_classes().get(dotted) or harmless(dotted)) is None:
            raise RefusedPickle(
                f"Deserialization is restricted for pickled module {dotted}. If it is a class that "
                f"you trust, call crypten.common.serial.register_safe_class({name}) on the "
                "receiving party, or pass it to load_from_party as model_class."
            )
        return value


_peers.sets(serial, _safe_legacy_load=partial(old_checkpoints.load, kind=PeerUnpickler))


@_peers.instead(serial, "restricted_loads")
def loads_from_peer(s: bytes) -> Any:
    value = PeerUnpickler(io.BytesIO(s)).load()
    if isinstance(value, torch.Tensor | torch.nn.Module):
        serial._check_hooks_are_valid(value, "_backward_hooks")
    return value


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


class _FileUnpickler(CheckedUnpickler):
    def admit(self, module: str, name: str) -> Any:
        in_python_3 = _compat_pickle.IMPORT_MAPPING.get(module, module), name
        in_python_3 = _compat_pickle.NAME_MAPPING.get((module, name), in_python_3)
        dotted = ".".join(current_name(*in_python_3))
        for known in _get_allowed_globals(), _get_user_allowed_globals(), registered_classes():
            if dotted in known:
                return known[dotted]
        if (value := harmless(dotted)) is not None:
            return value
        if kind := _own_model_class(dotted):
            return _without_constructor(self.named(kind))
        raise RefusedPickle(
            f"It refers to {dotted}. Define or import the model's classes first, and give any "
            "other class that you trust to crypten.common.serial.register_safe_class"
        )


class _TrustingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*current_name(module, name))


def _as_module(unpickler: type) -> SimpleNamespace:
    """What torch takes for its `pickle_module`."""

    def load(file: IO[bytes], **options: Any) -> Any:
        return unpickler(file, **options).load()

    return SimpleNamespace(__name__="pickle", Unpickler=unpickler, load=load)


def _load_checked(stream: IO[bytes], map_location: Any = None, **options: Any) -> Any:
    """Not by `torch.load`, which would run a TorchScript archive."""
    if old_checkpoints.is_old(stream):
        return old_checkpoints.load(stream, _FileUnpickler, map_location, **options)
    with explaining("", RuntimeError, pickle.UnpicklingError):
        archive = torch._C.PyTorchFileReader(stream)
    module = _as_module(_FileUnpickler)
    return torch.serialization._load(archive, map_location, module, encoding="utf-8")


def load(file: Any, *, allow_pickle: bool = False, **options: Any) -> Any:
    """`torch.load` for tensors, shares and models, which runs no code that the file names."""
    if options.pop("weights_only", None) is False or allow_pickle:
        options = {"pickle_module": _as_module(_TrustingUnpickler), **options}
        return torch.load(file, weights_only=False, **options)
    is_path = isinstance(file, str | os.PathLike)
    source = str(file if is_path else getattr(file, "name", "The file"))
    if is_path and source.endswith(".safetensors"):  # a recent torch reads these
        return torch.load(file, weights_only=True, **options)
    with open(file, "rb") if is_path else nullcontext(file) as stream:
        try:
            return _load_checked(stream, **options)
        except RefusedPickle as refusal:
            raise RefusedPickle(
                f"{source} was not loaded. {refusal}. allow_pickle=True loads anything, and lets "
                "the file run any code."
            ) from None
        except (pickle.UnpicklingError, EOFError, struct.error) as error:
            raise pickle.UnpicklingError(
                f"{source} is not a torch file: neither torch.save nor crypten.save wrote it, or "
                "it is damaged. To read another format, pass a function that makes a tensor:\n"
                '    load_closure=lambda file: torch.from_numpy(numpy.loadtxt(file, delimiter=","))'
            ) from error
