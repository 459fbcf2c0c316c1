"""The CrypTen module that runs a Program."""

import copy
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import crypten
import torch
from torch.nn.utils import parametrize

from mpcpack.compat.dtypes import label_of, set_dtype
from mpcpack.errors import ConversionError, MpcpackError
from mpcpack.models import language, signatures
from mpcpack.models.operators.caches import Blocks
from mpcpack.models.operators.registry import OPERATORS, Context
from mpcpack.models.program import Input, Operation, Program
from mpcpack.models.slots import copy_module, named_tensors
from mpcpack.models.weight_modules import RunningVariance, Weight
from mpcpack.secret.layout import clone
from mpcpack.secret.publics import widened
from mpcpack.secret.scales import lift
from mpcpack.secret.values import Value, differentiable, is_secret


def _labelled(value: Value, dtype: torch.dtype) -> Value:
    if not is_secret(value) or label_of(value) is dtype:
        return value
    return set_dtype(differentiable(value.shallow_copy(), (value, lambda grad: grad)), dtype)


class Node(crypten.nn.Module):
    """One step. It is a module so that it has a mode, and so that reports can name it."""

    SUPPORTS_PLAINTEXT_INPUTS = True

    def __init__(self, step: Operation) -> None:
        super().__init__()
        self.step = step

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"step": vars(self.step)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, step=Operation(**state["step"]))

    def __repr__(self) -> str:
        return f"{self.step.op} {'encrypted' if self.encrypted else 'unencrypted'} module"

    def forward(self, inputs: list[Value], statistics: Sequence[Weight]) -> tuple[Value, ...]:
        step = self.step
        operator, attributes = OPERATORS[step.op], step.attributes
        for position, value in enumerate(inputs):
            if is_secret(value) and (role := operator.public_input(position)):
                raise ConversionError(
                    f"{step.name} needs its {role} in the clear, but it is encrypted. "
                    "Pass the input that it comes from as a torch tensor, the same on every party."
                )
        # A placeholder's dtype may differ between the parties, so the graph's own types count.
        kinds = (torch.int64 if flag else torch.float32 for flag in chain(step.integers, repeat(0)))
        inputs = list(map(_labelled, inputs, kinds))
        if operator.wants_context:
            context = Context(self.training, self.encrypted, len(step.outputs), statistics)
            attributes = attributes | {"context": context}
        result = operator.function(*inputs, **attributes)
        return (result,) if operator.outputs == 1 else result


