"""The stand-in for a secret array that a function receives while it is compiled.

Integer sums and products become nodes. Any other element-wise work, in floats or not, piles up
as a formula of one node, and turns into a single look-up when its integers are needed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partialmethod
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mpcpack.circuits import nodes
from mpcpack.circuits.nodes import Node, current_site

_ARITHMETIC: dict[Any, str] = {np.add: "add", np.subtract: "sub", np.multiply: "mul"}
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
_LOGIC = (np.logical_and, np.logical_or, np.logical_xor)
_MOVES = (
    *(np.reshape, np.transpose, np.expand_dims, np.squeeze, np.ravel, np.take, np.swapaxes),
    *(np.moveaxis, np.flip, np.roll, np.repeat, np.tile, np.broadcast_to),
)
_METHODS = (np.sum, np.max, np.amax, np.min, np.amin, np.mean, np.clip, np.round, np.around)


def _unsupported(what: str, advice: str) -> NoReturn:
    raise TypeError(f"A circuit cannot {what} ({current_site()}). {advice}")


class Tracer(NDArrayOperatorsMixin):
    """`dtype` is what NumPy would give: `+` and `~` mean other things for booleans, for example."""

    def __init__(self, source: Node, dtype: Any = np.int64, formula: Node | None = None) -> None:
        self.source, self.formula, self.dtype = source, formula, np.dtype(dtype)
        self.samples, self.shape = (formula or source).samples, (formula or source).shape
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    @cached_property
    def node(self) -> Node:
        if not _is_integer(self):
            _unsupported("hold this float value", _ROUND_FIRST)
        return nodes.lookup(self.source, self.formula) if self.formula else self.source

    def __repr__(self) -> str:
        return f"<secret {self.dtype}{list(self.shape)}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A secret scalar has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tracer"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> NoReturn:
        _unsupported("branch on a secret value", "Use np.where(condition, a, b).")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _unsupported(
            "turn a secret into a plain number, array or index",
            "Use NumPy's functions on it: np.stack() joins secrets and np.where() chooses.",
        )

    __int__ = __float__ = __index__ = __array__

    def __getitem__(self, index: Any) -> "Tracer":
        return self._move(np.ndarray.__getitem__, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _unsupported("assign to part of a secret", "Use np.where() or np.concatenate().")

    def _move(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> "Tracer":
        label = function.__name__.replace("__getitem__", "index")
        moved = nodes.rearrange([self.node], lambda at: function(at, *args, **options), label)
        return Tracer(moved, self.dtype)

    reshape = partialmethod(_move, np.ndarray.reshape)
    transpose = partialmethod(_move, np.ndarray.transpose)
    flatten = ravel = partialmethod(_move, np.ravel)
    T = property(lambda self: self.transpose())

    def astype(self, dtype: Any) -> "Tracer":
        if np.dtype(dtype) == self.dtype:
            return self
        if np.dtype(dtype) == np.int64 and self.formula is None:
            return Tracer(self.source)
        return _elementwise(np.ndarray.astype, self, np.dtype(dtype).name)

    def round(self, decimals: int = 0) -> "Tracer":
        return _elementwise(np.round, self, decimals)

    def clip(self, a_min: Any = None, a_max: Any = None) -> Any:
        raised: Any = self if a_min is None else np.maximum(self, a_min)
        return raised if a_max is None else np.minimum(raised, a_max)

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> "Tracer":
        total = nodes.reduction("sum", self.node, axis, keepdims)
        return _held_as(total, _result_dtype(np.sum, [self]))

    def max(self, axis: Any = None, *, keepdims: bool = False) -> "Tracer":
        return Tracer(nodes.reduction("max", self.node, axis, keepdims), self.dtype)

    def min(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return _held_as((-(-Tracer(self.node)).max(axis, keepdims=keepdims)).node, self.dtype)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        total = self.sum(axis, keepdims=keepdims)
        return total / (self.size // total.size)

    amax, amin, around = max, min, round

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        options.pop("out", None)  # `x += y` rebinds x to the result
        if method != "__call__" or options or ufunc.nout != 1:
            _unsupported(f"run this form of np.{ufunc.__name__}", _SEE_DOCS)
        if ufunc is np.matmul:
            product = nodes.matrix_product(*map(_as_node, operands))
            if all(map(_is_boolean, operands)):
                return Tracer(product) > 0
            return _computed(product, ufunc, operands)
        if ufunc is np.negative and self.formula is None and not _is_boolean(self):
            ufunc, operands = np.subtract, (0, self)
        if ufunc in _ARITHMETIC and _is_arithmetic(operands):
            node = nodes.operation(_ARITHMETIC[ufunc], list(map(_as_node, operands)))
            return _computed(node, ufunc, operands)
        if _have_one_source(operands):
            return _elementwise(ufunc, *operands)
        return _combine_secrets(ufunc, *operands)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        name = function.__name__
        if function in _MOVES:
            return args[0]._move(function, *args[1:], **options)
        if function in _METHODS:
            return getattr(args[0], name)(*args[1:], **options)
        if function in (np.concatenate, np.stack):
            return _join(args[0], lambda *parts: function(parts, *args[1:], **options), name)
        if function in (np.split, np.array_split):
            positions = np.arange(self.size).reshape(self.shape)
            return [self._move(np.take, at) for at in function(positions, *args[1:], **options)]
        if function is np.where and len(args) == 3:
            return _where(*args)
        if function is np.dot and all(np.ndim(operand) in (1, 2) for operand in args):
            return np.matmul(*args)
        if function in (np.shape, np.ndim, np.size):
            return function(np.empty(self.shape, bool), *args[1:], **options)
        return _unsupported(f"run np.{name}", _SEE_DOCS)


_ROUND_FIRST = "Round it first, with quantize(key) or np.rint(x).astype(np.int64)."
_SEE_DOCS = "Write it with sums, products, maxima and element-wise functions."


def _is_integer(value: Any) -> bool:
    return as_array(value).dtype.kind in "biu"


def _have_one_source(operands: Sequence[Any]) -> bool:
    return len({operand.source for operand in operands if isinstance(operand, Tracer)}) == 1


def _is_arithmetic(operands: Sequence[Any]) -> bool:
    """Whether to compute on the integers. Joining a formula is free, unless it needs more rows."""
    if not all(map(_is_integer, operands)) or all(map(_is_boolean, operands)):
        return False
    if not _have_one_source(operands):
        return True
    secrets = [operand for operand in operands if isinstance(operand, Tracer)]
    constants = [operand for operand in operands if not isinstance(operand, Tracer)]
    return all(secret.formula is None for secret in secrets) or any(map(np.ndim, constants))


def _is_boolean(value: Any) -> bool:
    return as_array(value).dtype == np.bool_


def _result_dtype(function: Callable[..., Any], operands: Sequence[Any]) -> np.dtype:
    def example(operand: Any) -> Any:
        if isinstance(operand, Tracer):
            return np.zeros(1, operand.dtype)
        return np.asarray(operand).flat[:1] if np.ndim(operand) else operand

    with np.errstate(all="ignore"):
        return np.dtype(function(*map(example, operands)).dtype)


def _held_as(node: Node, dtype: np.dtype) -> Tracer:
    # NumPy mixes int64 and uint64 in floats, which hold a circuit's integers exactly.
    return Tracer(node, dtype if dtype.kind in "biu" else np.int64)


def _computed(node: Node, ufunc: Any, operands: Sequence[Any]) -> Tracer:
    result = _held_as(node, _result_dtype(ufunc, operands))
    if result.dtype != np.int64:
        nodes.confine(node, result.dtype)
    return result


def _as_node(value: Any) -> Node:
    if isinstance(value, Tracer):
        return value.node
    if not _is_integer(value):
        _unsupported("hold this float constant", _ROUND_FIRST)
    return nodes.constant(value)


def _elementwise(function: Callable[..., Any], *operands: Any) -> Tracer:
    def argument(operand: Any) -> Any:
        if not isinstance(operand, Tracer):
            return operand
        if operand.formula or operand.dtype == np.int64:
            return operand.formula or operand.source
        return nodes.formula(np.ndarray.astype, operand.source, operand.dtype.name)

    formula = nodes.formula(function, *map(argument, operands))
    source = next(operand.source for operand in operands if isinstance(operand, Tracer))
    return Tracer(source, formula.samples.dtype, formula)


def _combine_secrets(ufunc: Any, left: Tracer, right: Tracer) -> Any:
    """Applies a ufunc to integers that no one table can reach."""
    first, second = Tracer(left.node), Tracer(right.node)
    if ufunc in (np.maximum, np.minimum):
        pair = _join([left, right], lambda *parts: np.stack(np.broadcast_arrays(*parts)), "stack")
        return pair.max(0) if ufunc is np.maximum else pair.min(0)
    if ufunc in _COMPARISONS:
        return ufunc(first - second, 0)
    if ufunc in _LOGIC or (_is_boolean(left) and _is_boolean(right)):
        both = 2 * Tracer(left.astype(bool).node) + Tracer(right.astype(bool).node)
        return ufunc(both > 1, both % 2 == 1)
    return _unsupported(
        f"apply np.{ufunc.__name__} to two different secrets",
        f"{_SEE_DOCS} To divide, multiply by the rounded reciprocal.",
    )


def _join(parts: Sequence[Any], move: Callable[..., Any], label: str) -> Tracer:
    node = nodes.rearrange([_as_node(part) for part in parts], move, label)
    return _held_as(node, np.result_type(*(as_array(part).dtype for part in parts)))


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if _have_one_source([condition, chosen, otherwise]):
        return _elementwise(np.where, condition, chosen, otherwise)
    dtype = _result_dtype(np.where, [condition, chosen, otherwise])
    condition = condition if isinstance(condition, Tracer) else np.asarray(condition)
    chosen, otherwise = (
        Tracer(value.node) if isinstance(value, Tracer) else _as_node(value).data
        for value in (chosen, otherwise)
    )
    result = otherwise + condition.astype(bool).astype(np.int64) * (chosen - otherwise)
    return _held_as(result.node, dtype)


def as_array(value: Any) -> Any:
    """A tracer as it is, and anything else, torch tensors included, as a NumPy array."""
    if isinstance(value, Tracer):
        return value
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def as_integers(value: Any, name: str) -> Any:
    array = as_array(value)
    if array.dtype.kind not in "biu":
        found = type(value).__name__ if array.dtype == object else array.dtype
        raise TypeError(
            f"{name} must hold integers, not {found}. Make them with "
            "Quantizer.quantize(values, key), or take a DualArray's int_array."
        )
    if array.dtype == np.uint64 and not nodes.fits(seen(array)).all():
        raise OverflowError(f"{name} holds an integer of more than {nodes.INTEGER_BITS} bits.")
    return array.astype(np.int64)


def as_floats(value: Any, name: str) -> Any:
    array = as_array(value)
    if array.dtype.kind not in "biuf":
        found = type(value).__name__ if array.dtype == object else array.dtype
        raise TypeError(f"{name} must hold real numbers, not {found}.")
    return array.astype(np.float64)


def seen(value: Any) -> np.ndarray:
    """The numbers to calibrate on: the array itself, or a tracer's values over the inputset."""
    return value.samples if isinstance(value, Tracer) else np.asarray(value)
