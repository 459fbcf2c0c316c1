"""Hands torch's functions, and the methods and operators that CrypTen lacks, over to torch_ops."""

import inspect
import warnings
from functools import cache, partial
from operator import attrgetter
from types import GeneratorType
from typing import Any

import crypten
import torch
from crypten import CrypTensor
from crypten.mpc import MPCTensor
from torch.nn import utils

from mpcpack.compat.handovers import torch_ops
from mpcpack.compat.patching import Method, Patch, wrapping

__tracebackhide__ = True
_OPERATORS = frozenset(
    """__and__ __float__ __floordiv__ __iand__ __ifloordiv__ __imod__ __int__ __invert__ __ior__
    __ipow__ __ixor__ __lshift__ __mod__ __or__ __pos__ __pow__ __rand__ __rdiv__ __reversed__
    __rfloordiv__ __rmatmul__ __rmod__ __ror__ __rpow__ __rshift__ __rtruediv__ __rxor__
    __xor__""".split()
)
_PROPERTIES = frozenset(
    """H T imag is_cpu is_meta is_mkldnn is_mps is_nested is_quantized is_sparse itemsize layout
    mH mT nbytes real""".split()
)
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_cryptens_function = vars(CrypTensor)["__torch_function__"]

_calls = Patch("torch-calls", "Torch's functions, and most of its methods, refused a CrypTensor.")
_clipping = Patch("gradient-clipping", "clip_grad_norm_ and clip_grad_value_ refused CrypTensors.")
_adam = Patch("adam", "CrypTen's only optimizer was SGD.")


def torchs_method(name: str, secret: Any, /, *args: Any, **kwargs: Any) -> Any:
    return torch_ops.calls.call(
        getattr(torch.Tensor, name), (secret, *args), kwargs, f"Tensor.{name}"
    )


def _torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    joins_bits = func in (torch.cat, torch.stack) and args and _is_binary(args[0][0])
    if joins_bits or not issubclass(cls, MPCTensor):
        return _cryptens_function(cls, func, types, args, kwargs)
    if func is torch.detach:
        return [*args, *(kwargs or {}).values()][0].detach()
    if func in _INDEXING and isinstance(args[1], CrypTensor):
        # Torch took the secret for a list of indices on its way here, and is about to warn.
        warnings.filterwarnings("ignore", "Using a non-tuple sequence", UserWarning)
    return torch_ops.calls.call(func, args, kwargs or {})


def _is_binary(value: Any) -> bool:
    return isinstance(value, MPCTensor) and value.ptype == crypten.mpc.binary


def _operator(name: str) -> Method:
    def apply(self: Any, *others: Any) -> Any:
        if name in ("__rdiv__", "__rtruediv__"):  # torch's go through a reciprocal, and lose digits
            return torch_ops.calls.call(torch.div, (*others, self), {}, f"Tensor.{name}")
        if name == "__pow__" and isinstance(others[0], int) and others[0] < 0:
            self = self if self.dtype.is_floating_point else self.float()
        return torchs_method(name, self, *others)

    return apply


def torchs_attribute(self: Any, name: str) -> Any:
    if name in _PROPERTIES:
        return torch_ops.calls.call(_getter(name), (self,), {}, f"Tensor.{name}")
    if name.startswith("_") or not inspect.isroutine(getattr(torch.Tensor, name, None)):
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
    return partial(torchs_method, name, self)


_getter = cache(attrgetter)


def _requires_grad_(self: Any, requires_grad: bool = True) -> Any:
    if not requires_grad and self.grad_fn is not None:
        raise RuntimeError(
            "you can only change requires_grad flags of leaf variables. Use detach()."
        )
    self.requires_grad = requires_grad
    return self


def has_secret(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(has_secret, value))
    if isinstance(value, slice):
        return has_secret((value.start, value.stop, value.step))
    return isinstance(value, CrypTensor)


class Extremes(tuple[Any, Any]):
    """What CrypTen's max(dim) gives, by default values and a one-hot code, with torch's fields."""

    def __new__(cls, pair: Any, *args: Any, **kwargs: Any) -> "Extremes":
        return super().__new__(cls, pair)

    def __init__(self, pair: Any, dim: int, keepdim: bool = False, one_hot: bool = True) -> None:
        self._dim, self._keepdim, self._one_hot = dim, keepdim, one_hot

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(self),)

    @property
    def values(self) -> Any:
        return self[0]

    @property
    def indices(self) -> Any:
        return torch.argmax(self[1], self._dim, self._keepdim) if self._one_hot else self[1]


@_calls.instead(CrypTensor, "__bool__")
def _no_truth(self: Any) -> bool:
    raise RuntimeError(
        "Cannot evaluate CrypTensors to boolean values, because every party would see which way "
        "the program goes. Compute both cases and choose with torch.where(condition, a, b), or "
        "open the value with get_plain_text()."
    )


@_calls.around(crypten.nn.Linear, "forward")
def _refuse_plain_input(original: Method, self: Any, x: Any) -> Any:
    """CrypTen's layer relied on torch to refuse this, and its tests expect that."""
    if isinstance(x, torch.Tensor) and isinstance(self.weight, CrypTensor):
        raise NotImplementedError(
            "An encrypted Linear takes an encrypted input. Encrypt it, or if it is public, "
            "call torch.nn.functional.linear(x, layer.weight, layer.bias)."
        )
    return original(self, x)


_calls.sets(CrypTensor, __torch_function__=classmethod(_torch_function))  # or else torch warns
_calls.sets(CrypTensor, ndim=property(lambda self: self.dim()))
_calls.sets(CrypTensor, is_leaf=property(lambda self: self.grad_fn is None))
_calls.sets(MPCTensor, requires_grad_=_requires_grad_, **{n: _operator(n) for n in _OPERATORS})
_calls.sets(MPCTensor, is_contiguous=lambda self, **options: self.share.is_contiguous(**options))


def _clip(original: Method, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(parameters, torch.Tensor):
        return original(parameters, *args, **kwargs)
    listed = [parameters] if isinstance(parameters, CrypTensor) else list(parameters)
    if has_secret(listed):
        return getattr(torch_ops.optimizers, original.__name__)(listed, *args, **kwargs)
    is_generator = isinstance(parameters, GeneratorType)  # torch warns of an empty one
    return original((each for each in listed) if is_generator else listed, *args, **kwargs)


@_clipping.runs
def _clip_inside_no_grad() -> None:
    """Inside torch's wrapper, so that it holds for a name that is already imported."""
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        [cell] = getattr(utils, name).__closure__
        cell.cell_contents = wrapping(_clip, cell.cell_contents)


def _optimizer(name: str) -> Any:
    if name not in ("Adam", "AdamW"):
        raise AttributeError(f"module 'crypten.optim' has no attribute {name!r}")
    return getattr(torch_ops.optimizers, name)


_adam.sets(crypten.optim, __getattr__=_optimizer)
