"""Writes to a secret: `x[i] = y`, `copy_` and the methods in place. They reach all of its views.

A write keeps the target's fractional bits and, as in torch, casts to its dtype. A whole secret that
must hold a fraction gains bits, and its views with it.
"""

from typing import Any

import crypten
import torch
from crypten import CrypTensor
from crypten.encoder import FixedPointEncoder
from crypten.mpc import MPCTensor

from mpcpack.compat.autograd import graph, views
from mpcpack.compat.autograd.recording import is_needed
from mpcpack.compat.calls import moves
from mpcpack.compat.dtypes import dtype_of, label_of, promoted, set_dtype
from mpcpack.compat.tensors.encoding import as_tensor
from mpcpack.compat.tensors.engine import in_cryptens_code

_INFINITY = 2.0**30  # what stands for one beside a secret


def _bits(secret: MPCTensor) -> int:
    return secret._tensor.encoder._precision_bits


def _as_secret(value: Any, target: MPCTensor, dtype: torch.dtype | None) -> MPCTensor:
    """A plain value is shared as rank 0's secret, so only its type may decide the scale."""
    if isinstance(value, CrypTensor):
        return value if dtype in (None, dtype_of(value)) else value.to(dtype)
    if not isinstance(public := as_tensor(value), torch.Tensor):
        raise TypeError(f"Cannot write a {type(value).__name__} to a secret.")
    public = public.detach().to(dtype or public.dtype)
    if is_real := public.is_floating_point():
        public = torch.where(public.abs() >= 1e30, public.sign().double() * _INFINITY, public)
    bits = _bits(target) or (None if is_real else 0)
    secret = MPCTensor(public, device=target.device, precision=bits)
    return set_dtype(secret, float) if is_real else secret


def _refine(target: MPCTensor, bits: int) -> None:
    aliases = views.aliases_of(target)
    finer = graph.locally("rescale", torch.bitwise_left_shift, aliases[0], bits, bits=bits)
    aliases[0].share.copy_(finer.share)
    for alias in aliases:
        set_dtype(alias, label_of(alias)).encoder = finer.encoder


def remember_origin(part: MPCTensor, source: MPCTensor, index: Any) -> None:
    """For a part that is a view in torch, but a copy here since its index is secret."""
    watched = [source, *graph.tensors_in([index])]
    part._origin = source, index, [(tensor, graph.version_of(tensor)) for tensor in watched]


def write(target: MPCTensor, index: Any, value: Any, *, casts: bool = True) -> None:
    """Unless it `casts`, a target of integers takes on the dtype of a value that is not."""
    owner, is_cryptens = views.owner_of(target), in_cryptens_code.get()
    origin = vars(owner).get("_origin")
    if origin and any(graph.version_of(tensor) != version for tensor, version in origin[2]):
        raise NotImplementedError(
            "Cannot write to x[i], for a secret i, after x or i has changed: x would not follow. "
            "Write x[i] = ... instead, or work on x[i].clone()."
        )
    label, dtype = label_of(target), dtype_of(target)
    casts = casts and label is dtype and not (dtype.is_floating_point or is_cryptens)
    value = _as_secret(value, target, dtype if casts else None)
    inner, is_alone = value._tensor, len(views.aliases_of(target)) == 1
    if _bits(value) != _bits(target) and not (is_cryptens and is_alone and index is ...):
        if not _bits(target):
            _refine(target, _bits(value))
        inner = inner.encode(FixedPointEncoder(_bits(target)))
    if index is ... and value.dim() <= target.dim():
        target._tensor.copy_(inner)
    else:
        target._tensor[index] = inner
    if not (casts or torch.can_cast(dtype_of(value), dtype)):
        for alias in views.aliases_of(target):
            set_dtype(alias, promoted([target, value]))
    if graph.is_recording():
        views.record_write(target, index, value)
        graph.inherit(views.base_of(target), (value,))
    if origin:
        origin[0][origin[1]] = owner
        remember_origin(owner, *origin[:2])


def in_place(name: str, x: MPCTensor, *args: Any, **kwargs: Any) -> MPCTensor:
    """Computes `x.<name>(...)`, and writes that to x."""
    __tracebackhide__ = True
    operand = x
    if is_needed(x, *args, *kwargs.values()):
        if x.requires_grad and not graph.is_computed(x):
            raise RuntimeError(
                f"Autograd is not supported for in-place functions on a leaf that requires grad. "
                f"Call {name}_ under crypten.no_grad(), or use {name}."
            )

        def spared(value: Any) -> Any:
            """The gradient may need the values that are about to be overwritten."""
            is_affected = isinstance(value, CrypTensor) and views.overlap(value, x)
            return value.clone() if is_affected else value

        operand, args = x.clone(), tuple(map(spared, args))
        kwargs = {key: spared(value) for key, value in kwargs.items()}
    result = getattr(operand, name)(*args, **kwargs)
    if x.ptype is not crypten.mpc.arithmetic or result.ptype is not x.ptype:
        return x.copy_(result)
    if result.shape != x.shape:
        raise RuntimeError(
            f"{name}_ gives the shape {list(result.shape)}, which cannot be written to a tensor of "
            f"the shape {list(x.shape)}."
        )
    write(x, ..., result, casts=False)
    return x


def get_data(x: MPCTensor) -> Any:
    """The secret outside the graph, as in torch. To CrypTen's own code it is the share."""
    return x._tensor.data if in_cryptens_code.get() else moves.detach(x)


def set_data(x: MPCTensor, value: Any) -> None:
    if in_cryptens_code.get():
        x._tensor.data = value
        return
    if isinstance(value, torch.Tensor) and value.dtype is torch.int64:
        raise TypeError(
            "An int64 tensor could be a share or values. Assign a share to x.share, and values to "
            "x.data as crypten.cryptensor(values)."
        )
    alias = moves.detach(value if isinstance(value, CrypTensor) else MPCTensor(value))
    if 0 < _bits(x) < _bits(alias):  # a weight less a multiple of its gradient stays a weight
        alias._tensor = alias._tensor.encode(x.encoder)
    x._tensor, x.ptype = alias._tensor, alias.ptype
    views.link(alias, set_dtype(x, label_of(alias)), detached=True)
