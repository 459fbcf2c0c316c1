"""Draws a tensor's stand-in, knowing only its rough magnitude and whether it has one sign."""

import math

import ml_dtypes
import numpy as np

_USUAL_MAGNITUDE = 2.0**-6
_MASKED = -1e4
_LARGEST_REDRAWN = 1 << 12
_MOST_DRAWS = 20


def is_integer(dtype: np.dtype) -> bool:
    return "int" in dtype.name or dtype.kind == "b"  # the name also finds ml_dtypes' int4


class Randomiser:
    def __init__(self, seed: int | None) -> None:
        self._generator = np.random.default_rng(seed)
        self._scalars: dict[tuple[str, bytes], np.ndarray] = {}

    def stand_in(self, values: np.ndarray, *, positive: bool = False) -> np.ndarray:
        if values.size > 1:
            return self._unlike(values, positive)
        # Copies of one scale stay equal, or runtimes stop fusing a quantize and its dequantize.
        key = (f"{values.dtype}{positive}", values.tobytes())
        if key not in self._scalars:
            self._scalars[key] = self._unlike(values, positive)
        return self._scalars[key].reshape(values.shape)

    def codes(self, values: np.ndarray) -> np.ndarray:
        """Within the same range, since they index a table."""
        low, high = float(values.min()), float(values.max())
        drawn = self._generator.uniform(low, high + is_integer(values.dtype), values.shape)
        return (np.floor(drawn) if is_integer(values.dtype) else drawn).astype(values.dtype)

    def _unlike(self, values: np.ndarray, positive: bool) -> np.ndarray:
        if values.dtype.kind == "c":
            parts = self._unlike(values.real, False) + 1j * self._unlike(values.imag, False)
            return np.asarray(parts, values.dtype)
        if values.dtype.kind == "b":
            return self._generator.random(values.shape) < np.array(0.5)
        numbers = values.astype(np.float64 if values.itemsize > 4 else np.float32).ravel()
        # A small tensor can hit its old extremes by chance, and would look as if it had leaked.
        for _ in range(_MOST_DRAWS if values.size <= _LARGEST_REDRAWN else 1):
            if is_integer(values.dtype):
                drawn = self._integers(numbers, values.dtype)
            else:
                drawn = self._floats(numbers, values.dtype, positive)
            extremes = [float(drawn.min()), float(drawn.max())]
            if not np.isclose(extremes, [numbers.min(), numbers.max()], 0.02, 0).any():
                break
        return drawn.reshape(values.shape)

    def _floats(self, numbers: np.ndarray, dtype: np.dtype, positive: bool) -> np.ndarray:
        limits = ml_dtypes.finfo(dtype)
        largest, smallest = float(limits.max), float(limits.smallest_subnormal)
        numbers, count = _without_masking(numbers), numbers.size
        magnitude = min(_root_mean_square(numbers) or _USUAL_MAGNITUDE, largest / 2)
        if positive or (numbers >= 0).all() or (numbers <= 0).all():
            # Within the same power of two: a variance stays positive and a probability under 1.
            drawn = self._generator.uniform(0.5, 1, count) * 2.0 ** math.ceil(math.log2(magnitude))
            drawn = drawn.clip(smallest, largest) * (1 if positive or (numbers >= 0).all() else -1)
            return drawn.astype(dtype)
        # Never above the original: at full size, ResNet-50's logits come close to float16's limit.
        spread = 2.0 ** (round(math.log2(magnitude)) - 0.5)
        drawn = self._generator.standard_normal(count, numbers.dtype)
        with np.errstate(over="ignore"):
            drawn *= spread
        return drawn.clip(-largest, largest, out=drawn).astype(dtype, copy=False)

    def _integers(self, numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
        limits = ml_dtypes.iinfo(dtype)
        mean = float(numbers.mean(dtype=np.float64))
        spread = _root_mean_square(numbers - mean) or abs(mean) / 8
        spread = 2.0 ** math.floor(math.log2(max(spread, 2)))
        drawn = self._generator.normal(round(mean / spread) * spread, spread, numbers.size)
        is_mixed = numbers.min() < 0 < numbers.max() or not numbers.any()
        if not is_mixed and limits.min < 0:
            drawn = np.copysign(drawn, mean)
        rounded = drawn.round().clip(max(limits.min, -(2**62)), min(limits.max, 2**62))
        if numbers.all():  # it may be a divisor
            rounded = np.where(rounded == 0, np.copysign(1, drawn) if limits.min else 1, rounded)
        return rounded.astype(np.int64).astype(dtype)


def _without_masking(numbers: np.ndarray) -> np.ndarray:
    """Leaves out NaN, infinities, and the huge negative numbers of a mask that was folded in."""
    if not (finite := np.isfinite(numbers)).all():
        numbers = numbers[finite]
    if numbers.size and numbers.min() <= _MASKED and abs(numbers.max()) < -_MASKED / 10:
        return numbers[numbers > _MASKED]
    return numbers


def _root_mean_square(numbers: np.ndarray) -> float:
    peak = float(max(numbers.max(initial=0), -numbers.min(initial=0)))
    return peak and peak * math.sqrt(np.square(numbers / peak).mean(dtype=np.float64))
