"""Hands torch's functions, methods and operators on a CrypTensor over to the vocabulary.

A method that CrypTen has keeps its meaning. Only the calls of it that CrypTen cannot serve go on.
"""

import dis
import inspect
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from operator import attrgetter
from types import GeneratorType
from typing import Any

import crypten
import torch
from crypten import CrypTensor
from crypten.gradients import FUNCTION_REGISTRY
from crypten.mpc import MPCTensor

from mpcpack.compat import handovers
from mpcpack.compat.dtypes import dtype_of, set_dtype

Method = Callable[..., Any]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


OPERATORS = _names(
    """__and__ __float__ __floordiv__ __iand__ __ifloordiv__ __imod__ __int__ __invert__ __ior__
    __ipow__ __ixor__ __lshift__ __mod__ __or__ __pos__ __pow__ __rand__ __rdiv__ __reversed__
    __rfloordiv__ __rmatmul__ __rmod__ __ror__ __rpow__ __rshift__ __rtruediv__ __rxor__ __xor__"""
)
COMPARISONS = _names("eq ge gt le lt ne")
_GIVES_MASK = COMPARISONS | {f"__{name}__" for name in COMPARISONS}
_ENCODES_OPERAND = _GIVES_MASK | {"add", "sub"}
_PROPERTIES = _names(
    """H T imag is_cpu is_meta is_mkldnn is_mps is_nested is_quantized is_sparse itemsize layout
    mH mT nbytes real"""
)
# CrypTen makes an in-place method by copying a result over the values, which these do not change.
_NO_COPIES = _names("squeeze_ t_ transpose_ unsqueeze_")
_TAKES_INDEX = {
    "gather": 1,
    "index_add": 1,
    "index_select": 1,
    "scatter": 1,
    "scatter_add": 1,
    "take": 0,
}
_MOVES = _names(
    """__getitem__ clone detach expand flatten flip gather index_select narrow permute repeat
    reshape roll split squeeze t take transpose unbind unfold unsqueeze view"""
)
# Every operation reads these many times, and no look-up beneath ours changes them.
_STATE = _names("__class__ _tensor encoder grad_fn ptype requires_grad shape share")
_KEEPS_INTEGERS = _names("abs add cumsum mul neg sub sum")
_UNSERVED = (
    AssertionError,
    AttributeError,
    NotImplementedError,
    OverflowError,
    TypeError,
    ValueError,
)
_BEYOND_THE_RING = 2.0**44
_SUBSCRIPTS = {dis.opmap.get(name) for name in ("BINARY_OP", "BINARY_SUBSCR", "STORE_SUBSCR")}


@cache
def _vocabulary() -> Method:
    return handovers.target("call")


def _method(name: str, secret: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return _vocabulary()(getattr(torch.Tensor, name), (secret, *args), kwargs, f"Tensor.{name}")


def torch_function(original: Method) -> Any:
    """Torch warns unless this is a class method."""

    def dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        joins_bits = func in (torch.cat, torch.stack) and args and _is_binary(args[0][0])
        if joins_bits or not issubclass(cls, MPCTensor):
            return original(cls, func, types, args, kwargs)
        return _vocabulary()(func, args, kwargs or {})

    return classmethod(dispatch)


def _is_binary(value: Any) -> bool:
    return isinstance(value, MPCTensor) and value.ptype == crypten.mpc.binary


def operator(name: str) -> Method:
    def apply(self: Any, *others: Any) -> Any:
        __tracebackhide__ = True
        if name in ("__rdiv__", "__rtruediv__"):  # torch's go through a reciprocal, and lose digits
            return _vocabulary()(torch.div, (*others, self), {}, f"Tensor.{name}")
        return _method(name, self, *others)

    return apply


def missing_attribute(self: Any, name: str) -> Any:
    if name in _PROPERTIES:
        return _vocabulary()(_getter(name), (self,), {}, f"Tensor.{name}")
    if name.startswith("_") or not inspect.isroutine(getattr(torch.Tensor, name, None)):
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
    return partial(_method, name, self)


_getter = cache(attrgetter)


def dtype(self: Any) -> torch.dtype:
    return dtype_of(self) or torch.float32


def _requires_grad_(self: Any, requires_grad: bool = True) -> Any:
    if not requires_grad and self.grad_fn is not None:
        raise RuntimeError(
            "you can only change requires_grad flags of leaf variables. Use detach()."
        )
    self.requires_grad = requires_grad
    return self


def _has_secret(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_secret, value))
    if isinstance(value, slice):
        return _has_secret((value.start, value.stop, value.step))
    return isinstance(value, CrypTensor)


def _is_infinite(value: Any) -> bool:
    if issubclass(type(value), torch.Tensor) and value.is_floating_point() and value.numel():
        return any(_is_infinite(end.item()) for end in value.aminmax())
    return issubclass(type(value), float) and abs(value) >= _BEYOND_THE_RING


def _would_go_wrong(name: str, self: Any, args: Any, kwargs: Any) -> bool:
    """Whether CrypTen would give nonsense, mostly by taking a share for the value."""
    if name in _TAKES_INDEX:
        return _has_secret([*args[_TAKES_INDEX[name] :][:1], kwargs.get("index")])
    if name in ("__getitem__", "__setitem__", "pow"):
        return _has_secret(args[:1])
    if name in _ENCODES_OPERAND:
        return bool(args) and _is_infinite(args[0])
    if name == "prod" and not (self.dim() and self.numel()):
        return True
    if name == "to" and args and isinstance(args[0], torch.Tensor | CrypTensor):
        return True
    return "dtype" in kwargs or torch.dtype in map(type, args)


