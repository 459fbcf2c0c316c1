"""Prepares a copy of a torch model, so that one trace of it serves for training and evaluation."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mpcpack.errors import ConversionError
from mpcpack.models import signatures
from mpcpack.models.export.detaching import Stops
from mpcpack.models.export.rewrites import REWRITES
from mpcpack.models.onnx.reading import ROOT
from mpcpack.models.onnx.secrecy import Role
from mpcpack.models.torch_copies import copy_module
from mpcpack.secret.values import widened
from mpcpack.wire.sites import user_site

_TO_PYTHON = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal"}
_SHAPE_READERS = ("aten::size", "aten::numel", "aten::dim")


def _origins(tensor: Tensor) -> set[int]:
    """The inputs and weights of the running TorchScript trace whose values a tensor depends on."""
    found, seen, pending = set(), set(), [torch._C._get_value_trace(tensor)]  # type: ignore[attr-defined]
    while pending:
        value = pending.pop()
        if value.unique() in seen:
            continue
        seen.add(value.unique())
        node = value.node()
        if node.kind() == "prim::Param":
            found.add(value.unique())
        elif node.kind() not in _SHAPE_READERS and not node.kind().endswith("_like"):
            pending.extend(node.inputs())
    return found


def _called_from(function_name: str) -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != function_name:
        frame = frame.f_back
    return frame is not None


class _Watching(TorchFunctionMode):
    """Applies the rewrites, and refuses to bake a secret into the trace."""

    def __init__(self, inputs: tuple[Tensor, ...]) -> None:
        super().__init__()
        self._inputs = inputs
        self._stops = Stops(inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._stops.call(func, partial(self._run, func), args, kwargs or {})

    def _run(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if func in REWRITES and (result := REWRITES[func](*args, **kwargs)) is not None:
            return result
        name = getattr(func, "__name__", "")
        if torch.jit.is_tracing() and name in _TO_PYTHON and (origins := _origins(args[0])):
            if _called_from("_detect_is_causal_mask"):
                return False  # so torch applies the mask that it is given
            self._refuse_baking(name, origins)
        return func(*args, **kwargs)

    def _refuse_baking(self, conversion: str, origins: set[int]) -> None:
        from_input = any(origins & _origins(tensor) for tensor in self._inputs)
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


def _hold_as_buffers(module: nn.Module) -> list[str]:
    """Names the tensors that would otherwise be traced as anonymous constants."""
    module._non_persistent_buffers_set.clear()
    loose = [n for n, v in vars(module).items() if torch.is_tensor(v) and v.is_floating_point()]
    if module._forward_pre_hooks:  # weight_norm and pruning recompute theirs on each call
        return []
    for name in loose:
        module._buffers[name] = vars(module).pop(name).detach()
    return loose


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

        root = copy_module(model).cpu()._apply(widened)
        self.add_module(ROOT, root)
        self.roles: dict[str, Role] = {}
        for path, module in root.named_modules():
            module.training = False  # even where train() is overridden
            for name in (
                [] if isinstance(module, torch.jit.ScriptModule) else _hold_as_buffers(module)
            ):
                self.roles[f"{path}.{name}".lstrip(".")] = "attribute"
        root.eval()
        self.exported_names: dict[str, str] = {}
        first_names: dict[int, str] = {}
        parameters = root.named_parameters(remove_duplicate=False)
        for name, tensor in [*parameters, *root.named_buffers(remove_duplicate=False)]:
            self.exported_names[f"{ROOT}.{name}"] = first_names.setdefault(id(tensor), name)
            self.roles.setdefault(name, "parameter" if tensor.requires_grad else "buffer")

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

    def _dummy_arguments(self, dummy_input: Any) -> tuple[dict[str, Any], int]:
        return _split_arguments(getattr(self, ROOT), dummy_input)

    def other_inputs(self) -> list[list[Tensor]]:
        """Inputs of other sizes that an export must get right too."""
        return []

    def weights(self) -> dict[str, Tensor]:
        """The copy's own tensors, under the names that an exporter gives them."""
        parameters = self.named_parameters(remove_duplicate=False)
        named = [*parameters, *self.named_buffers(remove_duplicate=False)]
        return {name: tensor.detach().contiguous() for name, tensor in named}

    def for_export(self, exporting: bool) -> None:
        """While exporting, dropout is on, so that it is traced. Attention has its own inside."""
        self.watched = exporting
        for module in self.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.training = exporting

    def _call(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return getattr(self, ROOT)(*args, **kwargs)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        tensors = tensors[: len(self.inputs)]  # an exporter may pass the weights after them
        named = dict(zip(self.inputs, tensors, strict=True))
        values = [(n, signatures.assemble(nesting, named)) for n, nesting in self.arguments.items()]
        args = [value for _, value in values[: self._positional]]
        with _Watching(tensors) if self.watched else nullcontext():
            returned = self._call(args, dict(values[self._positional :]))
        outputs: dict[str, Tensor] = {}
        result = signatures.describe(returned, "output", outputs)
        if not self.result:
            self.result, self.output_names = result, list(outputs)
        return tuple(outputs.values())
