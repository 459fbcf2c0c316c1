"""Puts together again the GELUs, norms, rsqrts and gradient stops that were exported in pieces.

The pieces leave fixed point's range where the whole does not: a cube overflows, and the square of
a small deviation vanishes.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.models.export import detaching
from mpcpack.models.onnx.reading import Reading
from mpcpack.models.onnx.secrecy import looks_typed
from mpcpack.models.program import Operation

_POINTS = torch.linspace(-8, 8, 65, dtype=torch.float64)
_GELUS = {form: functional.gelu(_POINTS, approximate=form) for form in ("none", "tanh")}
_MINUS_HALF = "mpcpack.minus_half"
_POINTWISE: dict[tuple[str, int], Callable[..., Tensor]] = {
    **{(op, 2): getattr(torch, op.lower()) for op in ("Add", "Div", "Mul", "Pow")},
    **{(op, 1): getattr(torch, op.lower()) for op in ("Erf", "Sqrt", "Tanh")},
}


@dataclass(eq=False)
class _Term:
    """A value as a formula, for `match`. An input or a weight has no operator."""

    op: str
    operands: list["_Term"]
    name: str
    attributes: dict[str, Any] = field(default_factory=dict)
    constant: Tensor | None = None
    curve: tuple[str | None, Tensor] | None = None  # as a function of one earlier value

    @property
    def number(self) -> float | None:
        constant = self.constant
        return float(constant) if constant is not None and constant.numel() == 1 else None


def _term(step: Operation, operands: list[_Term]) -> _Term:
    """A square, an inverse and a quotient each get one spelling."""
    term = _Term(step.op, operands, step.outputs[0], step.attributes, None, _curve(step, operands))
    match step.op, operands:
        case ("Cast" | "Identity", [x]) | ("Reshape", [_Term(number=float()) as x, _]):
            term.constant = x.constant
        case ("Reciprocal", [x]) | ("Div", [_Term(number=1), x]):
            term.op, term.operands = "inverse", [x]
        case "Pow", [x, _Term(number=2)]:
            term.op, term.operands = "square", [x]
        case "Mul", [x, y] if x is y:
            term.op, term.operands = "square", [x]
        case "Mul", [x, _Term("inverse", [divisor])] | [_Term("inverse", [divisor]), x]:
            term.op, term.operands = "Div", [x, divisor]
    return term


def _curve(step: Operation, operands: list[_Term]) -> tuple[str | None, Tensor] | None:
    """A GELU is found by its values, since every library writes it in another order."""
    function = _POINTWISE.get((step.op, len(operands)))
    if function is None or any(step.integers[:1]) or step.attributes:
        return None
    curves = [
        x.curve or (x.name, _POINTS) if x.number is None else (None, _POINTS.new_tensor(x.number))
        for x in operands
    ]
    root, *others = {root for root, _ in curves if root} or [None]
    return None if others else (root, function(*(values for _, values in curves)))


def _same(a: _Term, b: _Term, depth: int = 8) -> bool:
    """Whether two values are centred alike. `x.var()` takes a mean of its own."""
    match a, b:
        case _ if a is b or not depth:
            return a is b
        case (_Term("Cast", [x], _, {"to": 1}), y) | (y, _Term("Cast", [x], _, {"to": 1})):
            return _same(x, y, depth - 1)
        case _Term("", constant=Tensor() as one), _Term("", constant=Tensor() as other):
            return one.equal(other)
    return (
        a.op in ("Sub", "ReduceMean", "Reshape")
        and (a.op, a.attributes, len(a.operands)) == (b.op, b.attributes, len(b.operands))
        and all(_same(p, q, depth - 1) for p, q in zip(a.operands, b.operands, strict=True))
    )


def _rms_settings(x: _Term, mean: _Term, epsilon: float, is_file: bool) -> dict[str, Any] | None:
    """The axes and epsilon, if these make the mean square that normalizes x."""
    if not 0 <= epsilon <= 0.01 or (is_file and not looks_typed(epsilon)):
        return None
    match mean:
        case _Term("ReduceMean", [_Term("square", [base]), *given]) if _same(base, x):
            listed = given[0].constant if given else None
            axes = mean.attributes.get("axes") if listed is None else listed.reshape(-1).tolist()
            if axes and mean.attributes.get("keepdims", 1):
                return {"axes": axes, "epsilon": epsilon}
    return None


def _whole(term: _Term, is_file: bool) -> tuple[str, list[str], dict[str, Any]] | None:
    """The operator, inputs and attributes of one step that does all of this."""
    match term:
        case _Term("Div", [x, _Term("Sqrt", [_Term("Add", [a, b])])]):
            mean, epsilon = (b, a.number) if b.number is None else (a, b.number)
            if epsilon is not None and (settings := _rms_settings(x, mean, epsilon, is_file)):
                return "mpcpack::UnitRms", [x.name], settings
    root, values = term.curve or (None, _POINTS)
    for form, gelu in _GELUS.items():
        if root and torch.allclose(values, gelu, rtol=0, atol=1e-5):
            return "Gelu", [root], {"approximate": form}
    return None


def fuse(reading: Reading, named: Container[str] | None) -> None:
    """Tensors that are `named` belong to the model, so their values must not decide anything."""
    constants = {name: x for name, x in reading.tensors.items() if name not in (named or ())}
    terms: dict[str, _Term] = {}
    for step in (step for step in reading.steps if step.outputs):
        operands = [
            terms.setdefault(name, _Term("", [], name, constant=constants.get(name)))
            for name in step.inputs
        ]
        terms[step.outputs[0]] = term = _term(step, operands)
        match term:
            case _ if step.attributes:
                pass
            case _Term("Where", [_Term(number=1), x, _Term(number=float(mark))]):
                if settings := detaching.settings_of(mark):
                    step.op, step.inputs, step.attributes = "Identity", [x.name], {**settings}
                    step.integers, term.constant = [False], x.constant
            # A dividend with axes of its own would broadcast the result.
            case _Term("inverse", [_Term("Sqrt", [x])]):
                if (one := operands[0].constant) is None or not one.dim():
                    reading.tensors[_MINUS_HALF] = torch.tensor(-0.5)
                    step.op, step.inputs, step.integers = "Pow", [x.name, _MINUS_HALF], [False] * 2
            case _ if whole := _whole(term, named is None):
                step.op, step.inputs, step.attributes = whole
