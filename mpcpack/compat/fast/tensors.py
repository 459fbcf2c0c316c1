"""The Python that runs around every operation on a CrypTensor."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from crypten.cryptensor import CrypTensor, _find_all_cryptensors
from crypten.gradients import FUNCTION_REGISTRY, AutogradContext
from crypten.mpc import MPCTensor

from mpcpack.compat.fast.config import setting

Method = Callable[..., Any]

_attribute = object.__getattribute__
_class_attributes = vars(CrypTensor)
# Validation mode passes over these, because torch's tensors have no attribute of the same name.
_STATE = frozenset({"_tensor", "ptype", "share", "encoder", "children", "ctx"})


@cache
def _is_direct(name: str) -> bool:
    """Whether CrypTen looks this name up as it stands, unless it has a gradient function."""
    in_place = name.endswith("_") and not name.endswith("__")
    return not in_place and name not in CrypTensor.PYTHON_BUILTIN


def getattribute(original: Method) -> Method:
    def without_gradients(tensor: Any, name: str) -> Any:
        try:
            return _attribute(tensor, name)
        except AttributeError:
            return original(tensor, name)

    def recording_if_needed(tensor: Any, name: str) -> Method:
        def call(*args: Any, **kwargs: Any) -> Any:
            operands = [tensor, *_find_all_cryptensors([*args, *kwargs.values()])]
            if any(_attribute(operand, "requires_grad") for operand in operands):
                record = _attribute(tensor, "_get_autograd_forward_function")
                return record(name, FUNCTION_REGISTRY[name], False)(*args, **kwargs)
            was_enabled = _class_attributes["AUTOGRAD_ENABLED"]
            CrypTensor.AUTOGRAD_ENABLED = False
            try:
                return without_gradients(tensor, name)(*args, **kwargs)
            finally:
                CrypTensor.AUTOGRAD_ENABLED = was_enabled

        return call

    @wraps(original)
    def look_up(self: Any, name: str) -> Any:
        if name in _STATE:
            return _attribute(self, name)
        if not _is_direct(name) or setting("debug", "validation_mode"):
            return original(self, name)
        if name not in FUNCTION_REGISTRY:
            return _attribute(self, name)
        if not _class_attributes["AUTOGRAD_ENABLED"]:
            return without_gradients(self, name)
        if not hasattr(FUNCTION_REGISTRY[name], "forward"):
            return original(self, name)
        return recording_if_needed(self, name)

    return look_up


def wrapped(inner: Any, ptype: Any) -> Any:
    """CrypTen gets a blank MPCTensor by encoding and sharing an empty list."""
    result = object.__new__(MPCTensor)
    _attribute(result, "__dict__").update(
        requires_grad=False,
        grad=None,
        grad_fn=None,
        grad_expected=0,
        grad_received=0,
        children=[],
        ctx=AutogradContext(),
        _tensor=inner,
        ptype=ptype,
    )
    return result


def clone(self: Any) -> Any:
    """Returns a copy with a share of its own."""
    return wrapped(self._tensor.clone(), self.ptype)


def shallow_copy(self: Any) -> Any:
    """Returns a copy that uses the same share."""
    return wrapped(self._tensor, self.ptype)


def encoder_init(original: Method) -> Method:
    @wraps(original)
    def init(self: Any, precision_bits: Any = None) -> None:
        bits = setting("encoder", "precision_bits") if precision_bits is None else precision_bits
        if type(bits) is int and bits >= 0:
            self.__dict__.update(_precision_bits=bits, _scale=1 << bits)
        else:
            original(self, precision_bits)

    return init


def has_dtype_among(original: Method) -> Method:
    @wraps(original)
    def has_dtype(tensor: Any, types: Any) -> bool:
        if type(tensor) is torch.Tensor:
            return tensor.dtype in types
        return type(tensor) not in (int, float) and original(tensor, types)

    return has_dtype
