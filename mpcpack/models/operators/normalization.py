"""Normalization layers. `stash_type` asks for sums in float32, and none here is any narrower."""

import math
from functools import partial
from typing import Literal

import crypten
import torch
from torch.nn import functional

from mpcpack.models.operators.registry import Context, operator, operators
from mpcpack.secret import layout
from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.publics import widened
from mpcpack.secret.scales import lift
from mpcpack.secret.values import Value, is_secret


def _per_channel(vector: Value, like: Value) -> Value:
    return layout.reshape(vector, (-1, *[1] * (like.dim() - 2)))


def _affine(x: Value, scale: Value, bias: Value) -> Value:
    return add(mul(x, _per_channel(scale, x)), _per_channel(bias, x))


@operator("LayerNormalization", outputs=3)
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    context: Context,
) -> tuple[Value, ...]:
    arguments = x, x.shape[axis:], None, None, epsilon
    if context.outputs > 1:
        y, *rest = torch.native_layer_norm(*arguments)
    else:
        y, rest = torch.layer_norm(*arguments), []
    return mul(y, scale) if bias is None else add(mul(y, scale), bias), *rest


@operator("mpcpack::UnitRms")
def unit_rms(x: Value, *, axes: list[int], epsilon: float) -> Value:
    """What fusing.py makes of a normalization that was exported in pieces."""
    gone = sorted(axis % x.dim() for axis in axes)
    order = [axis for axis in range(x.dim()) if axis not in gone] + gone
    moved = layout.permute(x, order)
    unit = torch.rms_norm(moved, moved.shape[-len(gone) :], None, epsilon)
    return layout.permute(unit, [order.index(axis) for axis in range(x.dim())])


@operator("GroupNormalization")
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    # Opset 18 scales each group, and opset 21 each channel.
    unit = torch.group_norm(x, num_groups or x.shape[1], eps=epsilon)
    rows = layout.reshape(unit, (len(x), len(scale), -1))
    return layout.reshape(_affine(rows, scale, bias), x.shape)


@operator("BatchNormalization", outputs=3)
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    running_mean: Value,
    running_var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
    frozen: bool = False,
    context: Context,
) -> tuple[Value, ...]:
    """Follows the model's mode if the model holds the running statistics.

    `frozen`, which is not ONNX's, is for a layer that uses those in training too.
    """
    holders, old = context.statistics, [running_mean, running_var]
    if holders:  # an earlier call of the same layer may have moved them
        old = [widened(holder.data) for holder in holders]
    if frozen or not (context.training if holders else training_mode):
        if holders and is_secret(old[1]):
            inverse = holders[1].inverse_std
        else:
            inverse = torch.rsqrt(add(old[1], epsilon))
        return _affine(sub(x, _per_channel(old[0], x)), mul(scale, inverse), bias), *old
    if math.isnan(momentum):
        raise ValueError(
            "a BatchNorm with momentum=None cannot be trained; give it one, or call model.eval()"
        )
    new = [layout.clone((lift(each) if is_secret(x) else each).detach()) for each in old]
    unit = functional.batch_norm(x, new[0], new[1], None, None, True, 1 - momentum, epsilon)
    with crypten.no_grad(), torch.no_grad():
        for holder, value in zip(holders, new, strict=False):
            holder.update(value)
    if context.outputs > 2:  # torch keeps the unbiased variance, and ONNX gives the biased one
        new[1] = torch.lerp(new[1], mul(old[1], momentum), x.shape[1] / x.numel())
    return _affine(unit, scale, bias), *new


@operator("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    return functional.normalize(x, p, axis, eps=1e-30)


@operator("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    """Torch centres a window of even size on the other side."""
    mirrored = functional.local_response_norm(torch.flip(x, [1]), size, alpha, beta, bias)
    return torch.flip(mirrored, [1])


operators(
    InstanceNormalization=partial(group_norm, num_groups=0, stash_type=1),
    RMSNormalization=lambda x, scale, *, axis=-1, epsilon=1e-5, stash_type=1: mul(
        torch.rms_norm(x, x.shape[axis:], None, epsilon), scale
    ),
)
