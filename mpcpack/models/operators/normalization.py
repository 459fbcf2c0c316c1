"""Normalization layers. `stash_type` asks for sums in float32, and none here is any narrower."""

import math
from typing import Literal

import crypten
import torch

from mpcpack.models.operators.registry import Context, Flag, operator
from mpcpack.secret import layout, powers
from mpcpack.secret.arithmetic import add, dot, mul, sub
from mpcpack.secret.comparisons import absolute
from mpcpack.secret.norms import standardize, unit_rms
from mpcpack.secret.values import Value, is_secret, widened


def _rows(x: Value, axis: int) -> Value:
    return layout.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))


def _per_channel(vector: Value, like: Value) -> Value:
    return vector.reshape(-1, *[1] * (like.dim() - 2))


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
) -> tuple[Value, Value, Value]:
    normalized, average = standardize(_rows(x, axis), epsilon)
    y = mul(normalized.values.reshape(x.shape), scale)
    shape = layout.reduced_shape(x.shape, range(x.dim())[axis:])
    statistics = layout.reshape(average, shape), layout.reshape(normalized.inverse_scale, shape)
    return y if bias is None else add(y, bias), *statistics


@operator("RMSNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return mul(unit_rms(_rows(x, axis), epsilon).values.reshape(x.shape), scale)


@operator("mpcpack::UnitRms")
def unit_rms_over(x: Value, *, axes: list[int], epsilon: float) -> Value:
    """What fusing.py makes of a normalization that was exported in pieces."""
    gone = sorted(axis % x.dim() for axis in axes)
    order = [axis for axis in range(x.dim()) if axis not in gone] + gone
    moved = layout.permute(x, order)
    unit = unit_rms(_rows(moved, -len(gone)), epsilon).values.reshape(moved.shape)
    return layout.permute(unit, [order.index(axis) for axis in range(x.dim())])


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    normalized, _ = standardize(_rows(x, 2), epsilon)
    return _affine(normalized.values, scale, bias).reshape(x.shape)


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
    normalized, _ = standardize(x.reshape(len(x), num_groups, -1), epsilon)
    # Opset 18 scales each group, and opset 21 each channel.
    return _affine(normalized.values.reshape(len(x), len(scale), -1), scale, bias).reshape(x.shape)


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
    training_mode: Flag = 0,
    frozen: Flag = 0,
    context: Context,
) -> tuple[Value, Value, Value]:
    """Follows the model's mode if the model holds the running statistics.

    `frozen`, which is not ONNX's, is for a layer that uses those in training too.
    """
    if context.statistics:  # an earlier call of the same layer may have moved them
        running_mean, running_var = (widened(holder.data) for holder in context.statistics)
    if frozen or not (context.training if context.statistics else training_mode):
        if context.statistics and is_secret(running_var):
            inverse_std = context.statistics[1].inverse_std
        else:
            inverse_std = powers.rsqrt(add(running_var, epsilon))
        centred = sub(x, _per_channel(running_mean, x))
        return _affine(centred, mul(scale, inverse_std), bias), running_mean, running_var

    channels_first = layout.move_axis(x, 1, 0)
    rows = _rows(channels_first, 1)
    normalized, average = standardize(rows, epsilon)
    y = _affine(
        layout.move_axis(normalized.values.reshape(channels_first.shape), 0, 1), scale, bias
    )
    if not context.statistics and context.outputs == 1:
        return y, None, None

    count = rows.shape[1]
    if context.statistics and count == 1:
        raise ValueError("training needs more than one value per channel; call model.eval()")
    if math.isnan(momentum):
        raise ValueError(
            "a BatchNorm with momentum=None cannot be trained; give it one, or call model.eval()"
        )
    with crypten.no_grad(), torch.no_grad():
        centred = sub(rows, average)
        # Torch keeps the unbiased variance, and ONNX's outputs are defined by the biased one.
        variance = mul(dot(centred, centred), 1 / (count - 1 if context.statistics else count))
        updated = [
            add(old, mul(sub(new.reshape(-1), old), 1 - momentum))
            for old, new in [(running_mean, average), (running_var, variance)]
        ]
        for holder, value in zip(context.statistics or (), updated, strict=False):
            holder.update(value)
    return y, updated[0], updated[1]


@operator("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    if not is_secret(x):
        return torch.nn.functional.normalize(x, p, axis, eps=1e-30)
    if p == 1:
        return powers.divide(x, layout.total(absolute(x), [axis]))
    unit = unit_rms(layout.move_axis(x, axis, -1), 0).values
    return layout.move_axis(mul(unit, x.shape[axis] ** -0.5), -1, axis)


@operator("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    near = torch.arange(x.shape[1])[:, None] + torch.arange(size) - (size - 1) // 2
    squares = layout.take_or_fill(mul(x, x), 1, near.masked_fill(near >= x.shape[1], -1))
    energy = add(mul(layout.total(squares, [2]).reshape(x.shape), alpha / size), bias)
    return mul(x, powers.power(energy, torch.tensor(-beta)))
