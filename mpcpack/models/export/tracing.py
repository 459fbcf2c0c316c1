"""Prepares a copy of a torch model, so that one trace of it serves for training and evaluation."""

import inspect
import operator
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from mpcpack.errors import ConversionError
from mpcpack.models import signatures
from mpcpack.models.export import dropouts
from mpcpack.models.export.detaching import Stops
from mpcpack.models.export.intercepting import Handler, Intercepting, callers, layer_finder, quietly
from mpcpack.models.export.rewrites import REWRITES
from mpcpack.models.onnx.reading import ROOT
from mpcpack.models.onnx.secrecy import Role
from mpcpack.models.slots import copy_module, first_names
from mpcpack.secret.publics import widened
from mpcpack.wire.sites import user_site

_TO_NUMBER = {"__bool__", "__int__", "__float__", "__index__", "item"}
_TO_PYTHON = _TO_NUMBER | {
    *("tolist", "numpy", "__array__", "__dlpack__", "__contains__"),
    *("equal", "allclose", "is_nonzero"),
}
_SHAPE_READERS = ("aten::size", "aten::numel", "aten::dim")


class Condition(NamedTuple):
    """Something about sizes that Python saw, and on which the rest of the trace may rest."""

    layer: str
    is_branch: bool  # otherwise a whole size went to Python


@dataclass
class Findings:
    """What the rehearsals and the last trace showed. Layers are given by name."""

    rates: list[float] = field(default_factory=list)  # of each dropout, in training
    always_on: set[float] = field(default_factory=set)  # the rates that ignore the mode
    frozen_means: set[str] = field(default_factory=set)  # that normalize in training too
    other_in_training: list[str] = field(default_factory=list)
    own_gradients: list[str] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)  # each is a further output
    edges: dict[tuple[str, int], list[int]] = field(default_factory=dict)  # sizes to try
    users_of_len: dict[int, dict[str, Any]] = field(default_factory=dict)  # modules' globals


def _origins(tensor: Tensor) -> tuple[set[int], bool]:
    """The trace's inputs and weights whose values a tensor depends on, and whether on a size."""
    found, seen, pending = set(), set(), [torch._C._get_value_trace(tensor)]  # type: ignore[attr-defined]
    reads_size = False
    while pending:
        value = pending.pop()
        if value.unique() in seen:
            continue
        seen.add(value.unique())
        node = value.node()
        if node.kind() == "prim::Param":
            found.add(value.unique())
        elif node.kind() in _SHAPE_READERS or node.kind().endswith("_like"):
            reads_size = True
        else:
            pending.extend(node.inputs())
    return found, reads_size


