"""From a torch module or ONNX to a CrypTen model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, product
from typing import Any

import crypten
import torch
from onnx import ModelProto

from mpcpack.errors import ConversionError, blaming
from mpcpack.models.export import exporters
from mpcpack.models.export.language_models import TraceableLanguageModel, wants_cache
from mpcpack.models.export.probing import Probes
from mpcpack.models.export.rehearsals import rehearse
from mpcpack.models.export.tracing import Findings, Traceable
from mpcpack.models.graph import ConvertedModel
from mpcpack.models.onnx import files, portable
from mpcpack.models.onnx.importing import import_onnx
from mpcpack.models.program import ALWAYS
from mpcpack.models.slots import copy_module

# Each with the number of leading axes whose sizes may vary. Some layers export only at fixed sizes.
_ROUTES = [
    *product([exporters.with_torchscript], [None, 1, 0]),
    *product([exporters.with_dynamo], [None, 0]),
]


def convert(model: Any, dummy_input: Any = None) -> crypten.nn.Module:
    """Makes a CrypTen model, not yet encrypted, from a torch module, ONNX bytes or an ONNX path.

    A torch module is traced on `dummy_input`: a tensor, a tuple of arguments or a dict of keyword
    arguments. A transformers causal language model needs none. The module itself is left as it
    was, and the result is in the same mode. A CrypTen model is returned as it is. ConversionError
    lists all that is not supported.
    """
    if isinstance(model, crypten.nn.Module):
        return model
    if isinstance(model, torch.nn.Module):
        return from_pytorch(model, dummy_input)
    return from_onnx(model)


def from_onnx(source: Any) -> ConvertedModel:
    model = files.load(source)
    with blaming("The ONNX model", ConversionError):
        return portable.import_with_notes(model)


def from_pytorch(model: torch.nn.Module, dummy_input: Any) -> ConvertedModel:
    converted = trace(model, dummy_input)
    weights = {name: weight.data for name, weight in converted.weights().items()}
    converted.pytorch_model = copy_module(model, weights)
    return converted


@contextmanager
def _own_state() -> Iterator[None]:
    """The caller's generator stays as it was, and its no_grad() is not taken for the model's."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        yield


def trace(model: torch.nn.Module, dummy_input: Any) -> ConvertedModel:
    """A converted model that keeps no copy of the torch one."""
    with _own_state():
        _, converted = next(_conversions(model, _prepare(model, dummy_input)))
    return converted


def to_onnx(model: torch.nn.Module, dummy_input: Any) -> bytes:
    """Prefers an export that any ONNX runtime can run to one with torch's own operators."""
    with _own_state():
        traceable = _prepare(model, dummy_input)
        traceable.exports_weights = True
        conversions = _conversions(model, traceable)
        first = next(conversions)
        standard = (pair for pair in chain([first], conversions) if portable.is_standard(pair[0]))
        exported, converted = next(standard, first)
    return portable.finish(exported, traceable.torch_names(), traceable.output_names, converted)


def _prepare(model: torch.nn.Module, dummy_input: Any) -> Traceable:
    if not isinstance(model, torch.nn.Module):
        raise ConversionError(f"Expected a torch.nn.Module, not a {type(model).__name__}.")
    with_cache = wants_cache(model, dummy_input)
    if dummy_input is None and not with_cache:
        raise ConversionError(
            "A torch model is converted by tracing it, so it needs an example input: "
            "pass dummy_input=torch.zeros(1, ...) in the shape that the model takes."
        )
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise ConversionError("The model has lazy layers with no weights yet. Call it once first.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ConversionError("The model is on the meta device, so it has no weights. Load them.")
    traceable = TraceableLanguageModel(model) if with_cache else Traceable(model, dummy_input)
    rehearse(traceable)
    return traceable


def _conversions(
    model: torch.nn.Module, traceable: Traceable
) -> Iterator[tuple[ModelProto, ConvertedModel]]:
    """The result of each route that works. If none does, raises the most telling error."""
    refusals: list[ConversionError] = []
    failures: list[Exception] = []
    for export, free_axes in _ROUTES:
        try:
            exported = export(traceable, free_axes)
        except ConversionError:
            raise
        except Exception as error:  # the exporters raise all kinds
            failures.append(error)
            continue
        try:
            names, roles = traceable.torch_names(), traceable.roles
            converted = import_onnx(exported, names, roles, traceable.weights())
            probes = Probes(traceable, converted)
            probes.check_faithful()
        except ConversionError as refusal:
            refusals.append(refusal)
            continue
        probes.pin_baked_sizes()
        converted.program.limits = list(probes.limits())
        _copy_modes(model, traceable.findings, converted)
        yield exported, converted
    if len(refusals) + len(failures) < len(_ROUTES):
        return
    if refusals:
        raise refusals[0]
    cause: BaseException = failures[-1]
    while cause.__cause__ is not None:
        cause = cause.__cause__
    reason = "\n".join(str(cause).strip().splitlines()[:6])
    raise ConversionError(f"Torch cannot export this model to ONNX. {reason}") from failures[-1]


def _copy_modes(model: torch.nn.Module, findings: Findings, converted: ConvertedModel) -> None:
    """Gives the steps the modes of their layers, and what those do in each."""
    converted.train(model.training)
    layers, program = dict(model.named_modules()), converted.program
    for step in program.steps:
        layer = layers.get(step.layer)
        if step.op == "BatchNormalization":
            layer = layers.get(step.inputs[3].rpartition(".")[0], layer)
            if getattr(layer, "momentum", 0) is None:  # ONNX has no cumulative average
                step.attributes["momentum"] = math.nan
            if step.inputs[3] in findings.frozen_means:
                step.attributes["frozen"] = 1
        elif step.op == "Dropout" and findings.always_on:
            rate = float(program.constants[step.inputs[1]])
            if rate in findings.always_on:
                program.constants[ALWAYS], step.inputs[2:] = torch.tensor(True), [ALWAYS]
        if layer is not None:
            converted._modules[step.name].training = layer.training
