"""Scales and zero points, each calibrated once and kept under a key."""

import math
import os
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from mpcpack.circuits.nodes import fits
from mpcpack.circuits.tracing import Tracer, as_floats, as_integers, seen
from mpcpack.errors import PackError, explaining
from mpcpack.packing.container import check_version
from mpcpack.packing.files import atomic_write
from mpcpack.packing.values import pack_document, unpack_document

# A scale and a zero point: value = (integer - zero point) * scale.
Grid = tuple[float, int]

_KIND = "quantizer"
_VERSION = 1
_BIT_WIDTHS = range(2, 33)


class Quantizer:
    """Maps floats to integers of `n_bits` and back.

    The first use of a key calibrates it, and later uses keep what `scale_dict[key]` holds:
    `(scale, zero_point)`, where `value = (integer - zero_point) * scale`.
    """

    def __init__(self, n_bits: int = 8) -> None:
        if not isinstance(n_bits, Integral) or n_bits not in _BIT_WIDTHS:
            raise ValueError(f"n_bits must be a whole number from 2 to 32, not {n_bits!r}.")
        self.n_bits: int = int(n_bits)
        self.scale_dict: dict[str, Grid] = {}

    def __repr__(self) -> str:
        return f"<Quantizer of {self.n_bits} bits, calibrated for {list(self.scale_dict)}>"

    def quantize(
        self, float_array: Any, key: str, is_symmetric: bool = True, *, clip: bool = False
    ) -> Any:
        """The nearest integers. Values beyond the calibrated ones exceed `n_bits` unless clipped.

        Calibration with `is_symmetric` makes the zero point 0; without, it uses every code.
        """
        floats = as_floats(float_array, "float_array")
        if check_key(key) not in self.scale_dict:
            self.scale_dict[key] = calibrate(seen(floats), self.n_bits, is_symmetric, key)
        top = largest_code(self.n_bits) if clip else None
        return to_grid(floats, self.scale_dict[key], key, top)

    def dequantize(self, int_array: Any, float_array: Any = None, key: str | None = None) -> Any:
        """The floats that the integers stand for. A new key is calibrated from `float_array`."""
        if key is None and isinstance(float_array, str):
            float_array, key = None, float_array
        integers = as_integers(int_array, "int_array")
        return from_grid(integers, grid_under(self, check_key(key), integers, float_array))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        grids = {key: [float(scale), int(zero)] for key, (scale, zero) in self.scale_dict.items()}
        packed = pack_document(_KIND, {"version": _VERSION, "n_bits": self.n_bits, "keys": grids})
        with atomic_write(path, overwrite=overwrite) as file:
            file.write(packed)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Quantizer":
        with explaining(f"Cannot load a Quantizer from {path}. ", PackError):
            match unpack_document(Path(path).read_bytes(), _KIND):
                case {"version": int(version)} if version != _VERSION:
                    check_version("It", version, _VERSION)
                case {"version": int(), "n_bits": int(n_bits), "keys": dict(grids)} if (
                    n_bits in _BIT_WIDTHS and all(map(_is_entry, grids.items()))
                ):
                    quantizer = cls(n_bits)
                    quantizer.scale_dict = {key: tuple(grid) for key, grid in grids.items()}
                    return quantizer
            raise PackError("Its bit width, scales or zero points are not valid.")


def _is_entry(entry: Any) -> bool:
    match entry:
        case (str(), [float(scale), int(zero_point)]):
            return 0 < scale < math.inf and abs(zero_point) < 2**62
    return False


def check_key(key: Any) -> str:
    if not isinstance(key, str):
        raise TypeError(f"key must be a string that names this step, not {key!r}.")
    return key


def largest_code(n_bits: int) -> int:
    return 2 ** (n_bits - 1) - 1


def calibrate(values: np.ndarray, n_bits: int, is_symmetric: bool, key: str) -> Grid:
    if values.size == 0 or not np.isfinite(values).all():
        problem = "infinity or NaN" if values.size else "an empty array"
        raise ValueError(f"Cannot calibrate the key {key!r} on {problem}.")
    low, high = min(float(values.min()), 0.0), max(float(values.max()), 0.0)
    top, steps = largest_code(n_bits), 2**n_bits - 1
    scale = max(-low, high) / top if is_symmetric else high / steps - low / steps
    if scale == 0:
        return 1.0, 0
    if is_symmetric:
        return scale, 0
    # Rounding the zero point shifts the codes; stretch the scale so that both ends still fit.
    below = min(max(round(-low / scale), low < 0), steps - (high > 0))
    return max(-low / max(below, 1), high / max(steps - below, 1)), below - top - 1


def to_grid(floats: Any, grid: Grid, key: str, top: int | None = None) -> Any:
    scale, zero_point = grid
    with np.errstate(over="ignore"):
        codes = np.rint(floats / scale) + zero_point
    if top is not None:
        codes = np.clip(codes, -top - 1 if zero_point else -top, top)
    if not isinstance(codes, Tracer) and not fits(codes).all():
        raise ValueError(
            f"Cannot quantize {np.asarray(floats)[~fits(codes)].flat[0]} under the key {key!r}, "
            f"whose scale is {scale:g}: no integer stands for it."
        )
    return codes.astype(np.int64)


def from_grid(integers: Any, grid: Grid) -> Any:
    scale, zero_point = grid
    return (integers.astype(np.float64) - zero_point) * scale


def grid_under(quantizer: Quantizer, key: str, integers: Any, floats: Any) -> Grid:
    """The grid of integers that came without one: the key's, or else what the floats imply."""
    if key not in quantizer.scale_dict:
        codes = seen(integers).ravel()
        values = None if floats is None else seen(as_floats(floats, "float_array")).ravel()
        if values is None or values.size != codes.size:
            raise ValueError(
                f"The key {key!r} is not calibrated, so the scale of these integers is unknown "
                f"(calibrated: {list(quantizer.scale_dict)}). Say which key made them, as in "
                "DualArray(int_array=..., quantizer=..., key='input'), or run once with the "
                "float_array that they stand for."
            )
        quantizer.scale_dict[key] = _infer_grid(quantizer, codes, values, key)
    return quantizer.scale_dict[key]


def _infer_grid(quantizer: Quantizer, codes: np.ndarray, values: np.ndarray, key: str) -> Grid:
    calibrate(values, quantizer.n_bits, True, key)  # refuses what no scale can describe
    for scale, zero_point in quantizer.scale_dict.values():
        if np.array_equal(np.rint(values / scale) + zero_point, codes):
            return scale, zero_point
    codes = codes.astype(np.float64)
    zero_points = [0]
    if np.ptp(codes) and np.ptp(values):
        slope = np.cov(codes, values)[0, 1] / np.var(codes, ddof=1)
        zero_points += [round(codes.mean() - values.mean() / slope)] if slope > 0 else []
    fitted = []
    for zero_point in zero_points:
        steps = codes - zero_point
        scale = float(steps @ values / (steps @ steps)) if steps.any() else 1.0
        error = float(np.abs(steps * scale - values).max())
        if scale > 0 and error <= scale:
            return scale, zero_point
        # Integers that went through several roundings are more than a step off.
        if scale > 0 and error <= np.ptp(values) / 10:
            fitted.append((error, (scale, zero_point)))
    if not fitted:
        raise ValueError(
            f"Cannot calibrate the key {key!r}: no scale maps int_array to float_array. "
            "Calibrate with the floats that these integers were made from."
        )
    return min(fitted)[1]
