"""Decides which of a graph's tensors are weights, to be kept secret, and which are public.

An exporter may fold a weight into any constant, so a constant that could be one is treated as one.
A torch model's rehearsals show that its scalars are not. A file's are judged by their digits.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal

import torch

from mpcpack.models.onnx.reading import Reading
from mpcpack.models.operators.registry import OPERATORS
from mpcpack.models.program import Operation, Problem

# A setting is public. A cache is an input of a language model.
Role = Literal["parameter", "buffer", "setting", "cache"]

_LAYERS_WITH_WEIGHTS = {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "PRelu", "BatchNormalization"),
    *("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"),
}
_SETTINGS = {("Pow", 1), ("Clip", 1), ("Clip", 2), ("Pad", 2)}  # inputs that were once attributes
_RETYPING = ("Cast", "CastLike", "Identity")
_USUAL_SETTINGS = (0, 0.5, 1, 2, 3, 6)  # as in a root, a square, a cube and ReLU6
_UNBOUNDED = 1e8


def is_mask(tensor: torch.Tensor) -> bool:
    """Whether it holds only zeros and infinities, or numbers that stand for them."""
    huge = tensor.abs() >= _UNBOUNDED
    return bool(huge.any() and (huge | (tensor == 0)).all())


def looks_typed(number: float) -> bool:
    """Whether it has at most three digits, or is a small whole number, its inverse or its root.

    Training leaves such a number about once in a few thousand times.
    """
    size = abs(number)
    if not 1e-30 < size < 1e30 or math.frexp(size)[0] == 0.5:
        return True
    powers = [size**exponent for exponent in (1, -1, 2, -2, -4)]
    return math.isclose(size, float(f"{size:.3g}"), rel_tol=1e-7) or any(
        power <= 2048 and math.isclose(power, round(power), rel_tol=3e-7) for power in powers
    )


def expand_learned_fills(reading: Reading) -> None:
    """Takes a number that may be a weight out of ConstantOfShape's attribute, which is public."""
    for step in reading.steps:
        fill = step.attributes.get("value") if step.op == "ConstantOfShape" else None
        if fill is not None and fill.is_floating_point() and not looks_typed(float(fill)):
            reading.tensors[name := f"{step.outputs[0]}:fill"] = fill.reshape(())
            step.op, step.inputs, step.attributes = "Expand", [name, *step.inputs], {}


def _public_demands(steps: list[Operation]) -> dict[str, list[tuple[Operation, str]]]:
    """For each value that has to be public, the steps that need it so, and as what."""
    demands: dict[str, list[tuple[Operation, str]]] = defaultdict(list)
    for step in reversed(steps):
        if step.op not in OPERATORS:
            continue
        passed_on = {(id(d[0]), d[1]): d for name in step.outputs for d in demands.get(name, ())}
        for name in step.data_inputs() if passed_on else ():
            demands[name] += passed_on.values()
        for position, name in enumerate(step.inputs):
            if name and (role := OPERATORS[step.op].public_input(position)):
                demands[name].append((step, role))
    return demands


class Secrecy:
    """`roles` names a torch module's own tensors. For an ONNX file there are none to go by."""

    def __init__(self, reading: Reading, roles: Mapping[str, Role] | None) -> None:
        self._reading = reading
        self._roles = roles
        self._demands = _public_demands(reading.steps)
        self._readers: dict[str, list[tuple[Operation, int]]] = defaultdict(list)
        for step in reading.steps:
            for position, name in enumerate(step.inputs):
                self._readers[name].append((step, position))

    def _uses(self, name: str) -> Iterator[tuple[str, int]]:
        for step, position in self._readers[name]:
            if step.op not in _RETYPING:
                yield step.op, position
            elif position == 0:
                yield from self._uses(step.outputs[0])

    def is_weight(self, name: str, tensor: torch.Tensor) -> bool:
        role = (self._roles or {}).get(name)
        if role in ("parameter", "buffer"):
            return True
        if role == "setting" or name in self._demands or tensor.numel() == 0:
            return False
        uses = set(self._uses(name))
        is_file = self._roles is None
        stored = is_file and name in self._reading.stored
        is_filler = not tensor.any() or bool(tensor.eq(1).all())
        if any(op in _LAYERS_WITH_WEIGHTS for op, _ in uses):
            return is_file or not is_filler
        if not tensor.is_floating_point():
            quantized = tensor.dtype in (torch.int8, torch.uint8, torch.int16)
            casts = [step.outputs[0] for step, _ in self._readers[name] if step.op == "Cast"]
            becomes_float = not all(map(self._reading.holds_integers, casts))
            return tensor.dim() > 0 and (quantized or (stored and becomes_float))
        if is_mask(tensor) or (uses and uses <= _SETTINGS and _is_usual_setting(tensor)):
            return False
        if stored or is_filler:
            return stored
        if is_file:
            return tensor.dim() > 0 or not looks_typed(float(tensor))
        return tensor.numel() > 1

    def is_trainable(self, name: str, tensor: torch.Tensor) -> bool:
        if self._roles is not None:
            return self._roles.get(name) == "parameter"
        statistic = any(op == "BatchNormalization" and slot >= 3 for op, slot in self._uses(name))
        stored = name in self._reading.stored
        return stored and tensor.is_floating_point() and tensor.dim() > 0 and not statistic

    def problems(self, weights: Mapping[str, torch.Tensor]) -> Iterator[Problem]:
        """Steps that need in the clear what is secret."""
        inputs = [entry.name for entry in self._reading.inputs]
        has_secret = bool(weights) or any(name not in self._demands for name in inputs)
        for name in [*inputs, *weights]:
            for step, role in self._demands.get(name, ()):
                # An input that is itself a shape, an index or a setting is passed in the clear.
                if self._reading.holds_integers(name):
                    may_be_public = has_secret or self._roles is None
                else:
                    setting = name in step.inputs and step.op != "NonZero"
                    may_be_public = setting and self._roles is None
                if name in inputs and may_be_public:
                    continue
                source = f"the {'input' if name in inputs else 'weight'} {name!r}"
                text = f"{step.op}: its {role} must be public, but depends on {source}"
                yield text, step.layer or step.name


def _is_usual_setting(tensor: torch.Tensor) -> bool:
    sizes = tensor.abs()
    return bool((torch.isin(sizes, torch.tensor(_USUAL_SETTINGS)) | (sizes >= _UNBOUNDED)).all())
