"""Gives a converted model the modes of the torch one, and what its layers do in each."""

import math

import torch
from torch import nn

from mpcpack.models.export.recording import named_layer
from mpcpack.models.export.tracing import Findings
from mpcpack.models.graph import ConvertedModel
from mpcpack.models.program import ALWAYS


def copy_modes(model: nn.Module, findings: Findings, converted: ConvertedModel) -> None:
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
    for name in findings.other_in_training:
        reason = (
            f"In training mode, {named_layer(name)} does something else than its trace in "
            "evaluation mode shows, as with `if self.training`, dropout between recurrent layers "
            "or an InstanceNorm's track_running_stats. Call eval() on the model, or train the "
            "torch module itself with mpcpack.encrypt_module()."
        )
        program.limits.append(["training", name, reason])
