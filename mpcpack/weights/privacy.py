"""Local differential privacy: noise that the owner adds before the data leaves."""

import math
from collections import defaultdict
from typing import Any

import torch
from scipy.special import log_ndtr

from mpcpack.weights.batches import as_tensors
from mpcpack.weights.chain import Receiver
from mpcpack.weights.codec import Codec, positive_number, whole_number
from mpcpack.weights.lossy import saturate, stable_norm
from mpcpack.weights.randomness import Entropy
from mpcpack.weights.tree import Tree

_GRID_BITS = 26


class Noise(Codec):
    """A stage that cannot be undone. Its notes tell the receiver what was promised."""

    _stage = "noise"

    def __init__(self, epsilon: float, seed: int | None) -> None:
        self.epsilon = positive_number("epsilon", epsilon)
        self._entropy = Entropy(seed)

    @staticmethod
    def _decode(tree: Tree, notes: Any, receiver: Receiver) -> Tree:
        return tree


class _AdditiveNoise(Noise):
    _norm_order: int

    def __init__(
        self, epsilon: float, sensitivity: float, per_sample: bool, seed: int | None
    ) -> None:
        super().__init__(epsilon, seed)
        self.sensitivity = positive_number("sensitivity", sensitivity)
        self.per_sample = per_sample

    def _noise(self, shape: torch.Size) -> tuple[float, torch.Tensor]:
        """The scale, and noise at a scale of one."""
        raise NotImplementedError

    def _noised(self, clipped: torch.Tensor) -> torch.Tensor:
        """Adds on a grid, since the low bits of a floating-point sum tell of its terms."""
        scale, noise = self._noise(clipped.shape)
        step = math.ldexp(0.5, max(math.frexp(scale)[1] - _GRID_BITS, -1000))
        # Cutting toward zero keeps the clipped norm, and adding 0 drops the sign of a zero.
        return ((clipped / step).trunc_() + (noise * (scale / step)).round_() + 0.0) * step

    def _encode(self, tree: Tree) -> tuple[Tree, Any]:
        name = type(self).__name__
        for indices, samples in self._units(tree, tree.weights_to_protect(name)):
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
                tree.tensors[index] = saturate(self._noised(clipped), tensor.dtype)
        return tree, repr(self)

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


class Gaussian(_AdditiveNoise):
    """(epsilon, delta)-differential privacy for each sample, against its replacement by any other.

    A sample is one row of a batch's features or of a lone matrix; a vector or a whole state dict
    is one sample, as is all of the data with `per_sample=False`. Each is clipped to a Euclidean
    norm of `sensitivity / 2`. `sigma` is the noise's standard deviation.
    """

    _norm_order = 2

    def __init__(
        self,
        epsilon: float,
        delta: float,
        sensitivity: float,
        *,
        per_sample: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(epsilon, sensitivity, per_sample, seed)
        self.delta = positive_number("delta", delta)
        if self.delta >= 1:
            raise ValueError(f"delta is a probability and must be less than 1, not {delta}.")
        self.sigma = self.sensitivity * _analytic_sigma(self.epsilon, self.delta)

    def __repr__(self) -> str:
        return (
            f"Gaussian(epsilon={self.epsilon}, delta={self.delta}, sensitivity={self.sensitivity})"
        )

    def _noise(self, shape: torch.Size) -> tuple[float, torch.Tensor]:
        return self.sigma, self._entropy.normal(shape)


def _analytic_sigma(epsilon: float, delta: float) -> float:
    """The least noise that meets the exact condition of Balle and Wang (2018), at sensitivity 1."""

    def suffices(sigma: float) -> bool:
        # Phi(1/2s - es) - exp(e) Phi(-1/2s - es) <= delta, in logarithms so that nothing overflows.
        first = log_ndtr(0.5 / sigma - epsilon * sigma)
        second = epsilon + log_ndtr(-0.5 / sigma - epsilon * sigma)
        if first <= math.log(delta):
            return True
        return bool(
            second < first and first + math.log(-math.expm1(second - first)) <= math.log(delta)
        )

    low, high = 0.0, 1.0
    while not suffices(high):
        low, high = high, 2 * high
    while high - low > 1e-13 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


class Laplace(_AdditiveNoise):
    """epsilon-differential privacy for each sample, against its replacement by any other.

    Samples are as for `Gaussian`, and each is clipped to an L1 norm of `sensitivity / 2`.
    `scale` is the noise's scale.
    """

    _norm_order = 1

    def __init__(
        self,
        epsilon: float,
        sensitivity: float,
        *,
        per_sample: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(epsilon, sensitivity, per_sample, seed)
        self.scale = self.sensitivity / self.epsilon

    def __repr__(self) -> str:
        return f"Laplace(epsilon={self.epsilon}, sensitivity={self.sensitivity})"

    def _noise(self, shape: torch.Size) -> tuple[float, torch.Tensor]:
        return self.scale, self._entropy.laplace(shape)


class RandomizedResponse(Noise):
    """epsilon-differential privacy for each categorical value, by symmetric unary encoding.

    With `num_classes`, each class index becomes a one-hot row of bits along a new last axis.
    Without, the values must be bits already. Each bit then flips with `flip_probability`. Of a
    batch this takes the features, or the labels instead with `labels=True`.
    """

    def __init__(
        self,
        epsilon: float,
        num_classes: int | None = None,
        *,
        labels: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(epsilon, seed)
        self.num_classes = num_classes
        if num_classes is not None:
            self.num_classes = whole_number("num_classes", num_classes, 2)
        self.labels = labels
        # Two one-hot rows differ in two bits, so each bit gets half of epsilon.
        odds = math.exp(-self.epsilon / 2)
        self.flip_probability = odds / (1 + odds)

    def __repr__(self) -> str:
        return f"RandomizedResponse(epsilon={self.epsilon}, num_classes={self.num_classes})"

    def estimate(self, bits: Any) -> torch.Tensor:
        """An unbiased estimate of each class's frequency, from decoded rows of bits."""
        mean = torch.as_tensor(as_tensors(bits)).double().mean(dim=0)
        return (mean - self.flip_probability) / (1 - 2 * self.flip_probability)

    def _encode(self, tree: Tree) -> tuple[Tree, Any]:
        def chosen(place: Any) -> bool:
            return place.pair is None or place.is_label == self.labels

        indices = [index for index, place in enumerate(tree.places) if chosen(place)]
        missed = [place for _, place in tree.others if chosen(place)]
        if missed or not indices:
            raise TypeError(
                "RandomizedResponse works on dense tensors and arrays of numbers"
                + (f", which {missed[0]} is not." if missed else ", and found none.")
                + " Convert the data with torch.tensor() first."
            )
        for index in indices:
            bits = self._unary(tree.tensors[index], str(tree.places[index]))
            flips = self._entropy.uniform(bits.shape) < self.flip_probability
            tree.tensors[index] = (bits.bool() ^ flips).to(bits.dtype)
        return tree, repr(self)

    def _unary(self, tensor: torch.Tensor, where: str) -> torch.Tensor:
        values = tensor.double()
        count = self.num_classes or 2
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
