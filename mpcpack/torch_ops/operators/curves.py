"""Smooth functions of one element. Most are written in terms of a few."""

import math

import crypten
import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.secret import curves, powers
from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.comparisons import floor, less, select
from mpcpack.secret.layout import broadcast, reshape, stack, unbroadcast
from mpcpack.secret.norms import length
from mpcpack.secret.values import Value, differentiable, is_secret
from mpcpack.torch_ops.registry import primitive, rule

for _name in ("cos", "erf", "sigmoid", "sin", "tanh"):
    primitive(_name)(getattr(curves, _name))
for _name in ("exp", "log", "rsqrt", "sqrt"):
    primitive(_name)(getattr(powers, _name))


@primitive("gelu")
def _gelu(x: Value, *, approximate: str = "none") -> Value:
    return curves.gelu(x) if approximate == "none" else curves.gelu_tanh(x)


@primitive("elu")
def _elu(x: Value, alpha: float = 1, scale: float = 1, rate: float = 1) -> Value:
    """Only the negative part meets the exponential, which a large x would overflow."""
    positive = mul(x, is_positive := less(0, x))
    negative = sub(x, positive) if rate == 1 else mul(sub(x, positive), rate)
    curved = sub(powers.decay(negative) if rate > 0 else powers.exp(negative), 1)
    y = select(is_positive, x, mul(curved, alpha))
    return y if scale == 1 else mul(y, scale)


rule("celu")(lambda x, alpha=1.0: torch.ops.aten.elu(x, alpha, 1, 1 / alpha))


@rule("softplus")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if beta == 1 and threshold == 20:
        return NotImplemented
    return torch.where(x * beta > threshold, x, functional.softplus(x * beta) / beta)


primitive("softplus")(lambda x, beta=1, threshold=20: curves.softplus(x))
rule("log_sigmoid")(lambda x: -functional.softplus(-x))
rule("logaddexp")(lambda a, b: torch.stack(torch.broadcast_tensors(a, b)).logsumexp(0))
rule("logaddexp2")(lambda a, b: torch.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2))
rule("exp2")(lambda x: (x * math.log(2)).exp())
rule("expm1")(lambda x: x.exp() - 1)
rule("log1p")(lambda x: (x + 1).log())
rule("log2")(lambda x: x.log() / math.log(2))
rule("log10")(lambda x: x.log() / math.log(10))
rule("xlogy")(lambda x, y: x * torch.as_tensor(y).log())
rule("special_xlog1py")(lambda x, y: x * torch.as_tensor(y).log1p())
rule("special_entr")(lambda x: -x * x.log())
rule("erfc")(lambda x: 1 - x.erf())
rule("sinh")(lambda x: (x.exp() - (-x).exp()) / 2)
rule("cosh")(lambda x: (x.exp() + (-x).exp()) / 2)
rule("acosh")(lambda x: (x + (x - 1).sqrt() * (x + 1).sqrt()).log())
rule("atanh")(lambda x: (x.log1p() - (-x).log1p()) / 2)
rule("asin")(lambda x: torch.atan2(x, (1 - x).sqrt() * (1 + x).sqrt()))
rule("acos")(lambda x: math.pi / 2 - x.asin())
rule("angle")(lambda x: torch.where(x < 0, math.pi, x * 0))


@rule("logit")
def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = x if eps is None else torch.where(x < eps, eps, x.clamp(max=1 - eps))
    return x.log() - (1 - x).log()


@rule("hypot")
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(torch.broadcast_tensors(a, b)), dim=0)


@rule("asinh")
def _asinh(x: Tensor) -> Tensor:
    direction = torch.where(x < 0, -1, 1)
    return (x * direction + torch.hypot(x * 1.0, torch.ones(()))).log() * direction


_TIMES_COTANGENT = curves.series("times_cotangent")
_ZOOM = 256


def _tan(x: Value) -> Value:
    """From the distance to the nearest pole, which is taken with extra digits."""
    pole = add(floor(mul(x, 1 / math.pi)), 0.5)
    distance = sub(mul(x, _ZOOM), mul(pole, _ZOOM * math.pi))
    return powers.divide(mul(_TIMES_COTANGENT(mul(distance, 1 / _ZOOM)), -_ZOOM), distance)


primitive("tan")(curves.curve(torch.tan, _tan, lambda _, y: add(mul(y, y), 1)))

_ARC = curves.series("atan")


def _angle(y: Value, x: Value) -> Value:
    """Folds the point into the first eighth of the circle, and unfolds its angle."""
    below, left = less(y, 0), less(x, 0)
    up, right = sub(1, mul(below, 2)), sub(1, mul(left, 2))
    rise, run = mul(y, up), mul(x, right)
    steep = less(run, rise)
    shorter = select(steep, run, rise)
    angle = _ARC(powers.divide(shorter, sub(add(rise, run), shorter)))
    angle = select(steep, sub(math.pi / 2, angle), angle)
    return mul(add(mul(angle, right), mul(left, math.pi)), up)


@primitive("atan2")
def _atan2(y: Value, x: Value) -> Value:
    y, x = (value if is_secret(value) else value.double() for value in (y, x))
    with crypten.no_grad():
        result = _angle(y, x)

    def over_squared_radius(side: Value) -> Value:
        both = [broadcast(value, result.shape) for value in (y, x)]
        radius = reshape(length(stack(both, -1)), result.shape)
        return powers.divide(powers.divide(side, radius), radius)

    return differentiable(
        result,
        (y, lambda grad: unbroadcast(mul(grad, over_squared_radius(x)), y.shape)),
        (x, lambda grad: unbroadcast(mul(grad, over_squared_radius(-y)), x.shape)),
    )


rule("atan")(lambda x: torch.atan2(x, torch.ones(())))

_STIRLING_SHIFT = 4  # from this far up, three terms of Stirling's series are enough


@rule("lgamma")
def _lgamma(x: Tensor) -> Tensor:
    reflected = x < 0
    positive = torch.where(reflected, 1 - x, x)
    z = positive + _STIRLING_SHIFT
    steps = (positive.unsqueeze(-1) + torch.arange(_STIRLING_SHIFT)).log().sum(-1)
    value = (z - 0.5) * z.log() - z + math.log(math.tau) / 2 + 1 / (12 * z) - steps
    sine = torch.where(reflected, (math.pi * x).sin().abs(), 1)
    return torch.where(reflected, math.log(math.pi) - sine.log() - value, value)
