"""Lets a function written for CrypTen run on torch's floats, exact functions and autograd."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, repeat
from operator import mul
from typing import Any

import crypten
import numpy as np
import torch
from crypten.common import functions
from crypten.gradients import BaseAutogradContext, get_grad_fn
from crypten.mpc import MPCTensor
from torch.nn import functional

from mpcpack.compat.calls.torch_calls import Extremes
from mpcpack.compat.patching import Method
from mpcpack.compat.stubs import Hook, observable, observing
from mpcpack.compat.tracing import DispatchMode
from mpcpack.models.graph import ConvertedModel
from mpcpack.numerics.comparison.captures import map_leaves
from mpcpack.torch_ops.coercion import coerce
from mpcpack.torch_ops.methods import TABLE

observable(ConvertedModel, "encrypt", "forward")

# CrypTen's names for a method's other operand, of which torch has its own.
_OPERANDS = "kernel", "other", "p", "target", "tensor", "value", "y"


def _one_hot(x: torch.Tensor, index: torch.Tensor, dim: int | None) -> torch.Tensor:
    if dim is None:
        return _one_hot(x.flatten(), index.reshape(1), 0).reshape(x.shape)
    return torch.zeros_like(x).scatter(dim, index, 1)


def _position(find: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def position(
        x: Any, dim: int | None = None, keepdim: bool = False, one_hot: bool = True
    ) -> Any:
        if one_hot:
            return _one_hot(x, find(x, dim, keepdim=True), dim)
        return find(x, dim, keepdim=keepdim and dim is not None)

    return position


def _extreme(extreme: Callable[..., Any], position: Callable[..., Any]) -> Callable[..., Any]:
    def both(x: Any, dim: int | None = None, keepdim: bool = False, one_hot: bool = True) -> Any:
        if dim is None:
            return extreme(x)
        if torch.is_tensor(dim):
            return extreme(x, dim)
        pair = extreme(x, dim, keepdim).values, position(x, dim, keepdim, one_hot)
        return Extremes(pair, dim, keepdim, one_hot)

    return both


def _loss(loss: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda x, target, skip_forward=False: loss(x, target.to(x.dtype))


def _rappor_loss(x: Any, target: Any, alpha: float, skip_forward: bool = False) -> Any:
    probability = x.sigmoid() * (2 * alpha - 1) + (1 - alpha) if alpha else x.sigmoid()
    return functional.binary_cross_entropy(probability, target.to(x.dtype))


def _max_pool2d(x: Any, kernel_size: Any, padding: Any = 0, stride: Any = None, **kw: Any) -> Any:
    return functional.max_pool2d(x, kernel_size, stride, padding, **kw)


def _take(x: Any, index: torch.Tensor, dimension: int | None = None) -> Any:
    if dimension is None or x.dim() == 0:
        return torch.take(x, index.long())
    return x[(*[slice(None)] * (dimension % x.dim()), index.long())]


def _counting(x: Any, y: Any, **options: Any) -> Any:
    return torch.add(x.long() if x.dtype is torch.bool else x, y, **options)


def _polynomial(x: Any, coeffs: Any, func: str = "mul") -> Any:
    return sum(map(mul, coeffs, accumulate(repeat(x), getattr(torch, func))))


def _plain_text(x: Any, dst: int | None = None) -> torch.Tensor:
    return x.detach().clone().as_subclass(torch.Tensor)


_argmax, _argmin = _position(torch.argmax), _position(torch.argmin)

# What CrypTen's tensors have and torch's lack, or mean differently.
_CRYPTEN_METHODS: dict[str, Callable[..., Any]] = {
    "_ltz": lambda x: x < 0,
    **dict.fromkeys(("add", "__add__"), _counting),
    "argmax": _argmax,
    "argmin": _argmin,
    "binary_cross_entropy": _loss(functional.binary_cross_entropy),
    "binary_cross_entropy_with_logits": _loss(functional.binary_cross_entropy_with_logits),
    **{name: TABLE[name] for name in TABLE if name.startswith(("batchnorm", "conv", "hardtanh"))},
    "cossin": lambda x: (x.cos(), x.sin()),
    "cross_entropy": _loss(functional.cross_entropy),
    "dot": lambda x, y, weights=None: (x * y * (1 if weights is None else weights)).sum(),
    "get_plain_text": _plain_text,
    "inv_sqrt": lambda x: x.rsqrt(),
    "log": lambda x, input_in_01=False: torch.log(x),
    "max": _extreme(torch.max, _argmax),
    "max_pool2d": _max_pool2d,
    "min": _extreme(torch.min, _argmin),
    "new": lambda x, *args, **kwargs: crypten.cryptensor(*args, **kwargs),
    "polynomial": _polynomial,
    "pos_pow": lambda x, p: x.pow(p),
    "rappor_loss": _rappor_loss,
    "reciprocal": lambda x, input_in_01=False: torch.reciprocal(x),
    "shallow_copy": lambda x: x.view_as(x),
    "take": _take,
    "where": lambda x, condition, y: torch.where(condition.bool(), x, y),
    "_feature_dropout": lambda x, p=0.5, training=True: torch.feature_dropout(x, p, training),
}


class Lenient(DispatchMode):
    """Lets tensors mix dtypes wherever secrets may."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
            return (x.round() if x.is_floating_point() > dtype.is_floating_point else x).to(dtype)

        args, kwargs = coerce(op, args, kwargs or {}, torch.is_tensor, cast)
        return op(*args, **kwargs)


