"""Activation functions and dropout."""

from typing import Literal

import crypten
import numpy
import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.models.operators.registry import Context, operator
from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.comparisons import less
from mpcpack.secret.values import Value

operator("HardSwish")(lambda x: functional.hardswish(x))
operator("Mish")(lambda x: functional.mish(x))
operator("Relu")(lambda x: torch.relu(x))
operator("Sigmoid")(lambda x: torch.sigmoid(x))
operator("Softplus")(lambda x: functional.softplus(x))
operator("Softsign")(lambda x: functional.softsign(x))
operator("Tanh")(lambda x: torch.tanh(x))


@operator("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return functional.gelu(x, approximate=approximate)


@operator("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    """Unlike torch's, the slope broadcasts along any axis."""
    return add(positive := torch.relu(x), mul(sub(x, positive), slope))


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return functional.leaky_relu(x, alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return functional.threshold(x, alpha, 0)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return functional.elu(x, alpha)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return functional.celu(x, alpha)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return mul(functional.elu(x, alpha), gamma)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return functional.hardtanh(add(mul(x, alpha), beta), 0, 1)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return mul(x, torch.sigmoid(mul(x, alpha)))


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return add(mul(add(x, bias), less(x, -lambd)), mul(sub(x, bias), less(lambd, x)))


@operator("Softmax")
def softmax(x: Value, *, axis: int = -1) -> Value:
    return torch.softmax(x, axis)


@operator("LogSoftmax")
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    return torch.log_softmax(x, axis)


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
