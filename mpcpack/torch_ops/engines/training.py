"""`crypten.nn`'s layers, losses and parameter update, for an engine that lists these hooks.

CrypTen writes each as one formula with a gradient of its own, and those lose digits: a
cross-entropy takes the logarithm of a softmax that was already rounded. Here a layer is torch's
function on the secret, which runs on `engine.functions`, and the gradient follows from that.
"""

from functools import partial
from typing import Any

import crypten
import torch
from torch.nn import functional

from mpcpack.compat.autograd import losses
from mpcpack.compat.patching import Method
from mpcpack.compat.stubs import Hook
from mpcpack.secret import comparisons, curves, norms, powers
from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.values import Value, is_secret


def _batchnorm(
    x: Value,
    weight: Value,
    bias: Value,
    running_mean: Value = None,
    running_var: Value = None,
    training: bool = False,
    eps: float = 1e-5,
    momentum: float = 0.1,
    inv_var: Value = None,
) -> Value:
    """`inv_var` only saves work, and is stale once the statistics were loaded or encrypted."""
    if training or not is_secret(running_var):
        return functional.batch_norm(
            x, running_mean, running_var, weight, bias, training, momentum, eps
        )
    if x.shape[1:2] != running_var.shape:
        raise RuntimeError(f"BatchNorm has {len(running_var)} channels, and got {list(x.shape)}.")
    unit, rest = running_var.encoder.scale, vars(running_var).get("rest", 0)
    in_units = add(add(mul(running_var, unit), rest), eps * unit)
    channels = -1, *[1] * (x.dim() - 2)
    scale = mul(powers.scaled_rsqrt(in_units, unit**0.5), weight).reshape(channels)
    return add(mul(sub(x, running_mean.reshape(channels)), scale), bias.reshape(channels))


def _keeping_small_variances(encrypt: Method) -> Method:
    """Pretrained variances reach below a unit, so the owner also shares what rounding drops.

    That rest is under a unit, and so does no more harm than rounding once the variance has changed.
    """

    def encrypt_layer(layer: Any, mode: bool = True, src: int = 0) -> Any:
        plain = layer.running_var
        encrypt(layer, mode, src)
        if is_secret(shared := layer.running_var) and not is_secret(plain):
            rest = (plain.detach().double() * shared.encoder.scale).frac()
            vars(shared)["rest"] = crypten.cryptensor(rest, src=src)
        return layer

    return encrypt_layer


def _cosine_similarity(x1: Value, x2: Value, dim: int = 1, eps: float | None = None) -> Value:
    if not x1.dim():
        x1, x2, dim = x1.unsqueeze(0), x2.unsqueeze(0), 0
    return functional.cosine_similarity(x1, x2, dim, 1e-8 if eps is None else eps)


def _with_logits(logit: Value, target: Value) -> Value:
    return sub(curves.softplus(logit), mul(logit, target))


def _of_each(original: Method) -> Method:
    def of_each(name: str, x: Value, target: Value) -> Value:
        is_logit = name == "BCEWithLogitsLoss"
        return _with_logits(x, target) if is_logit else original(name, x, target)

    return of_each


def _without_squaring(forward: Method) -> Method:
    def mean_squared_error(loss: Any, x: Value, y: Value) -> Value:
        if loss.reduction == "none" or not is_secret(x) or x.size() != y.size() or not x.numel():
            return forward(loss, x, y)
        divisor = x.numel() if loss.reduction == "mean" else 1
        return norms.mean_square(sub(x, y).reshape(-1), divisor).reshape(())

    return mean_squared_error


def _mean_loss(name: str, x: Value, target: Value, skip_forward: bool = False) -> Value:
    if skip_forward:  # the gradient alone is cheaper, and CrypTen's loses nothing
        return NotImplemented
    assert x.size() == target.size(), "input and target must have the same size"
    return losses.of_each(name, x, target).mean()


def _rappor_loss(x: Value, target: Value, alpha: float, skip_forward: bool = False) -> Value:
    if not alpha or skip_forward:
        return _mean_loss("BCEWithLogitsLoss", x, target, skip_forward)
    return _mean_loss("BCELoss", losses.flipped(x, alpha), target)


# CrypTen has these only as gradient functions. NotImplemented leaves a call to those.
FORMULAS: dict[str, Method] = {
    "batchnorm": _batchnorm,
    "binary_cross_entropy": partial(_mean_loss, "BCELoss"),
    "binary_cross_entropy_with_logits": partial(_mean_loss, "BCEWithLogitsLoss"),
    "cosine_similarity": _cosine_similarity,
    "cross_entropy": partial(_mean_loss, "CrossEntropyLoss"),
    "rappor_loss": _rappor_loss,
}


def _keeping_large_gradients(update: Method) -> Method:
    """CrypTen drops gradients from 100 up, since its failed truncations look like those."""

    def update_parameters(model: Any, learning_rate: Any, grad_threshold: Any = None) -> None:
        if not model.encrypted:
            update(model, learning_rate, grad_threshold)
            return
        assert model.training, "module not in training mode"
        with crypten.no_grad(), torch.no_grad():
            for parameter in model.parameters():
                if (grad := parameter.grad) is not None:
                    if grad_threshold is not None:
                        size = comparisons.absolute(grad)
                        grad = mul(grad, comparisons.less(size, grad_threshold))
                    parameter.sub_(grad.mul(learning_rate))

    return update_parameters


def hooks() -> list[Hook]:
    return [
        (losses, "of_each", _of_each),
        (crypten.nn.BatchNorm1d, "encrypt", _keeping_small_variances),
        (crypten.nn.MSELoss, "forward", _without_squaring),
        (crypten.nn.Module, "update_parameters", _keeping_large_gradients),
    ]
