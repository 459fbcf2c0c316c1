"""Torch functions that an exporter would drop or refuse, in terms of ones that it keeps.

Each takes its function's arguments, and returns None to leave the call as it is.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn import functional

from mpcpack.compat.fast.products import per_axis
from mpcpack.models.export.detaching import marked


def _dropout(x: Tensor, p: float = 0.5, *_: Any, **__: Any) -> Tensor:
    return torch.dropout(x, p, True) if p else x


def _channel_dropout(unbatched_rank: int | None, x: Tensor, p: float = 0.5, **_: Any) -> Tensor:
    kept = 1 if x.dim() == unbatched_rank else 2
    return x * _dropout(x.new_ones(*x.shape[:kept], *[1] * (x.dim() - kept)), p)


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    **_: Any,
) -> Tensor | None:
    if running_mean is not None:
        return None
    axes, shape = [0, *range(2, x.dim())], [-1, *[1] * (x.dim() - 2)]
    y = _unit_rms(x - x.mean(axes, keepdim=True), axes, eps)
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def _instance_norm(
    x: Tensor, *, use_input_stats: bool = True, momentum: float = 0.1, **rest: Any
) -> Tensor | None:
    """With running statistics it is a BatchNorm. The exporter's own bakes in the batch size."""
    return None if use_input_stats else functional.batch_norm(x, **rest)


def _unit_rms(x: Tensor, axes: list[int], eps: float) -> Tensor:
    return x / torch.sqrt((x * x).mean(axes, keepdim=True) + eps)


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    y = _unit_rms(x, list(range(-len(shape), 0)), eps)
    return y if weight is None else y * weight


def _spread(
    is_root: bool,
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **other: Any,
) -> Tensor | None:
    """A variance as importing recognises it in a LayerNorm, and its root as a norm.

    The variance leaves fixed point's range where the norm does not.
    """
    correction = int(unbiased) if correction is None else correction
    if other or isinstance(dim, bool) or dim in (None, (), []) or (correction and not is_root):
        return None
    centred = input - input.mean(dim, keepdim=True)
    if not is_root:
        return (centred * centred).mean(dim, keepdim=keepdim)
    count = torch.ones_like(centred).sum(dim, keepdim=keepdim)
    return torch.linalg.vector_norm(centred, 2, dim, keepdim) / (count - correction).sqrt()


def _projected_lstm(x: Tensor, state: Any, *others: Any) -> Any:
    """ONNX's LSTM has no `proj_size`, so it is unrolled. A packed sequence has no state here."""
    if torch.is_tensor(state) or state[0].shape[2] == state[1].shape[2]:
        return None
    return decomposition_table[torch.ops.aten.lstm.input](x, state, *others)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The exporter's own multiplies two sums of squares, which vanishes or overflows."""
    a, b = (functional.normalize(x, 2, dim, eps) for x in torch.broadcast_tensors(x1, x2))
    return (a * b).sum(dim)


def _adaptive_max_pool(
    rank: int, x: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor | None:
    if torch.jit.is_tracing() or return_indices:
        return None
    counts = [output_size] * rank if isinstance(output_size, int) else output_size
    for axis, count in enumerate(counts, start=x.dim() - rank):
        size = x.shape[axis]
        if count is not None:
            edges = [
                (i * size // count, ((i + 1) * size + count - 1) // count) for i in range(count)
            ]
            x = torch.stack([x.narrow(axis, a, b - a).amax(axis) for a, b in edges], axis)
    return x


def _embedding(
    ids: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    **_: Any,
) -> Tensor:
    if padding_idx is not None and weight.requires_grad:
        row = padding_idx if padding_idx >= 0 else padding_idx + int(weight.shape[0])
        weight = marked(weight, row)
    rows = functional.embedding(ids, weight)
    if max_norm is None:
        return rows
    # Torch shortens the rows in the table itself, so the gradient is that of the short row.
    norms = rows.norm(norm_type, -1, keepdim=True).clamp(min=max_norm)
    return rows + marked(rows * (max_norm / norms - 1))


def _embedding_bag(
    ids: Tensor,
    weight: Tensor,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    padding_idx: int | None = None,
    **settings: Any,
) -> Tensor | None:
    """Bags of one size. Those given by offsets need a loop."""
    if ids.dim() != 2 or (mode == "max" and padding_idx is not None):
        return None
    rows = _embedding(ids, weight, **settings)
    if mode == "max":
        return rows.amax(1)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[..., None]
    if padding_idx is None:
        return rows.sum(1) if mode == "sum" else rows.mean(1)
    counted = (ids != padding_idx % int(weight.shape[0]))[..., None].to(rows.dtype)
    sums = (rows * counted).sum(1)
    return sums if mode == "sum" else sums / counted.sum(1).clamp(min=1)


def _softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor | None:
    """The exporter drops the threshold. From the default up, it changes nothing."""
    if threshold >= 20:
        return None
    return torch.where(input * beta > threshold, input, functional.softplus(input, beta))


def _average_pool(
    pool: Callable[..., Tensor],
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    """The exporter drops the divisor. Without `ceil_mode` all windows are of one size."""
    if divisor_override is None or ceil_mode:
        return None
    window = math.prod(per_axis(kernel_size, rank))
    return pool(input, kernel_size, stride or kernel_size, padding) * (window / divisor_override)


def _add(input: Any, other: Any, *_: Any, **__: Any) -> Tensor | None:
    """A sum of booleans is their union, but secrets would add up to two."""
    booleans = all(torch.is_tensor(x) and x.dtype is torch.bool for x in (input, other))
    return input | other if booleans else None


def _add_in_place(x: Any, other: Any, *_: Any, **__: Any) -> Tensor | None:
    union = _add(x, other)
    return None if union is None else x.copy_(union)


REWRITES: dict[Any, Callable[..., Any]] = {
    functional.dropout: _dropout,
    torch.dropout: _dropout,
    functional.dropout1d: partial(_channel_dropout, 2),
    functional.dropout2d: partial(_channel_dropout, None),
    functional.dropout3d: partial(_channel_dropout, 4),
    functional.batch_norm: _batch_norm,
    functional.embedding: _embedding,
    functional.instance_norm: _instance_norm,
    functional.cosine_similarity: _cosine_similarity,
    **dict.fromkeys([torch.var, Tensor.var], partial(_spread, False)),
    **dict.fromkeys([torch.std, Tensor.std], partial(_spread, True)),
    functional.embedding_bag: _embedding_bag,
    functional.softplus: _softplus,
    functional.avg_pool2d: partial(_average_pool, functional.avg_pool2d, 2),
    functional.avg_pool3d: partial(_average_pool, functional.avg_pool3d, 3),
    **dict.fromkeys([torch.add, Tensor.add], _add),
    Tensor.add_: _add_in_place,
    torch.lstm: _projected_lstm,
    Tensor.mT.__get__: lambda x: x.transpose(-1, -2),  # type: ignore[attr-defined]
    functional.rms_norm: _rms_norm,
    functional.adaptive_max_pool1d: partial(_adaptive_max_pool, 1),
    functional.adaptive_max_pool2d: partial(_adaptive_max_pool, 2),
    functional.adaptive_max_pool3d: partial(_adaptive_max_pool, 3),
}