class TorchFirst(torch.Tensor):
    """A torch tensor that also answers to those of CrypTen's methods that torch lacks."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            if function := _CRYPTEN_METHODS.get(name) or getattr(functional, name, None):
                return partial(function, self)
            if composite := get_grad_fn(name):
                return partial(composite.forward, BaseAutogradContext(), self)
            if name in functions.sampling.__all__:
                return partial(getattr(functions.sampling, name), self)
        raise AttributeError(f"a float tensor has no attribute {name!r}")

    @property
    def grad(self) -> Any:
        grad = torch.Tensor.grad.__get__(self)  # type: ignore[union-attr]
        return None if grad is None else grad.as_subclass(type(self))

    @grad.setter
    def grad(self, value: Any) -> None:
        torch.Tensor.grad.__set__(self, value)  # type: ignore[union-attr]


# Where both have a method, this one has CrypTen's.
FloatTensor: type[torch.Tensor] = type("FloatTensor", (TorchFirst,), dict(_CRYPTEN_METHODS))


def cryptens_method(name: str, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """What torch gives for a call of one of CrypTen's methods."""
    kwargs = {key: value for key, value in kwargs.items() if value is not None}
    if not kwargs.keys().isdisjoint(_OPERANDS):
        args += tuple(kwargs.pop(key) for key in ("p", "dim", "index", *_OPERANDS) if key in kwargs)
    if name == "binary_cross_entropy":  # rounding may have taken a probability past its bounds
        x, args = x.clamp(0, 1), (args[0].clamp(0, 1), *args[1:])
    return getattr(x.as_subclass(FloatTensor), name)(*args, **kwargs)


def _standing_in(kind: type[torch.Tensor], tensor: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    value, tensor = tensor, torch.as_tensor(tensor)
    if not isinstance(value, torch.Tensor | np.ndarray) and tensor.dtype is torch.float32:
        # Python's floats open as float64 where float32 would lose their digits.
        tensor = torch.as_tensor(
            value, dtype=torch.float64 if (tensor.abs() >= 2**16).any() else None
        )
    if requires_grad := kwargs.get("requires_grad", tensor.requires_grad):
        tensor = tensor if tensor.is_floating_point() else tensor.float()
    return tensor.detach().clone().as_subclass(kind).requires_grad_(requires_grad)


def _viewed_as(kind: type[torch.Tensor], tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.as_subclass(kind) if torch.is_tensor(leaf) else leaf, tree)


def _in_the_clear(kind: type[torch.Tensor], forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """A converted model computes exactly by itself, if its weights and inputs are torch's."""
    args, kwargs = _viewed_as(torch.Tensor, (args, kwargs))
    return _viewed_as(kind, forward(*args, **kwargs))


def _making(kind: type[torch.Tensor], new: Method, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Python skips `__init__` if `__new__` gives an object of another class."""
    return _standing_in(kind, *args, **kwargs) if args or kwargs else new(cls)


def _taking_plaintext(look_up: Method, module: Any, name: str) -> Any:
    return name == "SUPPORTS_PLAINTEXT_INPUTS" or look_up(module, name)


def _dropping_no_gradient(update: Method, model: Any, *args: Any, **kwargs: Any) -> None:
    update(model, *args, **({"grad_threshold": None} if len(args) < 2 else {}) | kwargs)


@contextmanager
def computing_in_floats(kind: type[torch.Tensor]) -> Iterator[None]:
    """Inside the block, whatever CrypTen is asked to encrypt becomes a float tensor."""
    hooks: list[Hook] = [
        (MPCTensor, "__new__", partial(_making, kind)),
        (crypten, "cat", lambda _, *args, **kw: torch.cat(*args, **kw)),
        (crypten, "stack", lambda _, *args, **kw: torch.stack(*args, **kw)),
        (crypten, "rand", lambda _, *size, **kw: torch.rand(*size).as_subclass(kind)),
        (crypten, "randn", lambda _, *size, **kw: torch.randn(*size).as_subclass(kind)),
        (crypten, "no_grad", lambda _: torch.no_grad()),
        (crypten.nn.Module, "__getattribute__", _taking_plaintext),
        (crypten.nn.Module, "update_parameters", _dropping_no_gradient),
        (ConvertedModel, "encrypt", lambda _, model, *args, **kw: model),
        (ConvertedModel, "forward", partial(_in_the_clear, kind)),
    ]
    with observing("plaintext", hooks), torch.enable_grad(), Lenient():
        yield
