"""Gradients that are missing, come out wrong, or crash. The other cases are left to CrypTen."""

import math
from functools import wraps
from typing import Any

import torch
from crypten import CrypTensor
from crypten.common.functions import maximum
from crypten.gradients import FUNCTION_REGISTRY, AutogradFunction, _inverse_broadcast

from mpcpack.compat.autograd.graph import attach, needs_gradient
from mpcpack.compat.autograd.recording import is_needed
from mpcpack.compat.patching import Method, repair, replace
from mpcpack.compat.tensors.reductions import with_torch_names


def _with_kept(tensor: Any, dim: Any, dimensions: int) -> Any:
    for axis in sorted(axis % dimensions for axis in ([dim] if isinstance(dim, int) else dim)):
        tensor = tensor.unsqueeze(axis)
    return tensor


def norm_backward(original: Method) -> Method:
    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        operand, norm, p, dim, keepdim = ctx.saved_tensors
        if operand.dim() == 0 or dim in ((), []):
            ctx.context = [operand, norm, p, (dim := None), keepdim]
        if keepdim or dim is None:
            return original(ctx, gradient)
        if p != float("inf"):  # that one saves the position of the maximum instead
            norm = _with_kept(norm, dim, operand.dim())
        ctx.context = [operand, norm, p, dim, True]
        return original(ctx, _with_kept(gradient, dim, operand.dim()))

    return backward


