"""Puts together again the GELUs, norms, rsqrts and gradient stops that were exported in pieces.

The pieces leave fixed point's range where the whole does not: a cube overflows, and the square of
a small deviation vanishes.
"""

from collections.abc import Callable, Container

import torch
from torch.nn import functional

from mpcpack.models.export import detaching
from mpcpack.models.onnx.reading import Reading
from mpcpack.models.onnx.secrecy import looks_typed
from mpcpack.models.program import Operation

_POINTS = torch.linspace(-8, 8, 65, dtype=torch.float64)
_GELUS = {form: functional.gelu(_POINTS, approximate=form) for form in ("none", "tanh")}
_MINUS_HALF = "mpcpack.minus_half"
_CENTRING = ("Sub", "ReduceMean", "Reshape")
_POINTWISE: dict[str, tuple[int, Callable[..., torch.Tensor]]] = {
    "Add": (2, torch.add),
    "Mul": (2, torch.mul),
    "Div": (2, torch.div),
    "Pow": (2, torch.pow),
    "Erf": (1, torch.erf),
    "Sqrt": (1, torch.sqrt),
    "Tanh": (1, torch.tanh),
}


class _Graph:
    def __init__(self, reading: Reading, named: Container[str] | None) -> None:
        self.is_file, named = named is None, named or ()
        tensors = reading.initializers | reading.literals
        self._constants = {name: tensor for name, tensor in tensors.items() if name not in named}
        self._makers = {name: step for step in reading.steps for name in step.outputs}

    def maker(self, name: str, op: str, inputs: int = 1) -> Operation | None:
        step = self._makers.get(name)
        return step if step and step.op == op and len(step.inputs) >= inputs else None

    def constant(self, name: str) -> torch.Tensor | None:
        for op in ("Cast", "Identity", "Reshape"):
            if step := self.maker(name, op):
                inner = self.constant(step.inputs[0])
                return None if inner is None or (op == "Reshape" and inner.numel() > 1) else inner
        return self._constants.get(name)

    def number(self, name: str) -> float | None:
        tensor = self.constant(name)
        return float(tensor) if tensor is not None and tensor.numel() == 1 else None

    def squared(self, name: str) -> str | None:
        if (step := self.maker(name, "Pow", 2)) and self.number(step.inputs[1]) == 2:
            return step.inputs[0]
        step = self.maker(name, "Mul", 2)
        return step.inputs[0] if step and step.inputs[0] == step.inputs[1] else None

    def inverted(self, name: str) -> str | None:
        if (step := self.maker(name, "Div", 2)) and self.number(step.inputs[0]) == 1:
            return step.inputs[1]
        step = self.maker(name, "Reciprocal")
        return step.inputs[0] if step else None

    def same(self, a: str, b: str, depth: int = 6) -> bool:
        """Whether two values are computed alike. `x.var()` takes a mean of its own."""
        a, b = self.uncast(a), self.uncast(b)
        if a == b:
            return True
        if a in self._constants and b in self._constants:
            return self._constants[a].equal(self._constants[b])
        one, other = self._makers.get(a), self._makers.get(b)
        if not (depth and one and other and one.op in _CENTRING):
            return False
        return (
            (one.op, one.attributes) == (other.op, other.attributes)
            and len(one.inputs) == len(other.inputs)
            and all(
                self.same(p, q, depth - 1) for p, q in zip(one.inputs, other.inputs, strict=True)
            )
        )

    def uncast(self, name: str) -> str:
        step = self.maker(name, "Cast")
        return self.uncast(step.inputs[0]) if step and step.attributes.get("to") == 1 else name


def _rms_settings(graph: _Graph, x: str, divisor: str) -> dict[str, object] | None:
    """The axes and epsilon, if the divisor is sqrt(mean(x^2) + epsilon)."""
    root = graph.maker(divisor, "Sqrt")
    padded = root and graph.maker(root.inputs[0], "Add", 2)
    for first, second in [padded.inputs[:2], padded.inputs[1::-1]] if padded else ():
        mean, epsilon = graph.maker(first, "ReduceMean"), graph.number(second)
        if not mean or epsilon is None or not 0 <= epsilon <= 0.01:
            continue
        if graph.is_file and not looks_typed(epsilon):
            continue
        given = graph.constant(mean.inputs[1]) if mean.inputs[1:] else None
        axes = mean.attributes.get("axes") if given is None else given.reshape(-1).tolist()
        base = graph.squared(mean.inputs[0])
        if axes and mean.attributes.get("keepdims", 1) and base and graph.same(base, x):
            return {"axes": axes, "epsilon": epsilon}
    return None


def _fuse_rms(graph: _Graph, step: Operation) -> None:
    a, b = step.inputs
    quotients = [(a, b)] if step.op == "Div" else [(a, graph.inverted(b)), (b, graph.inverted(a))]
    for x, divisor in quotients:
        if divisor and (settings := _rms_settings(graph, x, divisor)):
            step.op, step.inputs, step.attributes = "mpcpack::UnitRms", [x], settings
            return


def _fuse_rsqrts(graph: _Graph, reading: Reading) -> None:
    for step in reading.steps:
        divisor = graph.inverted(step.outputs[0]) if step.outputs else None
        root = graph.maker(divisor, "Sqrt") if divisor else None
        # A dividend with axes of its own would broadcast the result.
        if root and not any(t.dim() for t in map(graph.constant, step.inputs) if t is not None):
            reading.literals[_MINUS_HALF] = torch.tensor(-0.5)
            step.op, step.inputs = "Pow", [root.inputs[0], _MINUS_HALF]
            step.integers = [False, False]


def _fuse_gelus(graph: _Graph, steps: list[Operation]) -> None:
    """Finds a GELU by its values, since every library writes it in another order."""
    curves: dict[str, tuple[str | None, torch.Tensor]] = {}  # each value as a function of a root

    def curve_of(name: str) -> tuple[str | None, torch.Tensor]:
        if (number := graph.number(name)) is not None:
            return None, torch.tensor(number, dtype=torch.float64)
        return curves.get(name, (name, _POINTS))

    for step in steps:
        arity, function = _POINTWISE.get(step.op, (0, torch.add))
        if len(step.inputs) != arity or not arity or any(step.integers[:1]) or step.attributes:
            continue
        operands = [curve_of(name) for name in step.inputs]
        roots = {root for root, _ in operands if root is not None}
        if len(roots) > 1:
            continue
        root, values = next(iter(roots), None), function(*(values for _, values in operands))
        curves[step.outputs[0]] = root, values
        for form, gelu in _GELUS.items():
            if root and torch.allclose(values, gelu, rtol=0, atol=1e-5):
                step.op, step.inputs, step.attributes = "Gelu", [root], {"approximate": form}


def _fuse_stop(graph: _Graph, step: Operation) -> None:
    condition, x, other = step.inputs
    number = graph.number(other) if graph.number(condition) == 1 else None
    if number is not None and (settings := detaching.settings_of(number)):
        step.op, step.inputs, step.attributes = "Identity", [x], {**settings}
        step.integers = [False]


def fuse(reading: Reading, named: Container[str] | None) -> None:
    """Tensors that are `named` belong to the model, so their values must not decide anything."""
    graph = _Graph(reading, named)
    for step in reading.steps:
        if step.op == "Where" and len(step.inputs) == 3 and not step.attributes:
            _fuse_stop(graph, step)
        elif step.op in ("Div", "Mul") and len(step.inputs) == 2 and not step.attributes:
            _fuse_rms(graph, step)
    _fuse_gelus(graph, reading.steps)
    _fuse_rsqrts(graph, reading)