class ConvertedModel(crypten.nn.Graph):
    """What `convert` returns. Its children are its weights and its steps, under dotted names.

    An encrypted model treats a torch tensor among its inputs as public.
    """

    SUPPORTS_PLAINTEXT_INPUTS = True
    input_names: list[str]

    def __init__(
        self, program: Program, weights: Mapping[str, torch.Tensor], trainable: Collection[str]
    ) -> None:
        super().__init__([entry.name for entry in program.inputs], list(program.outputs))
        self.program = program
        held = {n: Weight(tensor, n in trainable) for n, tensor in weights.items()}
        self._statistics = {}
        for step in program.steps:
            names = step.inputs[3:5] if step.op == "BatchNormalization" else ()
            if names and all(name in held and name not in trainable for name in names):
                epsilon = step.attributes.get("epsilon", 1e-5)
                held[names[1]] = RunningVariance(weights[names[1]], epsilon)
                self._statistics[step.name] = names
        for name, weight in held.items():
            self.add_module(name, weight, [])
        sources = {name: name for name in [*held, *self.input_names]}
        for step in program.steps:
            before = [sources[name] for name in step.inputs if name in sources]
            self.add_module(step.name, Node(step), before)
            sources.update(dict.fromkeys(filter(None, step.outputs), step.name))

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, since crypten.load refuses objects of other classes.

        The torch model holds weights in the clear, so it does not leave with shares.
        """
        state = vars(self) | {"program": self.program.to_values()}
        if "pytorch_model" in state and (
            any(module.encrypted for module in self.modules())
            or any(map(_refuses_pickle, self.pytorch_model.modules()))
        ):
            del state["pytorch_model"]
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> "ConvertedModel":
        """Copies share the torch model, which is only ever copied from."""
        memo[id(self)] = copied = object.__new__(type(self))
        if (original := vars(self).get("pytorch_model")) is not None:
            memo[id(original)] = original
        copied.__dict__.update(copy.deepcopy(vars(self), memo))
        return copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, program=Program.from_values(state["program"]))

    def __getattr__(self, name: str) -> Any:
        """Reaches the child `fc.weight` as `model.fc.weight`, as in torch."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not any(child.startswith(f"{name}.") for child in vars(self).get("_modules", ())):
                raise
        return _Layer(self, name)

    def notes(self) -> dict[str, Any]:
        """What an ONNX graph cannot say, as plain values."""
        program = self.program
        return {
            "inputs": [[entry.name, entry.shape, entry.pinned] for entry in program.inputs],
            "arguments": program.arguments,
            "result": program.result,
            "training": self.training,
            "limits": program.limits,
        }

    def take_notes(self, notes: Mapping[str, Any]) -> "ConvertedModel":
        """Exporters flatten inputs and outputs, and drop the inputs that nothing reads."""
        program, needed = self.program, set(self.input_names)
        program.inputs = [Input(*fields) for fields in notes["inputs"]]
        program.arguments, program.result = dict(notes["arguments"]), notes["result"]
        program.limits = [[kind, name, reason] for kind, name, reason in notes.get("limits", [])]
        self.input_names = [entry.name for entry in program.inputs]
        if not needed <= set(self.input_names):
            raise LookupError("an input is missing")
        signatures.assemble(["dict", program.arguments], dict.fromkeys(self.input_names))
        signatures.assemble(program.result, dict.fromkeys(program.outputs))
        return self.train(bool(notes.get("training")))

    def weights(self) -> dict[str, Weight]:
        return {name: child for name, child in self._modules.items() if isinstance(child, Weight)}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if language.is_language_model(self.program):
            args, kwargs = (), language.language_model_call(self.program, *args, **kwargs)
        inputs = signatures.bind(self.program.arguments, self.input_names, args, kwargs)
        values, conditions = self.evaluate(inputs), self._limits("size")
        outputs = {n: self._handed_out(n, x) for n, x in values.items() if n not in conditions}
        return signatures.assemble(self.program.result, outputs)

    def evaluate(self, inputs: dict[str, Value]) -> dict[str, Value]:
        """The graph's outputs from all of its inputs, by name."""
        program, conditions = self.program, self._limits("size")
        self._check(inputs)
        given = {name: weight.data for name, weight in self.weights().items()} | inputs
        values = program.constants | {name: widened(value) for name, value in given.items()}
        for name, reason in self._limits("gradient").items():
            values[name] = _refusing_gradient(values.get(name), reason)
        last_reader = {name: step for step in program.steps for name in step.inputs}
        kept = {*program.outputs, *(name for step in program.steps for name in step.guards)}
        for step in program.steps:
            if all(name in values and bool(values[name]) == on for name, on in step.guards.items()):
                results = self._run(step, [values.get(name) for name in step.inputs], inputs)
                values.update(pair for pair in zip(step.outputs, results, strict=False) if pair[0])
                for name in conditions.keys() & step.outputs:
                    if not values[name]:
                        raise ValueError(conditions[name])
            for name in step.inputs:
                if last_reader[name] is step and name not in kept:
                    values.pop(name, None)
        return {name: values[name] for name in program.outputs}

    def _limits(self, kind: str) -> dict[str, str]:
        return {name: reason for each, name, reason in self.program.limits if each == kind}

    def _run(
        self, step: Operation, operands: list[Value], inputs: dict[str, Value]
    ) -> tuple[Value, ...]:
        statistics = [self._modules[name] for name in self._statistics.get(step.name, ())]
        try:
            return self._modules[step.name](operands, statistics)
        except (ValueError, IndexError, RuntimeError) as error:
            if not isinstance(error, MpcpackError):
                shapes = [list(value.shape) for value in operands if signatures.is_tensor(value)]
                error.add_note(f"In {step.name}, on shapes {shapes}.{self._mismatches(inputs)}")
            raise

    def _mismatches(self, inputs: dict[str, Value]) -> str:
        return "".join(
            f" The model was exported with {entry.name} as {entry.shape}."
            for entry in self.program.inputs
            if entry.shape not in (None, list(inputs[entry.name].shape))
        )

    def _check(self, inputs: dict[str, Value]) -> None:
        if is_secret(*inputs.values()) and not self.encrypted:
            raise RuntimeError(
                "The model is not encrypted, but its input is. Call encrypt() first."
            )
        for layer, reason in self._limits("training").items():
            steps = [s.name for s in self.program.steps if f"{s.layer}.".startswith(f"{layer}.")]
            if any(self._modules[name].training for name in steps) if steps else self.training:
                raise ConversionError(reason)
        for entry in self.program.inputs:
            shape, declared = list(inputs[entry.name].shape), entry.shape or []
            if any(shape[axis : axis + 1] != declared[axis : axis + 1] for axis in entry.pinned):
                raise ValueError(
                    f"{entry.name} has shape {shape}, but the model was exported for {declared} "
                    f"and the size of axis {', '.join(map(str, entry.pinned))} is baked into it. "
                    "Export or convert it again with an input of the new shape."
                )

    def _handed_out(self, name: str, value: Value) -> Value:
        """A copy, since the value may be a weight or a constant of the model."""
        if isinstance(value, Blocks):  # a copy would have to be opened again
            return value
        if isinstance(value, list):
            return [self._handed_out(name, item) for item in value]
        if not self.encrypted:
            return value.clone()
        dtype = getattr(torch, self.program.dtypes.get(name, "float32"))
        return set_dtype(clone(lift(value)), dtype)

    def to_pytorch(self, model: torch.nn.Module | None = None) -> torch.nn.Module:
        """A torch model with this one's parameters, running statistics and mode.

        By default it is a copy of the model that was converted. One that came from bytes has no
        such copy: pass an instance of the class, and it is filled in.
        """
        if self.encrypted:
            raise ValueError("The model is encrypted. Call decrypt() or reveal_model() first.")
        if model is None:
            if not hasattr(self, "pytorch_model"):
                raise AttributeError(
                    "This model came from ONNX, packed bytes or shares, so it does not know its "
                    "torch class. Pass an instance to fill in: model.to_pytorch(MyModel())."
                )
            values = {name: weight.data.clone() for name, weight in self.weights().items()}
            model = copy_module(self.pytorch_model, values)
        targets, weights = named_tensors(model), self.weights()
        for name, weight in weights.items():
            is_needed = name in targets or weight._parameters  # a folded constant has no place
            if is_needed and getattr(targets.get(name), "shape", None) != weight.shape:
                raise ConversionError(
                    f"{type(model).__name__} has no tensor {name!r} of shape "
                    f"{list(weight.shape)}, so it is not the model that was converted."
                )
        for name in targets.keys() & weights.keys():
            targets[name].detach().copy_(weights[name].detach())
        return model.train(self.training)


class _Layer:
    """The children of a converted model whose names share a prefix."""

    def __init__(self, model: ConvertedModel, path: str) -> None:
        self._model, self._path = model, path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._model, f"{self._path}.{name}")

    def __getitem__(self, key: int | str) -> Any:
        try:
            return getattr(self._model, f"{self._path}.{key}")
        except AttributeError:
            raise KeyError(f"The model has nothing under {self._path}.{key}.") from None


def _refusing_gradient(value: Value, reason: str) -> Value:
    def refuse(_: Value) -> Value:
        raise ConversionError(reason)

    if is_secret(value):
        return differentiable(value.shallow_copy(), (value, refuse))
    if getattr(value, "requires_grad", False) and torch.is_grad_enabled():
        value = value.view_as(value)
        value.register_hook(refuse)
    return value


def _refuses_pickle(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or parametrize.is_parametrized(module)