def reduction_forward(original: Method) -> Method:
    """For sum and mean, which took `keepdim` only by name, and only with a `dim`."""

    @with_torch_names
    @wraps(original)
    def forward(ctx: Any, tensor: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None and keepdim and tensor.dim():
            dim = tuple(range(tensor.dim()))
        return original(ctx, tensor, dim, keepdim=keepdim)

    return forward


def sum_backward(original: Method) -> Method:
    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        size, dim, keepdim = ctx.saved_tensors
        if isinstance(dim, tuple | list) and size and not keepdim:
            gradient, ctx.context = _with_kept(gradient, dim, len(size)), [size, dim, True]
        return original(ctx, gradient)

    return backward


def mean_backward(ctx: Any, gradient: Any) -> Any:
    """CrypTen multiplied by 1 / n in fixed point, which is 0 from n = 65,537."""
    size, dim, keepdim = ctx.saved_tensors
    if not size:
        return gradient
    count = math.prod(size) // max(gradient.nelement(), 1)
    kept = gradient if keepdim or dim is None else _with_kept(gradient, dim, len(size))
    return kept.expand(size).div(count or 1)


def variance_backward(original: Method) -> Method:
    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        operand, mean, divisor, dim, _ = ctx.saved_tensors
        ctx.context = [operand, mean, divisor, dim, True]
        return original(ctx, gradient.reshape(mean.size()))

    return backward


def extreme_forward(original: Method) -> Method:
    """For max and min, whose gradient needs the one-hot position whichever form is asked for."""

    @wraps(original)
    def forward(
        ctx: Any, tensor: Any, dim: Any = None, keepdim: bool = False, one_hot: bool = True
    ) -> Any:
        if dim is None:
            return original(ctx, tensor)
        value, position = original(ctx, tensor, dim, keepdim=keepdim)
        if not one_hot:
            position = maximum._one_hot_to_index(position, dim, keepdim, tensor.device)
            ctx.mark_non_differentiable(position)
        return value, position

    return forward


def trace_forward(ctx: Any, matrix: Any) -> Any:
    ctx.save_for_backward(matrix.size())
    return matrix.trace()


def trace_backward(ctx: Any, gradient: Any) -> Any:
    """CrypTen took every matrix for a square one."""
    return gradient.new(torch.eye(*ctx.saved_tensors[0], device=gradient.device)).mul_(gradient)


def matmul_backward(original: Method) -> Method:
    """A vector got its extra dimension in the wrong place, if the other operand was a batch."""

    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        left, right = operands = ctx.saved_tensors
        if right.dim() == 1:
            right, gradient = right.unsqueeze(-1), gradient.unsqueeze(-1)
        if left.dim() == 1:
            left, gradient = left.unsqueeze(0), gradient.unsqueeze(-2)
        ctx.context = [left, right]
        parts = zip(original(ctx, gradient), operands, strict=True)
        return [part.reshape(operand.size()) for part, operand in parts]

    return backward


def pad_forward(ctx: Any, tensor: Any, pad: Any, mode: Any = "constant", value: Any = 0) -> Any:
    if not isinstance(mode, str):  # under autograd, CrypTen has the value first
        mode, value = value or "constant", mode
    ctx.save_multiple_for_backward([list(pad), needs_gradient(value)])
    return tensor.pad(pad, mode=mode, value=value)


def pad_backward(ctx: Any, gradient: Any) -> Any:
    pad, value_is_trained = ctx.saved_tensors
    inner = gradient.pad([-side for side in pad])
    return (inner, gradient.sum() - inner.sum()) if value_is_trained else inner


class IndexAdd(AutogradFunction):
    @staticmethod
    def forward(ctx: Any, base: Any, dim: int, index: Any, tensor: Any) -> Any:
        ctx.save_multiple_for_backward([dim, index])
        return base.index_add(dim, index, tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient, gradient.index_select(*ctx.saved_tensors)


class ScatterAdd(AutogradFunction):
    @staticmethod
    def forward(ctx: Any, base: Any, dim: int, index: Any, other: Any) -> Any:
        ctx.save_multiple_for_backward([dim, index])
        return base.scatter_add(dim, index, other)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient, gradient.gather(*ctx.saved_tensors)


def log_forward(ctx: Any, tensor: Any, input_in_01: bool = False) -> Any:
    ctx.save_multiple_for_backward([tensor, input_in_01])
    return tensor.log(input_in_01=input_in_01)


def log_backward(ctx: Any, gradient: Any) -> Any:
    tensor, in_01 = ctx.saved_tensors
    return gradient.mul(tensor.reciprocal(input_in_01=True)) if in_01 else gradient.div(tensor)


def reciprocal_forward(ctx: Any, tensor: Any, input_in_01: bool = False) -> Any:
    ctx.save_for_backward(result := tensor.reciprocal(input_in_01=input_in_01))
    return result


class InverseRoot(AutogradFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Any:
        ctx.save_for_backward(result := tensor.inv_sqrt())
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        [result] = ctx.saved_tensors
        return gradient.mul(result).mul(result).mul(result).div(-2)


def cosine_and_sine(original: Method) -> Method:
    @wraps(original)
    def cossin(self: Any) -> Any:
        if not is_needed(self):
            return original(self)
        cos, sin = original(self.detach())
        return (
            attach(cos.clone(), "cossin", (self, lambda grad: grad.mul(sin).neg())),
            attach(sin.clone(), "cossin", (self, lambda grad: grad.mul(cos))),
        )

    return cossin


def pow_forward(original: Method) -> Method:
    """x^0 was computed as x / x."""

    @wraps(original)
    def forward(ctx: Any, tensor: Any, power: Any) -> Any:
        if not isinstance(power, int | float) or power != 0:
            return original(ctx, tensor, power)
        ctx.save_multiple_for_backward([tensor, tensor.mul(0)])
        return tensor.pow(0)

    return forward


def pos_pow_backward(original: Method) -> Method:
    """The factor p of p x^(p - 1) went into the exponent, and a secret p got no gradient."""

    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        logarithm, power = ctx.saved_tensors
        if isinstance(power, int | float) and power == int(power):
            return original(ctx, gradient)
        of_base = logarithm.mul(power - 1.0).exp().mul(power).mul(gradient)
        of_base = _inverse_broadcast(of_base, logarithm.size())
        if not needs_gradient(power):
            return of_base
        of_power = logarithm.mul(power).exp().mul(logarithm).mul(gradient)
        return of_base, _inverse_broadcast(of_power, power.size())

    return backward


def polynomial_forward(ctx: Any, tensor: Any, coeffs: Any, func: str = "mul") -> Any:
    coeffs = torch.tensor(coeffs) if isinstance(coeffs, list | tuple) else coeffs
    ctx.save_multiple_for_backward([tensor, coeffs, func])
    return tensor.polynomial(coeffs, func)


def polynomial_backward(original: Method) -> Method:
    """It overwrote the caller's coefficients, and gave secret ones no gradient."""

    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        tensor, coeffs, func = ctx.saved_tensors
        if func != "mul":
            raise NotImplementedError(f"polynomial has no gradient with func={func!r}.")
        ctx.context = [tensor, coeffs.detach().clone(), func]
        of_coeffs, term = [], gradient
        for _ in range(len(coeffs) if needs_gradient(coeffs) else 0):
            of_coeffs.append((term := term.mul(tensor)).sum())
        return original(ctx, gradient), type(tensor).stack(of_coeffs) if of_coeffs else None

    return backward


def dot_forward(ctx: Any, tensor: Any, other: Any, weights: Any = None) -> Any:
    ctx.save_multiple_for_backward([tensor, other, weights])
    return tensor.dot(other, weights)


def dot_backward(ctx: Any, gradient: Any) -> Any:
    tensor, other, weights = ctx.saved_tensors
    if weights is None:
        return gradient.mul(other), gradient.mul(tensor)
    weighted = gradient.mul(weights)
    parts = [(tensor, weighted, other), (other, weighted, tensor)]
    gradients = [first.mul(second) for own, first, second in parts if not torch.is_tensor(own)]
    return [*gradients, gradient.mul(tensor).mul(other) if needs_gradient(weights) else None]


def dropout_forward(original: Method) -> Method:
    """With p = 1 it divided by zero."""

    @wraps(original)
    def forward(
        ctx: Any, tensor: Any, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        if p != 1 or not training:
            return original(ctx, tensor, p, training, inplace)
        ctx.save_multiple_for_backward([torch.zeros((), device=tensor.device), 0.0])
        return tensor.mul_(0) if inplace else tensor.mul(0)

    return forward


def _dropout(original: Method) -> Method:
    @wraps(original)
    def only_in_training(
        self: Any, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        return original(self, 0.5 if p == 1 and not training else p, training, inplace)

    return only_in_training


@repair
def certain_dropout() -> None:
    """With p = 1, dropout divided by zero under autograd, and dropped in evaluation mode too."""
    replace(CrypTensor, "dropout", _dropout)
    for name in ("dropout", "_feature_dropout"):
        replace(FUNCTION_REGISTRY[name], "forward", dropout_forward)


@repair
def gradient_formulas() -> None:
    """Many gradients were wrong, missing, or crashed, for some shapes and options."""
    replace(CrypTensor, "cossin", cosine_and_sine)
    for name, forward, backward in (
        ("dot", lambda _: dot_forward, lambda _: dot_backward),
        ("log", lambda _: log_forward, lambda _: log_backward),
        ("matmul", None, matmul_backward),
        ("max", extreme_forward, None),
        ("mean", reduction_forward, lambda _: mean_backward),
        ("min", extreme_forward, None),
        ("norm", None, norm_backward),
        ("pad", lambda _: pad_forward, lambda _: pad_backward),
        ("polynomial", lambda _: polynomial_forward, polynomial_backward),
        ("pos_pow", None, pos_pow_backward),
        ("pow", pow_forward, None),
        ("reciprocal", lambda _: reciprocal_forward, None),
        ("sum", reduction_forward, sum_backward),
        ("trace", lambda _: trace_forward, lambda _: trace_backward),
        ("var", None, variance_backward),
    ):
        for method, wrap in (("forward", forward), ("backward", backward)):
            if wrap is not None:
                replace(FUNCTION_REGISTRY[name], method, wrap)
