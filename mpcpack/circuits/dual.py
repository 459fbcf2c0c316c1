"""Arrays that carry floats and the integers that stand for them through the same operations."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mpcpack.circuits.graph import Shape, multiply
from mpcpack.circuits.nodes import refuse_overflow
from mpcpack.circuits.quantizer import (
    Grid,
    Quantizer,
    calibrate,
    check_key,
    from_grid,
    grid_under,
    largest_code,
    to_grid,
)
from mpcpack.circuits.tracing import Tracer, as_floats, as_integers, seen

# An addend may grow by this many bits if that lets the other keep its integers unrounded.
_SPARE_BITS = 2


class DualArray:
    """Floats, integers, or both.

    Where there are integers, they alone decide every later integer; `float_array` then follows
    along for comparison. `key` names the calibrated key that made `int_array`. Without it, the
    first operation finds the scale from `float_array` and keeps it under its own key.
    """

    def __init__(
        self,
        float_array: Any = None,
        int_array: Any = None,
        quantizer: Quantizer | None = None,
        n_bits: int | None = None,
        *,
        key: str | None = None,
    ) -> None:
        if float_array is None and int_array is None:
            raise ValueError("A DualArray needs a float_array, an int_array or both.")
        if quantizer is None:
            quantizer = Quantizer() if n_bits is None else Quantizer(n_bits)
        elif n_bits not in (None, quantizer.n_bits):
            raise ValueError(f"n_bits is {n_bits}, but the quantizer has {quantizer.n_bits}.")
        self.quantizer = quantizer
        self.float_array = None if float_array is None else as_floats(float_array, "float_array")
        self.int_array = None if int_array is None else as_integers(int_array, "int_array")
        self._grid: Grid | None = None
        self._is_computed = False
        self._made_under: str | None = None
        if key is not None:
            self.int_array, self._grid = self._integers(key)

    @property
    def shape(self) -> Shape:
        array: Any = self.float_array if self.int_array is None else self.int_array
        return array.shape

    def __repr__(self) -> str:
        return f"DualArray(float_array={self.float_array!r}, int_array={self.int_array!r})"

    def quantize(self, key: str, is_symmetric: bool | None = None) -> "DualArray":
        """Rounds to `n_bits`.

        By default the zero point is 0, except for computed floats that all have one sign:
        those would leave half of the codes unused.
        """
        if check_key(key) == self._made_under:
            raise ValueError(
                f"The key {key!r} holds the scale of the step that made these integers, so they "
                "would stay as wide as they are. Give this step a key of its own."
            )
        floats = self._floats(f"{key}_self")
        if is_symmetric is None and self._is_computed and self.int_array is None:
            values = seen(floats)
            is_symmetric = bool((values < 0).any() and (values > 0).any())
        integers = self.quantizer.quantize(floats, key, is_symmetric is not False)
        return self._result(self._shadow, integers, self.quantizer.scale_dict[key])

    def requant(self, key: str, is_symmetric: bool = True) -> "DualArray":
        """Brings integers that a sum or product has widened back to `n_bits`."""
        return self.quantize(key, is_symmetric)

    def dequantize(self, key: str) -> "DualArray":
        """The floats that the integers stand for, without the integers."""
        return self._result(self._floats(key))

    def exp(self, key: str) -> "DualArray":
        return self._map("exp", np.exp, key)

    def sqrt(self, key: str) -> "DualArray":
        return self._map("sqrt", np.sqrt, key)

    def truediv(self, denominator: Any, key: str) -> "DualArray":
        if isinstance(denominator, DualArray):
            return self.mul(denominator.rtruediv(1, f"{key}_denominator"), key)
        divisor = as_floats(denominator, "denominator")
        return self._map("truediv", lambda floats: floats / divisor, key)

    def rtruediv(self, numerator: Any, key: str) -> "DualArray":
        if isinstance(numerator, DualArray):
            return numerator.truediv(self, key)
        dividend = as_floats(numerator, "numerator")
        return self._map("rtruediv", lambda floats: dividend / floats, key)

    def add(self, other: Any, key: str, requant: bool = True) -> "DualArray":
        """Adds on a common scale. With `requant=False`, two different scales are an error."""
        return self._combine(operator.add, self._operand(other), check_key(key), requant)

    def sub(self, other: Any, key: str, requant: bool = True) -> "DualArray":
        """Subtracts on a common scale. With `requant=False`, two different scales are an error."""
        return self._combine(operator.sub, self._operand(other), check_key(key), requant)

    def mul(self, other: Any, key: str) -> "DualArray":
        return self._product("mul", self._operand(other), check_key(key))

    def matmul(self, other: Any, key: str) -> "DualArray":
        return self._product("matmul", self._operand(other), check_key(key))

    def linear(self, weight: Any, bias: Any, key: str) -> "DualArray":
        """`self @ weight + bias`, accumulated at full width and then rounded to `n_bits`."""
        total = self.matmul(weight, f"{check_key(key)}_matmul")
        if bias is not None:
            bias = self._operand(bias)
            assert total._grid is not None
            offset = bias._rescaled(total._grid[0], f"{key}_bias")
            floats = _if_known(operator.add, total._shadow, bias._shadow)
            total = self._result(floats, total.int_array + offset, total._grid)
        return total.requant(key)

    def sum(self, key: str, axis: Any = None, keepdims: bool = False) -> "DualArray":
        def total(values: Any) -> Any:
            return np.sum(values, axis=axis, keepdims=bool(keepdims))

        integers, scale = self._centred(f"{check_key(key)}_self")
        return self._result(_if_known(total, self._shadow), total(integers), (scale, 0), key)

    def max(self, key: str, axis: Any = None, keepdims: bool = False) -> "DualArray":
        return self._keep_grid(lambda a: np.max(a, axis=axis, keepdims=bool(keepdims)), key)

    def transpose(self, axes: Any, key: str) -> "DualArray":
        return self._keep_grid(lambda values: np.transpose(values, axes), key)

    def reshape(self, newshape: Any, key: str) -> "DualArray":
        return self._keep_grid(lambda values: np.reshape(values, newshape), key)

    def expand_dims(self, key: str, axis: int = 0) -> "DualArray":
        return self._keep_grid(lambda values: np.expand_dims(values, axis), key)

    def slice_array(self, indices: Any, key: str, axis: int = 0) -> "DualArray":
        """The entries at `indices`, which are flattened, along an axis."""
        return self._keep_grid(lambda values: np.take(values, np.ravel(indices), axis=axis), key)

    def enc_split(self, n: int, axis: int, key: str) -> tuple["DualArray", ...]:
        """`n` equal parts along an axis."""
        length = self.shape[axis]
        if n < 1 or length % n:
            raise ValueError(f"Cannot split an axis of length {length} into {n} equal parts.")
        whole = self._keep_grid(lambda values: values, key)
        return tuple(whole.slice_array(part, key, axis) for part in np.split(np.arange(length), n))

    @property
    def _shadow(self) -> Any:
        """The floats that follow the integers along, if there are any for this very array."""
        floats = self.float_array
        is_usable = not isinstance(floats, Tracer | None) and floats.shape == self.shape
        return floats if is_usable else None

    def _result(
        self, floats: Any, integers: Any = None, grid: Grid | None = None, key: str | None = None
    ) -> "DualArray":
        result = DualArray(floats, integers, self.quantizer)
        result._grid, result._is_computed, result._made_under = grid, True, key
        if key is not None and grid is not None:
            self.quantizer.scale_dict.setdefault(key, grid)
        return result

    def _operand(self, other: Any) -> "DualArray":
        return other if isinstance(other, DualArray) else DualArray(other, None, self.quantizer)

    def _integers(self, key: str) -> tuple[Any, Grid]:
        """The integers and their grid. The key keeps it, for runs that start from bare integers."""
        check_key(key)
        if self.int_array is None:
            return self.quantizer.quantize(self.float_array, key), self.quantizer.scale_dict[key]
        if self._grid is None:
            return self.int_array, grid_under(self.quantizer, key, self.int_array, self.float_array)
        self.quantizer.scale_dict.setdefault(key, self._grid)
        return self.int_array, self._grid

    def _centred(self, key: str) -> tuple[Any, float]:
        integers, (scale, zero_point) = self._integers(key)
        return (integers - zero_point if zero_point else integers), scale

    def _floats(self, key: str) -> Any:
        check_key(key)
        return self.float_array if self.int_array is None else from_grid(*self._integers(key))

    def _own_scale(self, key: str) -> float | None:
        return None if self.int_array is None else self._integers(key)[1][0]

    def _rescaled(self, scale: float, key: str) -> Any:
        if self._own_scale(key) == scale:
            return self._centred(key)[0]
        return to_grid(self._floats(key), (scale, 0), key)

    def _map(self, name: str, function: Callable[[Any], Any], key: str) -> "DualArray":
        with np.errstate(all="ignore"):
            floats = function(self._floats(key))
        if not isinstance(floats, Tracer) and not np.isfinite(floats).all():
            raise ValueError(
                f"{name} under the key {key!r} gives infinity or NaN. Rounding can make a small "
                "operand zero or negative: add a constant to it first, or use more bits."
            )
        return self._result(floats)

    def _keep_grid(self, function: Callable[[Any], Any], key: str) -> "DualArray":
        integers, grid = self._integers(key)
        return self._result(_if_known(function, self._shadow), function(integers), grid)

    def _product(self, op: str, other: "DualArray", key: str) -> "DualArray":
        left, left_scale = self._centred(f"{key}_self")
        right, right_scale = other._centred(f"{key}_other")
        if not isinstance(left, Tracer) and not isinstance(right, Tracer):
            refuse_overflow(op, left, right)
        floats = _if_known(lambda a, b: multiply(op, a, b), self._shadow, other._shadow)
        return self._result(floats, multiply(op, left, right), (left_scale * right_scale, 0), key)

    def _combine(
        self, function: Callable[[Any, Any], Any], other: "DualArray", key: str, requant: bool
    ) -> "DualArray":
        operands = [(self, f"{key}_self"), (other, f"{key}_other")]
        own = [array._own_scale(name) for array, name in operands]
        scales = [scale for scale in own if scale is not None]
        if not requant and len(set(scales)) > 1:
            raise ValueError(
                f"The operands under the key {key!r} have the scales {own[0]:g} and {own[1]:g}. "
                "Leave out requant=False, or quantize both under one key."
            )
        if scales and (own[0] == own[1] or not requant):
            scale = scales[0]
        elif key in self.quantizer.scale_dict:
            scale = self.quantizer.scale_dict[key][0]
        else:
            values = [seen(array._floats(name)).ravel() for array, name in operands]
            scale = _common_scale(np.concatenate(values), scales, self.quantizer.n_bits, key)
        integers = function(*(array._rescaled(scale, name) for array, name in operands))
        floats = _if_known(function, self._shadow, other._shadow)
        return self._result(floats, integers, (scale, 0), key)


def _if_known(function: Callable[..., Any], *arrays: Any) -> Any:
    return None if any(array is None for array in arrays) else function(*arrays)


def _common_scale(values: np.ndarray, scales: list[float], n_bits: int, key: str) -> float:
    joint, _ = calibrate(values, n_bits, True, key)
    finest = joint * largest_code(n_bits) / largest_code(n_bits + _SPARE_BITS)
    return min([joint, *(scale for scale in scales if scale >= finest)])
