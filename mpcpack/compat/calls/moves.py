"""Methods that only select, copy and reorder elements: the same call on the share, on any engine.

So a result is a view just where torch's is, and is laid out alike. They have one gradient: the same
call on a tensor of positions tells where each element came from.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from crypten.mpc import MPCTensor

from mpcpack.compat.autograd import views
from mpcpack.compat.autograd.graph import attach, inherit, is_computed, is_recording, locally
from mpcpack.compat.dtypes import label_of, set_dtype
from mpcpack.compat.fast.shares import wrapped
from mpcpack.compat.tensors.engine import in_cryptens_code
from mpcpack.compat.tensors.operations import take_along

_RESHAPES = frozenset(
    "clone contiguous flatten ravel reshape squeeze unflatten unsqueeze view".split()
)
NAMES = _RESHAPES | frozenset(
    """__getitem__ chunk diagonal expand flip gather index_select movedim narrow permute repeat roll
    select split swapaxes swapdims t take transpose unbind unfold""".split()
)
# These change the shape in place, and no value.
IN_PLACE = ("squeeze", "swapaxes", "swapdims", "t", "transpose", "unsqueeze")


def _call(name: str, args: Any, kwargs: dict[str, Any], tensor: Any) -> Any:
    if name == "take":
        return take_along(tensor, *args, **kwargs)
    return getattr(tensor, name)(*args, **kwargs)


def _frozen(value: Any) -> Any:
    """An index that the caller may go on to change."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) in (list, tuple):
        return type(value)(map(_frozen, value))
    if type(value) is dict:
        return dict(zip(value, map(_frozen, value.values()), strict=True))
    return value.copy() if hasattr(value, "__array__") else value


def _gradient(
    call: Callable[..., Any] | None, shape: torch.Size, place: int | None, grad: MPCTensor
) -> MPCTensor:
    if call is None:
        return grad.reshape(shape)
    origins = call(views.positions(shape, grad.device))
    return views.sent_back(grad, origins if place is None else origins[place], shape)


def move(name: str, x: MPCTensor, *args: Any, **kwargs: Any) -> Any:
    inner, label = x._tensor, label_of(x)
    if name == "contiguous" and inner._tensor.is_contiguous(*args, **kwargs):
        return x
    if hasattr(inner, name):  # step checks know which of CrypTen's calls come to the same
        found = _call(name, args, kwargs, inner)
        is_single = not isinstance(found, tuple)
        parts = [wrapped(part, x.ptype) for part in ([found] if is_single else found)]
    else:
        call = partial(_call, name, args, kwargs)
        found = locally(name, lambda share, *_: call(share), x, *args, *kwargs.values())
        parts = [found] if (is_single := not isinstance(found, tuple)) else list(found)
    for part in parts:
        inherit(views.link(x, set_dtype(part, label)), (x,))
    if x.requires_grad and is_recording():
        again = None if name in _RESHAPES else partial(_call, name, *_frozen((args, kwargs)))
        for place, part in enumerate(parts):
            attach(
                part, name, (x, partial(_gradient, again, x.shape, None if is_single else place))
            )
    return parts[0] if is_single else tuple(parts)


def move_in_place(name: str, x: MPCTensor, *args: Any, **kwargs: Any) -> MPCTensor:
    if x.requires_grad and is_recording() and not is_computed(x):
        raise RuntimeError(f"A leaf that requires grad cannot be reshaped in place. Use {name}.")
    moved = move(name, x, *args, **kwargs)
    x._tensor, x.grad_fn = moved._tensor, moved.grad_fn or x.grad_fn
    return x


def detach(x: MPCTensor) -> MPCTensor:
    """The same memory, outside the graph."""
    if in_cryptens_code.get():  # where it makes a copy
        return set_dtype(wrapped(x._tensor.clone(), x.ptype), label_of(x))
    alias = set_dtype(wrapped(x._tensor.view(x.shape), x.ptype), label_of(x))
    alias._tensor._tensor = x._tensor._tensor[...]  # `view` may choose other strides
    return views.link(x, alias, detached=True)


def copy_with(x: MPCTensor, strides: tuple[int, ...] | None) -> MPCTensor:
    """A copy with these strides, or a contiguous one."""

    def copied(share: torch.Tensor) -> torch.Tensor:
        blank = share.new_empty(share.shape)
        return (blank.as_strided(share.shape, strides) if strides else blank).copy_(share)

    return attach(locally("clone", copied, x), "clone", (x, lambda grad: grad))
