"""What a model does in training, which its trace in evaluation mode does not show."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mpcpack.models.export.exporters import quietly
from mpcpack.models.export.tracing import Traceable
from mpcpack.models.graph import ConvertedModel
from mpcpack.models.onnx.reading import ROOT
from mpcpack.models.torch_copies import copy_module

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


class _FindingFrozen(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.means: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and args[1] is not None:
            if not kwargs.get("training"):
                self.means.add(id(args[1]))
            kwargs = kwargs | {"training": False}  # training refuses a dummy batch of one
        return func(*args, **kwargs)


def _frozen_means(traceable: Traceable) -> set[str]:
    """The names of the running means that the model normalizes with in training too."""
    trial: Any = copy_module(traceable)
    with suppress(Exception), torch.no_grad(), quietly(), _FindingFrozen() as found:
        trial.train()  # the user's own code, which may want other arguments in training
        trial(*trial.inputs.values())
    return {name for name, mean in getattr(trial, ROOT).named_buffers() if id(mean) in found.means}


def copy_modes(model: nn.Module, traceable: Traceable, converted: ConvertedModel) -> None:
    converted.train(model.training)
    layers = dict(model.named_modules())
    unusual = any(type(layer).train is not nn.Module.train for layer in layers.values())
    norms = []
    for step in converted.program.steps:
        layer = layers.get(step.layer)
        if step.op == "BatchNormalization":
            layer = layers.get(step.inputs[3].rpartition(".")[0], layer)
            # ONNX has no cumulative average, and no running statistics of instances.
            if getattr(layer, "momentum", 0) is None or isinstance(layer, _INSTANCE_NORMS):
                step.attributes["momentum"] = math.nan
            unusual |= type(layer) not in _BATCH_NORMS
            norms.append(step)
        if layer is not None:
            converted._modules[step.name].training = layer.training
    frozen = _frozen_means(traceable) if norms and unusual else set()
    for step in norms:
        if step.inputs[3] in frozen:
            step.attributes["frozen"] = 1
