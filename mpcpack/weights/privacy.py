"""Local differential privacy: noise that the owner adds before the data leaves."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from scipy.special import log_ndtr

from mpcpack.weights.batches import as_tensors
from mpcpack.weights.codec import Codec, positive_number, whole_number
from mpcpack.weights.lossy import saturate, stable_norm
from mpcpack.weights.randomness import Entropy
from mpcpack.weights.roles import names_of, statistics, to_protect
from mpcpack.weights.tree import Tree

_GRID_BITS = 26


@dataclass(eq=False)
class Noise(Codec):
    """A stage that cannot be undone. Its notes tell the receiver what was promised."""

    epsilon: float
    public: Any = field(default=(), kw_only=True, repr=False)
    seed: int | None = field(default=None, kw_only=True, repr=False)
    _stage = "noise"

    def __post_init__(self) -> None:
        self.epsilon, self.public = positive_number("epsilon", self.epsilon), names_of(self.public)
        self._entropy = Entropy(self.seed)


class _AdditiveNoise(Noise):
    sensitivity: float
    per_sample: bool
    _norm_order: int
    _draw: Callable[[torch.Size], tuple[float, torch.Tensor]]  # the scale, and noise at one of 1

    def _noised(self, clipped: torch.Tensor, is_variance: bool) -> torch.Tensor:
        """Adds on a grid, since the low bits of a floating-point sum tell of its terms."""
        scale, noise = self._draw(clipped.shape)
        step = math.ldexp(0.5, max(math.frexp(scale)[1] - _GRID_BITS, -1000))
        # Cutting toward zero keeps the clipped norm, and adding 0 drops the sign of a zero.
        noised = ((clipped / step).trunc_() + (noise * (scale / step)).round_() + 0.0) * step
        # Nothing is known of a deviation below the noise, and one near 0 would magnify its channel.
        return noised.clamp_(min=scale).square_() if is_variance else noised

    def _encode(self, tree: Tree) -> Any:
        name, roles = type(self).__name__, statistics(tree)
        weights = to_protect(tree, name, self.public, tree.weights())
        for index in weights:
            if roles.get(index) == "var":  # squares would take most of the norm that is allowed
                tree.tensors[index] = tree.tensors[index].abs().sqrt()
        for indices, samples in self._units(tree, weights):
            norms = [
                stable_norm(_rows(tree.finite(index, name), samples), self._norm_order)
                for index in indices
            ]
            # Any two points in a ball of half the sensitivity are at most the sensitivity apart.
            norm = stable_norm(torch.cat(norms, dim=1), self._norm_order)
            shrink = (self.sensitivity / 2 / norm).nan_to_num(nan=0.0, posinf=1.0).clamp(max=1.0)
            for index in indices:
                tensor = tree.tensors[index]
                clipped = (_rows(tensor, samples) * shrink).view(tensor.shape)
                noised = self._noised(clipped, roles.get(index) == "var")
                tree.tensors[index] = saturate(noised, tensor.dtype)
        return repr(self)

    def _units(self, tree: Tree, weights: list[int]) -> list[tuple[list[int], int]]:
        """Groups of tensors that are clipped together, each with the number of its samples."""
        if not self.per_sample:
            return [(weights, 1)]
        groups = defaultdict(list)
        for index in weights:
            groups[tree.places[index].pair].append(index)
        units = []
        for indices in groups.values():
            tensor, place = tree.tensors[indices[0]], tree.places[indices[0]]
            has_rows = place.batched or (not place.path and tensor.dim() > 1)
            units.append((indices, len(tensor) if has_rows else 1))
        return units


def _rows(tensor: torch.Tensor, samples: int) -> torch.Tensor:
    return tensor.double().contiguous().view(samples, tensor.numel() // max(samples, 1))


@dataclass(eq=False)
class Gaussian(_AdditiveNoise):
    """(epsilon, delta)-differential privacy for each sample, against its replacement by any other.

    A sample is one row of a batch's features or of a lone matrix; a vector or a whole state dict
    is one sample, as is all of the data with `per_sample=False`. Each is clipped to a Euclidean
    norm of `sensitivity / 2`. `sigma` is the noise's standard deviation. Any value that is
    neither floating-point nor a class label is refused, unless `public` names it.
    """

    delta: float
    sensitivity: float
    per_sample: bool = field(default=True, kw_only=True, repr=False)
    _norm_order = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sensitivity = positive_number("sensitivity", self.sensitivity)
        self.delta = positive_number("delta", self.delta)
        if self.delta >= 1:
            raise ValueError(f"delta is a probability and must be less than 1, not {self.delta}.")
        self.sigma = self.sensitivity * _analytic_sigma(self.epsilon, self.delta)

    def _draw(self, shape: torch.Size) -> tuple[float, torch.Tensor]:
        return self.sigma, self._entropy.normal(shape)


def _analytic_sigma(epsilon: float, delta: float) -> float:
    """The least noise that meets the exact condition of Balle and Wang (2018), at sensitivity 1."""

    def suffices(sigma: float) -> bool:
        # Phi(1/2s - es) - exp(e) Phi(-1/2s - es) <= delta, in logarithms so that nothing overflows.
        first = float(log_ndtr(0.5 / sigma - epsilon * sigma))
        second = epsilon + float(log_ndtr(-0.5 / sigma - epsilon * sigma))
        if first <= math.log(delta):
            return True
        return second < first and first + math.log(-math.expm1(second - first)) <= math.log(delta)

    low, high = 0.0, 1.0
    while not suffices(high):
        low, high = high, 2 * high
    while high - low > 1e-13 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


@dataclass(eq=False)
class Laplace(_AdditiveNoise):
    """epsilon-differential privacy for each sample, against its replacement by any other.

    Samples are as for `Gaussian`, and each is clipped to an L1 norm of `sensitivity / 2`.
    `scale` is the noise's scale.
    """

    sensitivity: float
    per_sample: bool = field(default=True, kw_only=True, repr=False)
    _norm_order = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sensitivity = positive_number("sensitivity", self.sensitivity)
        self.scale = self.sensitivity / self.epsilon

    def _draw(self, shape: torch.Size) -> tuple[float, torch.Tensor]:
        return self.scale, self._entropy.laplace(shape)


@dataclass(eq=False)
class RandomizedResponse(Noise):
    """epsilon-differential privacy for each categorical value, by symmetric unary encoding.

    With `num_classes`, each class index becomes a one-hot row of bits along a new last axis.
    Without, the values must be bits already. Each bit then flips with `flip_probability`. Of a
    batch this takes the features, or the labels instead with `labels=True`.
    """

    num_classes: int | None = None
    labels: bool = field(default=False, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_classes is not None:
            self.num_classes = whole_number("num_classes", self.num_classes, 2)
        # Two one-hot rows differ in two bits, so each bit gets half of epsilon.
        odds = math.exp(-self.epsilon / 2)
        self.flip_probability = odds / (1 + odds)

    def estimate(self, bits: Any) -> torch.Tensor:
        """An unbiased estimate of each class's frequency, from decoded rows of bits."""
        mean = torch.as_tensor(as_tensors(bits)).double().mean(dim=0)
        return (mean - self.flip_probability) / (1 - 2 * self.flip_probability)

    def _encode(self, tree: Tree) -> Any:
        if self.labels:
            indices = [i for i, at in enumerate(tree.places) if at.is_label or at.pair is None]
            if not indices or any(at.is_label or at.pair is None for _, at in tree.others):
                raise TypeError("RandomizedResponse needs labels in a tensor: use torch.tensor().")
        else:
            features = [i for i, at in enumerate(tree.places) if not at.is_label]
            indices = to_protect(tree, "RandomizedResponse", self.public, features)
        for index in indices:
            bits = self._unary(tree.tensors[index], str(tree.places[index]))
            flips = self._entropy.uniform(bits.shape) < self.flip_probability
            tree.tensors[index] = (bits.bool() ^ flips).to(bits.dtype)
        return repr(self)

    def _unary(self, tensor: torch.Tensor, where: str) -> torch.Tensor:
        values, count = tensor.double(), self.num_classes or 2
        if not ((values >= 0) & (values < count) & (values == values.round())).all():
            expected = f"class indices below {count}" if self.num_classes else "bits (0 or 1)"
            raise ValueError(
                f"RandomizedResponse expected {expected} in {where}. For class indices, give "
                "num_classes, which would leak if it were read from the data. For a batch's "
                "labels, pass labels=True. For continuous values, use Gaussian or Laplace."
            )
        if self.num_classes is None:
            return tensor
        return (values.unsqueeze(-1) == torch.arange(count)).to(torch.uint8)