def _can_hold(own: torch.dtype, value: Any) -> bool:
    if isinstance(value, CrypTensor):
        return torch.can_cast(dtype(value), own)
    return torch.equal(public := torch.as_tensor(value), public.to(own))


def _with_dtype(name: str, self: Any, args: Any, result: Any) -> Any:
    if name in _GIVES_MASK:
        return set_dtype(result, torch.bool)
    if (own := dtype_of(self)) is None:
        return result
    if name == "copy_":
        set_dtype(self, own if dtype_of(args[0]) is own else None)
    elif name == "__setitem__":  # CrypTen stores the value as it is, where torch would cast it
        set_dtype(self, own if _can_hold(own, args[1]) else None)
    elif name in _MOVES:
        for part in result if isinstance(result, tuple) else [result]:
            set_dtype(part, own)
    elif name in _KEEPS_INTEGERS:
        others = [dtype_of(arg) if isinstance(arg, CrypTensor) else type(arg) for arg in args]
        if own is torch.bool and name == "mul" and others == [own]:
            set_dtype(result, own)
        elif {*others} <= {int, torch.long} and (own is not torch.bool or name.endswith("sum")):
            set_dtype(result, torch.long)
    return result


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


def _cryptens_or_torchs(name: str, self: Any, own: Method, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if _would_go_wrong(name, self, args, kwargs) and not _is_binary(self):
        return _method(name, self, *args, **kwargs)
    try:
        result = own(*args, **kwargs)
        if name in ("max", "min") and isinstance(result, tuple):
            return Extremes(result, *args, **kwargs)
        return _with_dtype(name, self, args, result)
    except _UNSERVED as error:
        if _is_binary(self) or crypten.cfg.debug.validation_mode:
            raise
        first = error
    try:
        return _method(name, self, *args, **kwargs)
    except NotImplementedError:
        raise
    except (RuntimeError, IndexError, *_UNSERVED):
        raise first from None


def attribute_lookup(original: Method) -> Method:
    methods = {
        name
        for name in dir(MPCTensor)
        if inspect.isroutine(inspect.getattr_static(MPCTensor, name))
    }
    shared = {name for name in {*methods, *FUNCTION_REGISTRY} if hasattr(torch.Tensor, name)}
    untouched = _names("backward cpu cuda detach_ dim nelement new numel size")
    shared = {name for name in shared - untouched if name[0] != "_" and name[-1] != "_"}
    special = frozenset({*shared, *_NO_COPIES, "copy_", "requires_grad_"})

    @wraps(original)
    def look_up(self: Any, name: str) -> Any:
        if name in _STATE:
            return object.__getattribute__(self, name)
        if name not in special:
            return original(self, name)
        if name == "requires_grad_":
            return partial(_requires_grad_, self)
        if name in _NO_COPIES:
            return partial(_method, name, self)
        return partial(_cryptens_or_torchs, name, self, original(self, name))

    return look_up


def shared_operator(name: str, original: Method) -> Method:
    @wraps(original)
    def apply(self: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        return _cryptens_or_torchs(name, self, partial(original, self), *args)

    return apply


def no_truth(self: Any) -> bool:
    raise RuntimeError(
        "Cannot evaluate CrypTensors to boolean values, because every party would see which way "
        "the program goes. Compute both cases and choose with torch.where(condition, a, b), or "
        "open the value with get_plain_text()."
    )


def length_unless_an_index(original: Method) -> Method:
    """Torch takes a short sequence in `tensor[secret]` for a tuple of indices, and warns."""

    @wraps(original)
    def length(self: Any) -> int:
        caller = sys._getframe(1)
        if caller.f_code.co_code[caller.f_lasti] in _SUBSCRIPTS:
            raise TypeError("a secret index is a tensor, not a sequence")
        return original(self)

    return length


def sharing_any_dtype(original: Method) -> Method:
    @wraps(original)
    def init(self: Any, tensor: Any, *args: Any, **kwargs: Any) -> None:
        given = tensor.dtype if isinstance(tensor, torch.Tensor) else None
        if given is torch.bool:
            original(self, tensor.long(), *args, **kwargs)
            set_dtype(self, given)
        else:
            original(self, tensor.float() if given is torch.bfloat16 else tensor, *args, **kwargs)

    return init


def refusing_plain_input(original: Method) -> Method:
    """CrypTen's layer relied on torch to refuse this, and its tests expect that."""

    @wraps(original)
    def forward(self: Any, x: Any) -> Any:
        if isinstance(x, torch.Tensor) and isinstance(self.weight, CrypTensor):
            raise NotImplementedError(
                "An encrypted Linear takes an encrypted input. Encrypt it, or if it is public, "
                "call torch.nn.functional.linear(x, layer.weight, layer.bias)."
            )
        return original(self, x)

    return forward


def clipping(name: str, original: Method) -> Method:
    def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(parameters, torch.Tensor):
            return original(parameters, *args, **kwargs)
        listed = [parameters] if isinstance(parameters, CrypTensor) else list(parameters)
        if _has_secret(listed):
            return handovers.target(name)(listed, *args, **kwargs)
        is_generator = isinstance(parameters, GeneratorType)  # torch warns of an empty one
        return original((each for each in listed) if is_generator else listed, *args, **kwargs)

    return clip
