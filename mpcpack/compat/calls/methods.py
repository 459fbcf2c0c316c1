"""The one way of a call of an MPCTensor's method, decided by its name and arguments.

    x.add(y) ──> an argument that only torch takes? ──> torch_ops.calls
             ──> does it only move elements?        ──> moves
             ──> in the native engine's table?      ──> torch_ops.methods
             ──> CrypTen's own method, with its gradient function

On the native engine the last are those that send nothing, or are written in other methods.
"""

import inspect
from functools import partial
from typing import Any

import crypten
import numpy as np
import torch
from crypten import CrypTensor, gradients
from crypten.common import functions
from crypten.gradients import FUNCTION_REGISTRY, BaseAutogradContext
from crypten.mpc import MPCTensor

from mpcpack.compat.autograd import views
from mpcpack.compat.autograd.graph import inherit
from mpcpack.compat.autograd.recording import is_needed, record
from mpcpack.compat.calls import moves, results, routes, writes
from mpcpack.compat.calls.torch_calls import has_secret, torchs_attribute, torchs_method
from mpcpack.compat.dtypes import from_numpy, promoted, set_dtype
from mpcpack.compat.fast.config import setting
from mpcpack.compat.handovers import torch_ops
from mpcpack.compat.patching import Method, Patch
from mpcpack.compat.tensors.engine import as_crypten, is_native

__tracebackhide__ = True
_ARITHMETIC = crypten.mpc.arithmetic
_STOCK = frozenset(FUNCTION_REGISTRY)
_NOT_OPERATIONS = {"__len__", "__setitem__", "cat", "dim", "nelement", "numel", "randn", "size"}
_NOT_OPERATIONS |= {"__rtruediv__", "_eix", "_max_pool2d_backward", "stack"}
# Their gradient follows from the methods that they are written in, and CrypTen's own is wrong.
_COMPOSED = ("polynomial",)

_calls = Patch("method-calls", "They ran CrypTen's protocols, and lost dtypes and writes.", "front")


def _cryptens(name: str, own: Method | None, *args: Any, **kwargs: Any) -> Any:
    function = None if name in _COMPOSED else FUNCTION_REGISTRY.get(name)
    if function is not None and is_needed(*args, *kwargs.values()):
        return as_crypten(record, name, function, args, kwargs)
    if own is not None:
        return as_crypten(own, *args, **kwargs)
    return as_crypten(function.forward, BaseAutogradContext(), *args, **kwargs)  # type: ignore[union-attr]


