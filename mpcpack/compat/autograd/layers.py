"""The gradients of convolutions, pooling and batch normalization."""

from functools import wraps
from typing import Any

import torch
from crypten import nn
from crypten.common.functions import pooling
from crypten.common.util import _grad_input_padding
from crypten.gradients import FUNCTION_REGISTRY, AutogradContext, AutogradFunction
from crypten.mpc import MPCTensor
from crypten.nn.module import _BatchNorm

from mpcpack.compat.autograd.graph import gradient_bits
from mpcpack.compat.autograd.views import positions, sent_back
from mpcpack.compat.patching import Method, repair, replace
from mpcpack.compat.tensors.engine import is_native


def _compact(tensor: Any, batched_dims: int) -> Any:
    """Contiguous, and with a batch dimension."""
    return tensor.reshape(-1).reshape(*[1] * (batched_dims - tensor.dim()), *tensor.size())


def _kernel_gradient(image: Any, features: Any, shape: torch.Size, options: dict[str, Any]) -> Any:
    """For the kernel of this shape with which a convolution takes `image` to `features`."""
    image = image.reshape(len(image), options["groups"], -1, *image.shape[2:]).transpose(0, 2)
    swapped = options | {"stride": options["dilation"], "dilation": options["stride"]}
    convolve = getattr(image.flatten(1, 2), f"conv{len(shape) - 2}d")
    taps = convolve(_compact(features.transpose(0, 1), 0), **swapped).transpose(0, 1)
    return taps[tuple(map(slice, shape))]


def convolution_backward(original: Method) -> Method:
    """It crashed on groups of several channels, and on a transposed or unbatched input."""

    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        given, kernel, padding, stride, dilation, groups = ctx.saved_tensors
        image, gradient = _compact(given, kernel.dim()), _compact(gradient, kernel.dim())
        if groups == 1 or image.size(1) == groups:
            ctx.context = [image, *ctx.context[1:]]
            of_image, of_kernel = original(ctx, gradient)
        else:
            options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
            extra = _grad_input_padding(
                gradient, image.size(), stride, padding, kernel.shape[2:], dilation
            )
            spread = getattr(gradient, f"conv_transpose{kernel.dim() - 2}d")
            of_image = spread(kernel, output_padding=extra, **options)
            of_kernel = _kernel_gradient(image, gradient, kernel.size(), options)
        return of_image.reshape(given.size()), of_kernel

    return backward


def transposed_convolution(dims: int) -> type:
    class TransposedConvolution(AutogradFunction):
        @staticmethod
        def forward(ctx: Any, tensor: Any, kernel: Any, **options: Any) -> Any:
            ctx.save_multiple_for_backward([tensor, kernel, options])
            return getattr(tensor, f"conv_transpose{dims}d")(kernel, **options)

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> Any:
            given, kernel, chosen = ctx.saved_tensors
            defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
            options = {name: chosen.get(name, value) for name, value in defaults.items()}
            features, gradient = _compact(given, dims + 2), _compact(gradient, dims + 2)
            of_features = getattr(gradient, f"conv{dims}d")(kernel, **options)
            of_features = of_features[tuple(map(slice, features.size()))].reshape(given.size())
            if torch.is_tensor(kernel) or not kernel.requires_grad:
                return of_features
            return of_features, _kernel_gradient(gradient, features, kernel.size(), options)

    return TransposedConvolution


def average_pool_backward(original: Method) -> Method:
    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        shape, *rest = ctx.saved_tensors
        ctx.context = [(1, *shape)[-4:], *rest]
        return original(ctx, _compact(gradient, 4)).reshape(shape)

    return backward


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
        skips_weight = torch.is_tensor(weight) and not torch.is_tensor(bias)
        ctx.save_multiple_for_backward([*inner.saved_tensors[:3], training, skips_weight])
        return result

    return forward


def batchnorm_backward(original: Method) -> Method:
    """Gradients go to the secret operands in turn, so a secret bias got a public weight's."""

    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        *ctx.context, skips_weight = ctx.saved_tensors
        gradients = original(ctx, gradient)
        return gradients[::2] if skips_weight else gradients

    return backward


@repair
def layer_gradients() -> None:
    """Those of convolutions, pooling and BatchNorm were wrong or crashed for some shapes."""
    replace(FUNCTION_REGISTRY["avg_pool2d"], "backward", average_pool_backward)
    replace(FUNCTION_REGISTRY["batchnorm"], "forward", batchnorm_forward)
    replace(FUNCTION_REGISTRY["batchnorm"], "backward", batchnorm_backward)
    replace(FUNCTION_REGISTRY["conv1d"], "backward", convolution_backward)
    replace(FUNCTION_REGISTRY["conv2d"], "backward", convolution_backward)
    replace(FUNCTION_REGISTRY["max_pool2d"], "backward", lambda _: max_pool_backward)
    replace(nn.GlobalAveragePool, "forward", lambda _: global_average)
