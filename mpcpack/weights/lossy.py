"""Codecs that spend fewer bits on each floating-point value."""

from dataclasses import dataclass, field
from typing import Any

import torch

from mpcpack.weights.chain import Receiver
from mpcpack.weights.codec import Codec, positive_number, whole_number
from mpcpack.weights.randomness import Entropy
from mpcpack.weights.roles import to_quantize
from mpcpack.weights.tree import FLOATS, Tree, dtype_name

_MAX_LEVELS = 256


def saturate(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casts finite values, so that rounding cannot push the largest ones to infinity."""
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)


def stable_norm(rows: torch.Tensor, order: int) -> torch.Tensor:
    """Each row's norm as a column, without overflow or underflow in the squares."""
    if rows.numel() == 0:
        return rows.new_zeros(len(rows), 1)
    peak = rows.abs().amax(dim=1, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)
    return torch.linalg.vector_norm(rows / peak, order, dim=1, keepdim=True) * peak


@dataclass(eq=False)
class BFloat16(Codec):
    """Rounds float32 and float64 to two bytes: the range of float32, with 8 significant bits."""

    _stage = "bfloat16"

    def _encode(self, tree: Tree) -> Any:
        notes = {}
        for index in tree.weights():
            tensor = tree.tensors[index]
            if tensor.element_size() <= 2:
                continue
            rounded = tensor.to(torch.bfloat16)
            overflowed = rounded.isinf() & tensor.isfinite()
            if overflowed.any():
                if tensor[overflowed].float().isinf().any():
                    raise ValueError(
                        f"{tree.places[index]} holds values beyond 3.4e38, the range of "
                        "BFloat16. Scale them down, or use Int8 or Zstd."
                    )
                rounded[overflowed] = saturate(tensor[overflowed], torch.bfloat16)
            tree.tensors[index], notes[index] = rounded, dtype_name(tensor)
        return notes

    @staticmethod
    def _decode(tree: Tree, notes: Any, receiver: Receiver) -> None:
        for index, dtype in notes.items():
            tree.tensors[index] = tree.tensors[index].to(FLOATS[dtype])


class Int8(Codec):
    """Affine quantization to one byte: a value becomes `round(value / scale) + zero_point`.

    Without a scale, each tensor gets the one that just covers its values and zero. With one,
    values beyond its range saturate.
    """

    _stage = "int8"

    def __init__(self, scale: float | None = None, zero_point: int | None = None) -> None:
        if scale is None and zero_point is not None:
            raise ValueError("zero_point needs a scale. Give both, or neither to calibrate them.")
        self.scale = None if scale is None else positive_number("scale", scale)
        self.zero_point = whole_number("zero_point", zero_point or 0, -128, 127)

    def __repr__(self) -> str:
        return "Int8()" if self.scale is None else f"Int8({self.scale}, {self.zero_point})"

    def _encode(self, tree: Tree) -> Any:
        notes = {}
        for index in to_quantize(tree):
            tensor = tree.finite(index, "Int8")
            scale, zero = (self.scale, self.zero_point) if self.scale else _calibrate(tensor)
            steps = (tensor.double() / scale).round_().add_(zero).clamp_(-128, 127)
            tree.tensors[index] = steps.to(torch.int8)
            notes[index] = (dtype_name(tensor), scale, zero)
        return notes

    @staticmethod
    def _decode(tree: Tree, notes: Any, receiver: Receiver) -> None:
        for index, (dtype, scale, zero) in notes.items():
            values = (tree.tensors[index].double() - int(zero)).mul_(float(scale))
            tree.tensors[index] = saturate(values, FLOATS[dtype])


def _calibrate(tensor: torch.Tensor) -> tuple[float, int]:
    low, high = min(tensor.min().item(), 0.0), max(tensor.max().item(), 0.0)
    scale = high / 255 - low / 255
    return (scale, round(-128 - low / scale)) if scale else (1.0, 0)


@dataclass(eq=False)
class Qsgd(Codec):
    """Unbiased stochastic quantization (Alistarh et al. 2017), in one byte a value.

    Each value is rounded up or down at random to a multiple of `norm / levels`, where `norm` is
    the Euclidean norm of its run of `bucket_size` values. None makes the whole tensor one run.
    """

    levels: int
    bucket_size: int | None = field(default=512, kw_only=True)
    seed: int | None = field(default=None, kw_only=True, repr=False)
    _stage = "qsgd"

    def __post_init__(self) -> None:
        self.levels = whole_number("levels", self.levels, 1, _MAX_LEVELS)
        if self.bucket_size is not None:
            self.bucket_size = whole_number("bucket_size", self.bucket_size, 1)
        self._entropy = Entropy(self.seed)

    def _encode(self, tree: Tree) -> Any:
        notes = {}
        for index in to_quantize(tree):
            tensor = tree.finite(index, "Qsgd")
            bucket_size = min(self.bucket_size or tensor.numel(), tensor.numel())
            rows = _buckets(tensor.double(), bucket_size)
            working = torch.promote_types(tensor.dtype, torch.float32)
            steps = (stable_norm(rows, 2) / self.levels).to(working)
            exact = (rows / steps.where(steps > 0, 1.0)).clamp_(-self.levels, self.levels)
            levels = exact.floor()
            levels += self._entropy.uniform(rows.shape) < exact - levels
            largest = exact.abs().amax(1, keepdim=True).ceil() * steps
            if not largest.to(tensor.dtype).isfinite().all():
                raise ValueError(
                    f"The norm of {tree.places[index]} is too large for {tensor.dtype}. "
                    "Use a wider dtype, more levels or a smaller bucket_size."
                )
            levels = levels.view(-1)[: tensor.numel()]
            # A level past 127 is nearly half of the norm, so a bucket has at most four of them.
            (large,) = torch.where(levels.abs() > 127)
            outliers = (large, levels[large].short()) if len(large) else None
            tree.tensors[index] = levels.clamp(-127, 127).to(torch.int8).view(tensor.shape)
            notes[index] = (dtype_name(tensor), bucket_size, steps, outliers)
        return notes

    @staticmethod
    def _decode(tree: Tree, notes: Any, receiver: Receiver) -> None:
        for index, (dtype, bucket_size, steps, outliers) in notes.items():
            levels = tree.tensors[index]
            if not 0 < bucket_size <= levels.numel() or steps.shape[1:] != (1,):
                raise ValueError("the buckets do not match their tensor")
            working = torch.promote_types(FLOATS[dtype], torch.float32)
            rows = _buckets(levels.to(working, copy=True), bucket_size)
            if outliers is not None:
                rows.view(-1)[outliers[0]] = outliers[1].to(working)
            values = rows.mul_(steps.to(working)).view(-1)[: levels.numel()]
            tree.tensors[index] = values.view(levels.shape).to(FLOATS[dtype])


def _buckets(tensor: torch.Tensor, size: int) -> torch.Tensor:
    flat = tensor.reshape(-1)
    if missing := -len(flat) % size:
        flat = torch.cat([flat, flat.new_zeros(missing)])
    return flat.view(-1, size)
