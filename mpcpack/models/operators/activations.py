"""Activation functions and dropout."""

from typing import Literal

import crypten
import numpy
import torch
from torch import Tensor

from mpcpack.models.operators.registry import Context, operator
from mpcpack.secret import curves, powers
from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.comparisons import absolute, clamp, less, relu, select
from mpcpack.secret.layout import move_axis
from mpcpack.secret.values import Value, is_secret

operator("Relu")(relu)
operator("Sigmoid")(curves.sigmoid)
operator("Softplus")(curves.softplus)
operator("Tanh")(curves.tanh)


@operator("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return curves.gelu(x) if approximate == "none" else curves.gelu_tanh(x)


@operator("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    positive = relu(x)
    return add(positive, mul(sub(x, positive), slope))


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return prelu(x, alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return mul(x, less(alpha, x))


def _exponential_unit(x: Value, alpha: float, rate: float = 1) -> Value:
    positive = relu(x)
    negative = mul(sub(x, positive), rate)
    decay = powers.decay(negative) if rate > 0 else powers.exp(negative)
    return select(less(0, x), x, mul(sub(decay, 1), alpha))


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return _exponential_unit(x, alpha)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return _exponential_unit(x, alpha, 1 / alpha)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return mul(_exponential_unit(x, alpha), gamma)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clamp(add(mul(x, alpha), beta), 0, 1)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return mul(x, hard_sigmoid(x, alpha=1 / 6))


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return mul(x, curves.sigmoid(mul(x, alpha)))


@operator("Mish")
def mish(x: Value) -> Value:
    return mul(x, curves.tanh(curves.softplus(x)))


@operator("Softsign")
def softsign(x: Value) -> Value:
    return powers.divide(x, add(absolute(x), 1))


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return add(mul(add(x, bias), less(x, -lambd)), mul(sub(x, bias), less(lambd, x)))


@operator("Softmax")
def softmax(x: Value, *, axis: int = -1) -> Value:
    return powers.softmax(x, axis)


@operator("LogSoftmax")
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    if not is_secret(x):
        return torch.log_softmax(x, axis)
    return sub(x, move_axis(powers.log_sum_exp(move_axis(x, axis, -1)), -1, axis))


@operator("Dropout", outputs=2)
def dropout(
    x: Value,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
    context: Context,
) -> tuple[Value, Tensor]:
    """Follows the model's mode, unless `training_mode` is an input of the model.

    The mask is public, as in CrypTen's own Dropout. A `seed` gives the same mask on every call.
    """
    dropped = 0.5 if ratio is None else float(ratio)
    if not (context.training if training_mode is None else training_mode) or dropped == 0:
        return x, torch.ones((), dtype=torch.bool).expand(x.shape)
    if seed is not None:
        draws = torch.as_tensor(numpy.random.RandomState(seed).uniform(size=tuple(x.shape)))
    elif context.encrypted:  # even for a public x, all parties must draw alike
        draws = torch.rand(x.shape, generator=crypten.generators["global"][torch.device("cpu")])
    else:
        draws = torch.rand(x.shape)
    kept = draws >= dropped
    return mul(x, kept / (1 - dropped) if dropped < 1 else kept), kept
