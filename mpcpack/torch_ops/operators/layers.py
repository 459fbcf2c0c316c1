"""Convolutions, pools, normalizations and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.compat.fast.products import per_axis
from mpcpack.secret import layout, powers
from mpcpack.secret.arithmetic import mul
from mpcpack.secret.comparisons import largest
from mpcpack.secret.convolution import convolve, convolve_transposed, with_bias
from mpcpack.secret.norms import standardize, unit_rms
from mpcpack.secret.publics import INFINITY
from mpcpack.secret.scales import reinterpret
from mpcpack.secret.values import Value, differentiable, fraction_bits
from mpcpack.secret.windows import PADDING, Windows, adaptive_index, window_sums, without_padding
from mpcpack.torch_ops import tracing
from mpcpack.torch_ops.operators.reductions import first_largest
from mpcpack.torch_ops.registry import primitive, rule

Ints = Sequence[int]


@primitive("convolution")
def _convolution(
    x: Value,
    weight: Value,
    bias: Value,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    stride, padding, dilation, extra = (
        per_axis(numbers, x.dim() - 2) for numbers in (stride, padding, dilation, output_padding)
    )
    after = (
        [pad - more for pad, more in zip(padding, extra, strict=True)] if transposed else padding
    )
    windows = Windows(x.shape[2:], weight.shape[2:], stride, dilation, [*padding, *after])
    return with_bias(
        (convolve_transposed if transposed else convolve)(x, weight, windows, groups), bias
    )


def _window_index(
    rank: int, x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Tensor:
    kernel, stride, padding, dilation = (
        per_axis(numbers, rank) for numbers in (kernel, stride or kernel, padding, dilation)
    )
    return Windows(
        x.shape[-rank:], kernel, stride, dilation, [*padding, *padding], ceil_mode=ceil_mode
    ).index()


def _planes(x: Value, rank: int) -> Value:
    return layout.reshape(x, (-1, math.prod(x.shape[-rank:])))


def _largest_taps(planes: Value, index: Tensor, results: Any) -> Any:
    index = without_padding(index)
    taps = layout.take(planes, 1, index)
    return first_largest(taps, index) if results[1:] and results[1] else largest(taps)


def _max_pool(rank: int) -> Callable[..., Any]:
    def pool(
        x: Value,
        kernel: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        dilation: Ints = (1,),
        ceil_mode: bool = False,
        *,
        results: Any,
    ) -> Any:
        index = _window_index(rank, x, kernel, stride, padding, dilation, ceil_mode)
        return _largest_taps(_planes(x, rank), index, results)

    return pool


def _averages(planes: Value, index: Tensor, counts: Any) -> Value:
    return powers.divide(window_sums(planes, 1, index), counts)


def _average_pool(rank: int) -> Callable[..., Value]:
    def pool(
        x: Value,
        kernel: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        index = _window_index(rank, x, kernel, stride, padding, (1,), ceil_mode)
        counts = (index >= (PADDING if count_include_pad else 0)).sum(-1).clamp(min=1)
        return _averages(_planes(x, rank), index, divisor_override or counts)

    return pool


def _adaptive_windows(x: Value, sizes: Ints) -> Tensor:
    """As `Windows.index`, with a row for each element of the output."""
    index = torch.zeros(1, 1, dtype=torch.long)
    for size, count in zip(x.shape[-len(sizes) :], sizes, strict=True):
        outer, inner = index[:, None, :, None], adaptive_index(size, count)[None, :, None, :]
        index = torch.where((outer < 0) | (inner < 0), PADDING, outer * size + inner)
        index = index.flatten(2).flatten(0, 1)
    return index


@primitive("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(x: Value, sizes: Ints, *, results: Any) -> Any:
    return _largest_taps(_planes(x, len(sizes)), _adaptive_windows(x, sizes), results)


@primitive("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_average_pool(x: Value, sizes: Ints) -> Value:
    index = _adaptive_windows(x, sizes)
    return _averages(_planes(x, len(sizes)), index, (index >= 0).sum(-1))


for _rank in (1, 2, 3):
    primitive(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(_max_pool(_rank))
    primitive(f"avg_pool{_rank}d")(_average_pool(_rank))


@rule("max_unpool2d", "max_unpool3d")
def _max_unpool(
    x: Tensor, index: Tensor, size: Ints, stride: Any = (), padding: Any = ()
) -> Tensor:
    """As in torch, every window that names a place gets that place's gradient."""
    x, index = x.flatten(-len(size)), index.flatten(-len(size))
    zeros = torch.zeros(*x.shape[:-1], math.prod(size), dtype=x.dtype)
    return zeros.scatter(-1, index, x.detach()).scatter_add(-1, index, x - x.detach())


