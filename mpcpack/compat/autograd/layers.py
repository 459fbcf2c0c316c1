"""The layers of `crypten.nn`, and their gradients."""

from functools import wraps
from typing import Any

import torch
from crypten import nn
from crypten.common.functions import pooling
from crypten.gradients import FUNCTION_REGISTRY, AutogradContext
from crypten.mpc import MPCTensor
from crypten.nn.module import _BatchNorm

from mpcpack.compat.autograd.graph import gradient_bits
from mpcpack.compat.autograd.views import positions, sent_back
from mpcpack.compat.patching import Method, repair, replace
from mpcpack.compat.tensors.engine import is_native


def _on_a_contiguous_gradient(original: Method) -> Method:
    """CrypTen takes views of it."""
    return wraps(original)(
        lambda ctx, gradient: original(ctx, gradient.reshape(-1).view(gradient.shape))
    )


def max_pool_backward(ctx: Any, gradient: Any) -> Any:
    """CrypTen's mixed up height and width, and needed a batch dimension."""
    shape, chosen, kernel_size, padding, stride, dilation, ceil_mode = ctx.saved_tensors
    options = {"padding": padding, "stride": stride, "dilation": dilation, "ceil_mode": ceil_mode}
    places = positions(shape, gradient.device)
    windows, _ = pooling._pool2d_reshape(places, kernel_size, pad_value=-1, **options)
    return sent_back(gradient.reshape(*gradient.size(), 1, 1).mul(chosen), windows, shape)


def global_average(self: Any, input: Any) -> Any:
    """CrypTen's began with a shallow copy, which has no gradient."""
    assert input.dim() > 2, "input needs to have more than two dimensions"
    return input.mean(tuple(range(2, input.dim())), keepdim=True)


def adaptive_pool(method: str) -> Method:
    """CrypTen's layers went round the tensor's method, and so round its repairs and torch's own."""

    def forward(self: Any, input_tensor: Any, output_size: Any = None) -> Any:
        size = self.output_size if output_size is None else output_size
        assert size is not None, f"{type(self).__name__} requires an output_size"
        size = size.long().tolist() if torch.is_tensor(size) else size
        owner = torch.nn.functional if torch.is_tensor(input_tensor) else type(input_tensor)
        return getattr(owner, method)(input_tensor, size)

    return forward


@repair
def adaptive_layers() -> None:
    """Adaptive pooling layers refused a plain tensor, and misread a size of `(None, b)`."""
    replace(nn.AdaptiveAvgPool2d, "forward", lambda _: adaptive_pool("adaptive_avg_pool2d"))
    replace(nn.AdaptiveMaxPool2d, "forward", lambda _: adaptive_pool("adaptive_max_pool2d"))


def refreshing_inverse(original: Method) -> Method:
    @wraps(original)
    def load(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.inv_var is not None:
            variance = self.running_var.add(self.eps)
            self.inv_var = variance.rsqrt() if torch.is_tensor(variance) else variance.inv_sqrt()

    return load


def _encrypting_variance(original: Method) -> Method:
    """Pretrained variances reach below a unit, so on the native engine they get more bits."""

    @wraps(original)
    def encrypt(self: Any, mode: bool = True, src: int = 0) -> Any:
        plain = self.running_var
        original(self, mode, src)
        if mode and torch.is_tensor(plain) and hasattr(self.running_var, "encoder") and is_native():
            self.set_buffer("running_var", MPCTensor(plain, src=src, precision=gradient_bits()))
        if not (mode or self.inv_var is None or torch.is_tensor(self.inv_var)):
            self.inv_var = self.running_var.add(self.eps).rsqrt()
        return self

    return encrypt


def _normalizing_plaintext(original: Method) -> Method:
    @wraps(original)
    def forward(self: Any, input: Any) -> Any:
        if self.encrypted or not torch.is_tensor(input):
            return original(self, input)
        state = self.running_mean, self.running_var, self.weight, self.bias
        return torch.nn.functional.batch_norm(input, *state, self.training, self.momentum, self.eps)

    return forward


@repair
def batchnorm_state() -> None:
    """A decrypted BatchNorm did not run, and a loaded one went on using its old variance."""
    replace(_BatchNorm, "encrypt", _encrypting_variance)
    replace(_BatchNorm, "forward", _normalizing_plaintext)
    replace(_BatchNorm, "_load_from_state_dict_crypten", refreshing_inverse)


def batchnorm_forward(original: Method) -> Method:
    """The running variance followed the biased estimate, where torch's follows the unbiased."""

    @wraps(original)
    def forward(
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
        mean, variance = running_mean, running_var
        if training:
            dims, count = [0, *range(2, x.dim())], x.nelement() // x.size(1)
            mean, variance, inv_var = x.mean(dims), x.var(dims, unbiased=False), None
            if running_mean is not None and running_var is not None:
                unbiased = momentum * count / max(count - 1, 1)
                running_var.set(running_var * (1.0 - momentum) + variance * unbiased)
                running_mean.set(running_mean * (1.0 - momentum) + mean * momentum)
        inner = AutogradContext()
        result = original(inner, x, weight, bias, mean, variance, False, eps, momentum, inv_var)
        ctx.save_multiple_for_backward([*inner.saved_tensors[:3], training])
        return result

    return forward


@repair
def layer_gradients() -> None:
    """Those of convolutions, pooling and BatchNorm were wrong or crashed for some shapes."""
    for name in ("avg_pool2d", "conv1d", "conv2d"):
        replace(FUNCTION_REGISTRY[name], "backward", _on_a_contiguous_gradient)
    replace(FUNCTION_REGISTRY["batchnorm"], "forward", batchnorm_forward)
    replace(FUNCTION_REGISTRY["max_pool2d"], "backward", lambda _: max_pool_backward)
    replace(nn.GlobalAveragePool, "forward", lambda _: global_average)