class _Watching(Intercepting):
    """Applies the rewrites, and refuses to bake a secret into the trace."""

    def __init__(self, model: "Traceable", inputs: tuple[Tensor, ...]) -> None:
        super().__init__(partial(Stops(inputs).call, self._run))
        self.held: list[Tensor] = []  # whether each of the findings' conditions holds
        self._model, self._inputs = model, inputs
        self._rates = iter(model.findings.rates)
        self._running_layer = layer_finder(model.root)
        model.findings.conditions = []

    def _run(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = dropouts.at_rate(self._rate, func, args, kwargs)
        if func in REWRITES and (result := REWRITES[func](*args, **kwargs)) is not None:
            return result
        name = getattr(func, "__name__", "")
        if torch.jit.is_tracing() and name in _TO_PYTHON:
            origins, reads_size = _origins(args[0])
            if origins and any(f.f_code.co_name == "_detect_is_causal_mask" for f in callers()):
                return False  # so torch applies the mask that it is given
            if origins:
                self._refuse_baking(name, origins)
            elif reads_size and name in _TO_NUMBER:
                self._note_condition(args[0], name == "__bool__")
        return func(*args, **kwargs)

    def _rate(self, given: float, is_on: bool) -> float:
        """Each dropout is traced at its rate in training."""
        in_training = next(self._rates, given)
        if not (given and is_on):
            return in_training
        self._model.findings.always_on.add(marked := dropouts.as_always_on(given))
        return marked

    def _note_condition(self, value: Tensor, is_branch: bool) -> None:
        layer = self._running_layer()
        # Torch's own layers only check their arguments.
        if not type(self._model.root.get_submodule(layer)).__module__.startswith("torch.nn."):
            seen = (value.bool() if is_branch else value).float()
            self.held.append(seen == seen.item())
            self._model.findings.conditions.append(Condition(layer, is_branch))

    def _refuse_baking(self, conversion: str, origins: set[int]) -> None:
        from_input = any(origins & _origins(tensor)[0] for tensor in self._inputs)
        if from_input or conversion != "__bool__":  # a flag in a buffer only picks the structure
            site = user_site()
            raise ConversionError(
                f"The model turns {'its input' if from_input else 'a weight'} into a Python value, "
                f"which a secret cannot be:\n  {site}  {site.source}\n"
                "Keep it a tensor, and choose with torch.where() in place of `if`."
            )


def _split_arguments(model: nn.Module, dummy_input: Any) -> tuple[dict[str, Any], int]:
    """The dummy arguments by name, and how many of them go by position."""
    readings: list[tuple[Any, Any]] = [((dummy_input,), {})]
    if isinstance(dummy_input, Mapping):
        readings.insert(0, ((), dict(dummy_input)))
    elif isinstance(dummy_input, tuple | list):
        readings.insert(0, (tuple(dummy_input), {}))
        if dummy_input and isinstance(dummy_input[-1], Mapping):
            readings.insert(0, (tuple(dummy_input[:-1]), dict(dummy_input[-1])))
    try:
        signature = inspect.signature(model.forward)
    except ValueError:  # compiled by TorchScript
        signature = inspect.signature(lambda *args, **kwargs: None)
    reasons = []
    for args, kwargs in readings:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            reasons.append(str(error))
            continue
        known = [n for n, p in signature.parameters.items() if p.kind < p.VAR_POSITIONAL]
        names = [*known, *(f"input{index}" for index in range(len(known), len(args)))]
        in_order = {name: kwargs[name] for name in known if name in kwargs} | kwargs
        return dict(zip(names, args, strict=False)) | in_order, len(args)
    raise ConversionError(f"dummy_input does not fit {type(model).__name__}.forward: {reasons[0]}.")


def _hold_as_buffers(module: nn.Module) -> None:
    """Names the tensors that would otherwise be traced as anonymous constants."""
    module._non_persistent_buffers_set.clear()
    if not module._forward_pre_hooks:  # weight_norm and pruning recompute theirs on each call
        for name, value in list(vars(module).items()):
            if torch.is_tensor(value) and value.is_floating_point():
                module._buffers[name] = vars(module).pop(name).detach()


def _state(module: nn.Module) -> dict[str, Tensor]:
    """Each parameter and buffer under all of its names."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


class Traceable(nn.Module):
    """A private copy of a model that takes and returns flat tuples of tensors.

    The copy is in evaluation mode, where BatchNorm shows its running statistics and takes any
    batch. This wrapper stays in training mode, where the exporter does not merge equal weights.
    """

    def __init__(self, model: nn.Module, dummy_input: Any) -> None:
        super().__init__()
        self.result: signatures.Nesting = []
        self.output_names: list[str] = []
        self.watched = False
        self.exports_weights = False  # otherwise they are inputs of the exported graph
        self.findings = Findings()
        self.adopted: dict[int, tuple[Tensor, str]] = {}  # by id, with the buffer in its place

        copies: dict[int, Any] = {}
        root = copy_module(model, made=copies).cpu()._apply(widened)
        arrays = (x for x in copies.values() if isinstance(x, numpy.ndarray))
        self.arrays = [x for x in arrays if x.dtype.kind == "f"]
        self.add_module(ROOT, root)
        for module in root.modules():
            module.training = False  # even where train() is overridden
            if not isinstance(module, torch.jit.ScriptModule):
                _hold_as_buffers(module)
        root.eval()
        self.roles: dict[str, Role] = {
            name: "parameter" if x.requires_grad else "buffer" for name, x in _state(root).items()
        }

        arguments, self._positional = self._dummy_arguments(dummy_input)
        found: dict[str, Tensor] = {}
        # Inputs and weights are named side by side, and `mask` may be both.
        self.arguments = {
            n: signatures.describe(value, f"{n}_input" if hasattr(model, n) else n, found)
            for n, value in arguments.items()
        }
        if not found or not all(map(torch.is_tensor, found.values())):
            raise ConversionError("dummy_input must hold torch tensors, and no encrypted ones.")
        # Copies, since a model may write to its input or test `query is key`.
        self.inputs = {name: widened(x.detach().cpu().clone()) for name, x in found.items()}

    @property
    def root(self) -> Any:
        return getattr(self, ROOT)

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Makes weights of the tensors in the model's lists, dicts and closures."""
        for tensor in () if isinstance(self.root, torch.jit.ScriptModule) else tensors:
            name = f"held_{len(self.adopted)}"
            self.root.register_buffer(name, widened(tensor.detach().clone()))
            self.adopted[id(tensor)] = tensor, name
            self.roles[name] = "buffer"

    def _as_buffer(self, value: Any) -> Any:
        _, name = self.adopted.get(id(value), (None, None))
        return getattr(self.root, name) if name else value

    def _call_on_buffers(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map(self._as_buffer, (args, kwargs))
        return func(*args, **kwargs)

    def _dummy_arguments(self, dummy_input: Any) -> tuple[dict[str, Any], int]:
        return _split_arguments(self.root, dummy_input)

    def other_inputs(self) -> list[list[Tensor]]:
        """Inputs of other sizes that an export must get right too."""
        return []

    def weights(self) -> dict[str, Tensor]:
        """The copy's own tensors, under the names that an exporter gives them."""
        return {name: x.detach().contiguous() for name, x in _state(self).items()}

    def torch_names(self) -> dict[str, str]:
        """For each of those names, the model's own."""
        return {f"{ROOT}.{name}": own for name, own in first_names(_state(self.root)).items()}

    def _call(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self.root(*args, **kwargs)

    def run(self, inputs: Iterable[Tensor], handle: Handler = operator.call) -> tuple[Tensor, ...]:
        """A call in plaintext, on copies, with torch's functions in the hands of `handle`."""
        copies = [tensor.clone() for tensor in inputs]
        with quietly(), Intercepting(handle):
            return self(*copies)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        tensors = tensors[: len(self.inputs)]  # an exporter may pass the weights after them
        named = dict(zip(self.inputs, tensors, strict=True))
        values = [(n, signatures.assemble(nesting, named)) for n, nesting in self.arguments.items()]
        args = [value for _, value in values[: self._positional]]
        watching = _Watching(self, tensors) if self.watched else None
        adopting = Intercepting(self._call_on_buffers) if self.adopted else nullcontext()
        with watching or nullcontext(), adopting:
            returned = self._call(args, dict(values[self._positional :]))
        outputs: dict[str, Tensor] = {}
        result = signatures.describe(returned, "output", outputs)
        if not self.result:
            self.result, self.output_names = result, list(outputs)
        # An exporter would rename an input that is also an output.
        results = [y.clone() if any(y is x for x in tensors) else y for y in outputs.values()]
        return *map(self._as_buffer, results), *(watching.held if watching else ())
