"""Activation functions and dropout."""

from typing import Literal

import crypten
import numpy
import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.models.operators.registry import Context, operator, operators
from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.comparisons import less
from mpcpack.secret.values import Value

operators(
    Celu=lambda x, *, alpha=1.0: functional.celu(x, alpha),
    Elu=lambda x, *, alpha=1.0: functional.elu(x, alpha),
    HardSigmoid=lambda x, *, alpha=0.2, beta=0.5: functional.hardtanh(
        add(mul(x, alpha), beta), 0, 1
    ),
    HardSwish=lambda x: functional.hardswish(x),
    LeakyRelu=lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    LogSoftmax=lambda x, *, axis=-1: torch.log_softmax(x, axis),
    Mish=lambda x: functional.mish(x),
    # Unlike torch's, the slope broadcasts along any axis.
    PRelu=lambda x, slope: add(positive := torch.relu(x), mul(sub(x, positive), slope)),
    Relu=lambda x: torch.relu(x),
    Selu=lambda x, *, alpha=1.6732632, gamma=1.050701: mul(functional.elu(x, alpha), gamma),
    Sigmoid=lambda x: torch.sigmoid(x),
    Softmax=lambda x, *, axis=-1: torch.softmax(x, axis),
    Softplus=lambda x: functional.softplus(x),
    Softsign=lambda x: functional.softsign(x),
    Swish=lambda x, *, alpha=1.0: mul(x, torch.sigmoid(mul(x, alpha))),
    Tanh=lambda x: torch.tanh(x),
    ThresholdedRelu=lambda x, *, alpha=1.0: functional.threshold(x, alpha, 0),
)


@operator("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return functional.gelu(x, approximate=approximate)


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return add(mul(add(x, bias), less(x, -lambd)), mul(sub(x, bias), less(lambd, x)))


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
