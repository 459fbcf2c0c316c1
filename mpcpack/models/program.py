"""All that is public about a converted model: its steps, its constants and its weights' shapes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mpcpack.errors import ConversionError
from mpcpack.models.operators.registry import OPERATORS

Problem = tuple[str, str]  # what is wrong, and in which layer
ALWAYS = "mpcpack.always"  # a constant True, as the mode of a Dropout that evaluation leaves on


@dataclass
class Operation:
    name: str
    layer: str
    op: str
    inputs: list[str]  # "" for an optional input that is left out
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    integers: list[bool] = field(default_factory=list)
    guards: dict[str, bool] = field(default_factory=dict)  # the If conditions that it runs under

    def data_inputs(self) -> list[str]:
        """The inputs whose values, not only whose shapes or types, reach the outputs."""
        if self.op in ("Shape", "Size", "EyeLike"):
            return []
        return list(filter(None, self.inputs[:1] if self.op == "CastLike" else self.inputs))


@dataclass
class Input:
    name: str
    shape: list[int | None] | None  # as declared
    pinned: list[int] = field(default_factory=list)  # axes whose size is baked into the steps


@dataclass
class Program:
    inputs: list[Input]
    outputs: list[str]
    steps: list[Operation]
    constants: dict[str, torch.Tensor]
    opset: int
    arguments: dict[str, Any] = field(default_factory=dict)  # nestings: see signatures.py
    result: Any = None
    # What the steps would get wrong: a kind, a name and the error's text. "training" names a layer
    # that must not train, "gradient" an input or weight, and "size" an output that must be true.
    limits: list[list[str]] = field(default_factory=list)
    dtypes: dict[str, str] = field(default_factory=dict)  # of the outputs; by default float32

    def to_values(self) -> dict[str, Any]:
        records = {"inputs": list(map(vars, self.inputs)), "steps": list(map(vars, self.steps))}
        return vars(self) | records

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "Program":
        inputs = [Input(**entry) for entry in values["inputs"]]
        steps = [Operation(**entry) for entry in values["steps"]]
        return replace(cls(**values), inputs=inputs, steps=steps)

    def problems(self, weights: Iterable[str]) -> Iterator[Problem]:
        """Whatever would stop the steps from running."""
        defined = {"", *weights, *self.constants, *(entry.name for entry in self.inputs)}
        for step in self.steps:
            if step.op not in OPERATORS:
                objections = ["the operator is not supported"]
            else:
                counts = len(step.inputs), len(step.outputs)
                objections = list(OPERATORS[step.op].objections(*counts, step.attributes))
            missing = [name for name in [*step.inputs, *step.guards] if name not in defined]
            objections += [f"nothing before it computes its input {name!r}" for name in missing]
            yield from ((f"{step.op}: {text}", step.layer or step.name) for text in objections)
            defined.update(step.outputs)
        for name in self.outputs:
            if name not in defined:
                yield f"nothing computes the output {name!r}", ""


def refusal(problems: Iterable[Problem]) -> ConversionError:
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    for problem, layer in problems:
        layers[problem][layer] = None
    lines = [
        f"  {problem}" + (f" (in {', '.join(filter(None, where))})" if any(where) else "")
        for problem, where in layers.items()
    ]
    advice = "Rewrite those layers with the operators that docs/operators.md lists."
    return ConversionError("\n".join(["The model cannot be converted:", *lines, advice]))