def _is_wrong(name: str, x: MPCTensor, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in routes.WRONG and routes.WRONG[name](x, *args, **kwargs):
        return True
    test = routes.WRONG_GRADIENT.get(name)
    return bool(test and is_needed(x, *args, *kwargs.values()) and test(x, *args, **kwargs))


def _front(name: str, own: Method | None) -> Method:
    for_torch, is_move = routes.FOR_TORCH.get(name), name in moves.NAMES
    in_torch = hasattr(torch.Tensor, name)
    is_validated = in_torch and name[0] != "_"
    finish = results.finisher(name)

    def method(x: MPCTensor, *args: Any, **kwargs: Any) -> Any:
        if is_validated and setting("debug", "validation_mode"):
            return _validated(x, name, partial(method, x), *args, **kwargs)
        is_arithmetic = x.ptype is _ARITHMETIC
        if not is_move and args and isinstance(args[0], np.ndarray | np.generic):
            args = from_numpy(args[0]), *args[1:]
        if in_torch and is_arithmetic:
            is_torchs = kwargs and not routes.TORCHS_KEYWORDS.isdisjoint(kwargs)
            is_torchs = is_torchs or torch.dtype in map(type, args)
            if is_torchs or (for_torch and for_torch(x, *args, **kwargs)):
                return _by_torch(name, x, args, kwargs)
        if is_move:
            return moves.move(name, x, *args, **kwargs)
        is_ours = is_arithmetic and (is_native() or _is_wrong(name, x, args, kwargs))
        native = is_ours and torch_ops.methods.TABLE.get(name)
        result = native(x, *args, **kwargs) if native else NotImplemented
        if result is NotImplemented:
            result = _cryptens(name, own, x, *args, **kwargs)
        return finish(result, x, args, kwargs) if is_arithmetic else result

    method.__name__, method.__doc__ = name, own and own.__doc__
    return method


def _by_torch(name: str, x: MPCTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    result = torchs_method(name, x, *args, **kwargs)
    if name == "__getitem__":
        items = args[0] if isinstance(args[0], tuple) else args
        if not any(isinstance(item, list) or getattr(item, "ndim", 0) for item in items):
            writes.remember_origin(result, x, args[0])
    return result


def _validated(x: MPCTensor, name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return crypten.debug.validate_correctness(x, method, name)(*args, **kwargs)
    finally:
        MPCTensor.__getattribute__ = _watched_look_up  # for the methods that a program replaces


def _watched_look_up(x: MPCTensor, name: str) -> Any:
    """In place only while it is needed, since it slows every attribute of every secret."""
    found = object.__getattribute__(x, name)
    if name in FUNCTION_REGISTRY and name not in _STOCK and inspect.ismethod(found):
        found = partial(_cryptens, name, found.__func__, x)
    if setting("debug", "validation_mode"):
        is_operation = name in FUNCTION_REGISTRY and name[0] != "_" and hasattr(torch.Tensor, name)
        return partial(_validated, x, name, found) if is_operation else found
    if len(FUNCTION_REGISTRY) == len(_STOCK):
        MPCTensor.__getattribute__ = object.__getattribute__
    return found


@_calls.around(gradients, "register_function")
def _register_function(original: Method, name: str) -> Method:
    """A program's own gradient function may be that of a method which it adds to the class."""

    def register(function: type) -> type:
        original(name)(function)
        MPCTensor.__getattribute__ = _watched_look_up
        return function

    return register


def _missing(x: MPCTensor, name: str) -> Any:
    if name in FUNCTION_REGISTRY:
        return partial(_cryptens, name, None, x)
    stem = name.removesuffix("_")
    if stem != name and name[0] != "_" and not hasattr(torch.Tensor, name) and hasattr(x, stem):
        return partial(writes.in_place, stem, x)
    return torchs_attribute(x, name)


@_calls.around(MPCTensor, "cat", "stack")
def _join(original: Method, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    result = _cryptens(original.__name__, original, tensors, *args, **kwargs)
    return inherit(set_dtype(result, promoted(tensors)), tensors)


@_calls.around(crypten, "cat", "stack")
def _join_any(original: Method, tensors: Any, dim: int = 0) -> Any:
    """CrypTen's gave a lone tensor back uncopied, and ignored `dim` for plain ones."""
    name = original.__name__
    if isinstance(tensors, list) and all(map(torch.is_tensor, tensors)) and name == "cat":
        return torch.cat(tensors, dim)
    if isinstance(tensors, list) and tensors and {*map(type, tensors)} == {MPCTensor}:
        return vars(MPCTensor)[name](list(tensors), dim=dim)
    return original(tensors, dim)


@_calls.around(MPCTensor, "__setitem__")
def _set_item(original: Method, x: MPCTensor, index: Any, value: Any) -> None:
    if x.ptype is not _ARITHMETIC:
        original(x, index, value)
    elif has_secret(index):
        torchs_method("__setitem__", x, index, value)
    else:
        writes.write(x, index, value)


@_calls.around(MPCTensor, "copy_")
def _copy(original: Method, x: MPCTensor, other: Any, non_blocking: bool = False) -> MPCTensor:
    if x.ptype is _ARITHMETIC and getattr(other, "ptype", _ARITHMETIC) is _ARITHMETIC:
        writes.write(x, ..., other)
    else:
        original(x, other)
    return x


@_calls.around(MPCTensor, "to")
def _to(original: Method, x: MPCTensor, *args: Any, **kwargs: Any) -> Any:
    given = [*args, *kwargs.values()]
    if any(isinstance(each, torch.dtype | torch.Tensor | CrypTensor) for each in given):
        return torchs_method("to", x, *args, **kwargs)
    return original(x, *args, **kwargs)


@_calls.around(crypten.nn.Module, "update_parameters")
def _update(original: Method, model: crypten.nn.Module, *args: Any, **kwargs: Any) -> None:
    if model.encrypted and is_native():
        assert model.training, "module not in training mode"
        return torch_ops.optimizers.update_parameters(model, *args, **kwargs)
    return original(model, *args, **kwargs)


def _bound(function: Method, name: str) -> Method:
    def method(x: MPCTensor, *args: Any, **kwargs: Any) -> Any:
        return function(name, x, *args, **kwargs)

    return method


@_calls.runs
def _put_fronts() -> None:
    names = {name for module in functions.__all__ for name in getattr(functions, module).__all__}
    names |= {*_STOCK, *routes.WRONG_GRADIENT, *moves.NAMES, "_ltz", "_eqz_2PC"}
    for name in names - _NOT_OPERATIONS:
        setattr(MPCTensor, name, _front(name, inspect.getattr_static(MPCTensor, name, None)))
        if name in moves.IN_PLACE:
            setattr(MPCTensor, f"{name}_", _bound(moves.move_in_place, name))
        elif name[0] != "_" and name != "bernoulli":
            setattr(MPCTensor, f"{name}_", _bound(writes.in_place, name))


# A state dict of CrypTen's is a snapshot, as `detach` in its own code makes one.
_calls.around(crypten.nn.Module, "_save_to_state_dict")(as_crypten)
_calls.sets(MPCTensor, detach=moves.detach, data=property(writes.get_data, writes.set_data))
_calls.sets(MPCTensor, __getattribute__=object.__getattribute__, __getattr__=_missing)
# Code that walks over a tensor's attributes expects no other secret among them.
_calls.sets(MPCTensor, __dir__=lambda x: set(object.__dir__(x)) - {"data", *views.LINKS})