@rule("rms_norm")
def _weighted(x: Tensor, shape: Ints, weight: Tensor | None = None, eps: Any = None) -> Tensor:
    if weight is not None:
        return functional.rms_norm(x, list(shape), None, eps) * weight
    if eps and eps < 0:  # the primitive scales each row as though it were not
        rms = x.norm(dim=list(range(-len(shape), 0)), keepdim=True) / math.prod(shape) ** 0.5
        return x / ((rms - (-eps) ** 0.5).sqrt() * (rms + (-eps) ** 0.5).sqrt())
    return NotImplemented


@primitive("rms_norm")
def _rms_norm(x: Value, shape: Ints, weight: None = None, eps: float | None = None) -> Value:
    rows = layout.reshape(x, (-1, math.prod(shape)))
    return unit_rms(rows, torch.finfo(torch.float32).eps if eps is None else eps)


@rule("layer_norm")
def _shifted(
    x: Tensor, shape: Ints, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    if weight is not None or bias is not None:
        return _affine(functional.layer_norm(x, list(shape), eps=eps), weight, bias, shape)
    if eps < 0:
        return _weighted(x - x.mean(list(range(-len(shape), 0)), keepdim=True), shape, None, eps)
    return NotImplemented


@primitive("layer_norm")
def _unit_rows(
    x: Value, shape: Ints, weight: None = None, bias: None = None, eps: float = 1e-5, *_: Any
) -> Value:
    return standardize(layout.reshape(x, (-1, math.prod(shape))), eps)


def _standardize(rows: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, their means and what they were scaled by."""
    mean = rows.mean(-1, keepdim=True)
    deviation = rows.std(-1, correction=0)
    if eps < 0:
        inverse = (deviation.square() + eps).rsqrt()
    else:  # fixed point holds the root of a small eps better than eps
        inverse = torch.hypot(deviation, torch.tensor(eps**0.5)).reciprocal()
    return functional.layer_norm(rows, [rows.shape[-1]], eps=eps), mean, inverse


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Ints) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _channels(x: Tensor) -> list[int]:
    return [-1, *[1] * (x.dim() - 2)]


@rule("native_layer_norm")
def _layer_norm(x: Tensor, shape: Ints, weight: Any, bias: Any, eps: float) -> Any:
    unit, *statistics = _standardize(x.reshape(-1, math.prod(shape)), eps)
    return _affine(unit.reshape(x.shape), weight, bias, shape), *statistics


@rule("native_group_norm")
def _group_norm(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    unit, *statistics = _standardize(x.reshape(batch, groups, -1), eps)
    return _affine(unit.reshape(x.shape), weight, bias, _channels(x)), *statistics


def _keeping_bits(x: Value, scale: Value) -> Value:
    """A variance may have more fractional bits than x, which the product is not to take on."""
    bits, fine = fraction_bits(x), fraction_bits(scale)
    if not 0 < bits < fine:
        return mul(x, scale)
    return differentiable(
        reinterpret(mul(reinterpret(x, fine), scale.shallow_copy()), bits),
        (x, lambda grad: mul(grad, scale)),
        (scale, lambda grad: layout.unbroadcast(mul(grad, x), scale.shape)),
    )


@rule("native_batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not training:
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        x, scale = x - mean.reshape(_channels(x)), scale.reshape(_channels(x))
        are_secret = tracing.is_secret(x) and tracing.is_secret(scale)
        scaled = tracing.through(_keeping_bits, x, scale) if are_secret else x * scale
        return _affine(scaled, None, bias, _channels(x)), None, None
    by_channel = x.transpose(0, 1)
    unit, average, inverse = _standardize(rows := by_channel.flatten(1), eps)
    for running, new in [(mean, average.flatten()), (variance, None)]:
        if running is not None:
            running.lerp_((rows.var(1) if new is None else new).detach(), momentum)
    unit = unit.reshape(by_channel.shape).transpose(0, 1)
    return _affine(unit, weight, bias, _channels(x)), average, inverse


@primitive("_softmax")
def _softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    return powers.softmax(x if x.dim() else layout.reshape(x, [1]), dim)


rule("_log_softmax")(lambda x, dim, half_to_float: x - x.logsumexp(dim, keepdim=True))


@rule("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """Zeros for a row that is masked throughout."""
    size = torch.atleast_1d(x).shape[dim]
    return x.softmax(dim) * (x.sum(dim, keepdim=True) > (0.5 - size) * INFINITY)


@rule("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    if mask is None:
        weights = scores.softmax(-1)
    else:
        is_boolean = mask.dtype is torch.bool
        weights = _safe_softmax(
            torch.where(mask, scores, -math.inf) if is_boolean else scores + mask, -1
        )
    return functional.dropout(weights, dropout) @ value
