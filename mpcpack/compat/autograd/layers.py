"""The layers of `crypten.nn`, and gradients that are mended in place to keep CrypTen's rounds."""

import math
from typing import Any

import torch
from crypten import gradients, nn
from crypten.common.functions import pooling
from crypten.gradients import FUNCTION_REGISTRY
from crypten.mpc import MPCTensor
from crypten.nn.module import _BatchNorm

from mpcpack.compat.autograd.graph import gradient_bits, needs_gradient
from mpcpack.compat.autograd.views import positions, sent_back
from mpcpack.compat.patching import Method, Patch
from mpcpack.compat.tensors.engine import is_native

_adaptive = Patch("adaptive-layers", "They refused a plain tensor, and misread `(None, b)`.")
_state = Patch("batchnorm-state", "Decrypted, it did not run; loaded, it kept its old variance.")
_formulas = Patch("gradient-formulas", "Those of mean, var and pad were wrong for some shapes.")
_gradients = Patch("layer-gradients", "Those of pooling, convolutions and BatchNorm were wrong.")


@_adaptive.instead((nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d), "forward")
def _adaptive_pool(self: Any, input_tensor: Any, output_size: Any = None) -> Any:
    """CrypTen's layers went round the tensor's method, and so round its repairs and torch's own."""
    size = self.output_size if output_size is None else output_size
    assert size is not None, f"{type(self).__name__} requires an output_size"
    size = size.long().tolist() if torch.is_tensor(size) else size
    owner = torch.nn.functional if torch.is_tensor(input_tensor) else type(input_tensor)
    kind = "avg" if isinstance(self, nn.AdaptiveAvgPool2d) else "max"
    return getattr(owner, f"adaptive_{kind}_pool2d")(input_tensor, size)


@_state.around(_BatchNorm, "_load_from_state_dict_crypten")
def _refresh_inverse(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if self.inv_var is not None:
        variance = self.running_var.add(self.eps)
        self.inv_var = variance.rsqrt() if torch.is_tensor(variance) else variance.inv_sqrt()


@_state.around(_BatchNorm, "encrypt")
def _encrypt_variance(original: Method, self: Any, mode: bool = True, src: int = 0) -> Any:
    """Pretrained variances reach below a unit, so on the native engine they get more bits."""
    plain = self.running_var
    original(self, mode, src)
    if mode and torch.is_tensor(plain) and hasattr(self.running_var, "encoder") and is_native():
        self.set_buffer("running_var", MPCTensor(plain, src=src, precision=gradient_bits()))
    if not (mode or self.inv_var is None or torch.is_tensor(self.inv_var)):
        self.inv_var = self.running_var.add(self.eps).rsqrt()
    return self


@_state.around(_BatchNorm, "forward")
def _normalize_plaintext(original: Method, self: Any, input: Any) -> Any:
    if self.encrypted or not torch.is_tensor(input):
        return original(self, input)
    state = self.running_mean, self.running_var, self.weight, self.bias
    return torch.nn.functional.batch_norm(input, *state, self.training, self.momentum, self.eps)


@_gradients.around(
    (gradients.AutogradAvgPool2D, gradients.AutogradConv1D, gradients.AutogradConv2D), "backward"
)
def _on_a_contiguous_gradient(original: Method, ctx: Any, gradient: Any) -> Any:
    """CrypTen takes views of it."""
    return original(ctx, gradient.reshape(-1).view(gradient.shape))


@_gradients.instead(gradients.AutogradMaxPool2D, "backward")
def _max_pool_backward(ctx: Any, gradient: Any) -> Any:
    """CrypTen's mixed up height and width, and needed a batch dimension."""
    shape, chosen, kernel_size, padding, stride, dilation, ceil_mode = ctx.saved_tensors
    options = {"padding": padding, "stride": stride, "dilation": dilation, "ceil_mode": ceil_mode}
    places = positions(shape, gradient.device)
    windows, _ = pooling._pool2d_reshape(places, kernel_size, pad_value=-1, **options)
    return sent_back(gradient.reshape(*gradient.size(), 1, 1).mul(chosen), windows, shape)


@_gradients.instead(nn.GlobalAveragePool, "forward")
def _global_average(self: Any, input: Any) -> Any:
    """CrypTen's began with a shallow copy, which has no gradient."""
    assert input.dim() > 2, "input needs to have more than two dimensions"
    return input.mean(tuple(range(2, input.dim())), keepdim=True)


@_gradients.around(gradients.AutogradBatchNorm, "forward")
def _batchnorm_forward(
    original: Method,
    ctx: Any,
    x: Any,
    weight: Any,
    bias: Any,
    running_mean: Any = None,
    running_var: Any = None,
    training: bool = False,
    eps: float = 1e-05,
    momentum: float = 0.1,
    inv_var: Any = None,
) -> Any:
    """The running variance followed the biased estimate, where torch's follows the unbiased."""
    mean, variance = running_mean, running_var
    if training:
        dims, count = [0, *range(2, x.dim())], x.nelement() // x.size(1)
        mean, variance, inv_var = x.mean(dims), x.var(dims, unbiased=False), None
        if running_mean is not None and running_var is not None:
            unbiased = momentum * count / max(count - 1, 1)
            running_var.set(running_var * (1.0 - momentum) + variance * unbiased)
            running_mean.set(running_mean * (1.0 - momentum) + mean * momentum)
    inner = gradients.AutogradContext()
    result = original(inner, x, weight, bias, mean, variance, False, eps, momentum, inv_var)
    ctx.save_multiple_for_backward([*inner.saved_tensors[:3], training])
    return result


@_formulas.instead(FUNCTION_REGISTRY["mean"], "backward")
def _mean_backward(ctx: Any, gradient: Any) -> Any:
    """CrypTen multiplied by 1 / n in fixed point, which is 0 from n = 65,537."""
    size, dim, keepdim = ctx.saved_tensors
    if not size:
        return gradient
    count = math.prod(size) // max(gradient.nelement(), 1)
    kept = gradient if keepdim or dim is None else gradient.unsqueeze(dim)
    return kept.expand(size).div(count or 1)


@_formulas.around(FUNCTION_REGISTRY["var"], "backward")
def _variance_backward(original: Method, ctx: Any, gradient: Any) -> Any:
    operand, mean, divisor, dim, _ = ctx.saved_tensors
    ctx.context = [operand, mean, divisor, dim, True]
    return original(ctx, gradient.reshape(mean.size()))


@_formulas.instead(FUNCTION_REGISTRY["pad"], "forward")
def _pad_forward(ctx: Any, tensor: Any, pad: Any, mode: Any = "constant", value: Any = 0) -> Any:
    if not isinstance(mode, str):  # under autograd, CrypTen has the value first
        mode, value = value or "constant", mode
    ctx.save_multiple_for_backward([list(pad), needs_gradient(value)])
    return tensor.pad(pad, mode=mode, value=value)


@_formulas.instead(FUNCTION_REGISTRY["pad"], "backward")
def _pad_backward(ctx: Any, gradient: Any) -> Any:
    pad, value_is_trained = ctx.saved_tensors
    inner = gradient.pad([-side for side in pad])
    return (inner, gradient.sum() - inner.sum()) if value_is_trained else inner
