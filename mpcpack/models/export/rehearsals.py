"""What a trace cannot show, found by running the model in plaintext under other conditions.

The trace is taken once, in evaluation mode. Another run in training mode shows what it leaves out,
and one with other weights shows which of its constants would give a weight away.
"""

from contextlib import ExitStack, suppress
from typing import Any

import numpy
import torch
from torch import Tensor

from mpcpack.errors import ConversionError
from mpcpack.models.export.intercepting import in_custom_function, layer_finder, named_layer
from mpcpack.models.export.recording import Recording
from mpcpack.models.export.tracing import Traceable
from mpcpack.models.slots import copy_module, named_tensors

_LARGE = 2**16  # elements of a weight that a trial does not copy


def rehearse(model: Traceable) -> None:
    """Fills in `model.findings`, and refuses a model whose trace would hold a learned number."""
    try:
        with torch.no_grad():
            outputs = model.run(model.inputs.values())
    except ConversionError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise ConversionError(f"The torch model itself fails on dummy_input. {reason}") from error
    if not outputs:
        raise ConversionError("The model returns no tensor.")
    evaluation = Recording(model)
    if evaluation.strays:
        model.adopt(evaluation.strays.values())
        evaluation = Recording(model)
    _refuse_baked_weights(model, evaluation)
    large = {name: x for name, x in model.named_parameters() if x.numel() > _LARGE}
    trial: Any = copy_module(model, large, {id(x): x for x, _ in model.adopted.values()})
    model.findings.own_gradients = _layers_with_own_gradients(trial)
    _compare_with_training(model, trial, evaluation)
    model.findings.users_of_len = evaluation.users_of_len


def _refuse_baked_weights(model: Traceable, usual: Recording) -> None:
    """Large weights take memory, and are changed only if some float has left its tensor."""
    floats = [x for x in named_tensors(model).values() if x.is_floating_point()]
    changed = [x for x in floats if usual.reads_floats or x.numel() <= _LARGE]
    with ExitStack() as undoing:
        for tensor in changed:  # signs and zeros may be flags, and stay
            undoing.callback(setattr, tensor, "data", tensor.data)
            tensor.data = tensor.data * (0.5 + torch.rand_like(tensor) / 4)
        for array in model.arrays:
            undoing.callback(numpy.copyto, array, array.copy())
            array *= (0.5 + torch.rand(array.shape) / 4).numpy()
        other = Recording(model)
    for layer, calls in usual.calls.items():
        if [call[:2] for call in calls] != [call[:2] for call in other.calls[layer]]:
            raise ConversionError(
                f"In {named_layer(layer)}, the model turns a weight into a Python value, which "
                "every party would see. A setting such as scale= or alpha= does that, and so does "
                "NumPy. Keep it a tensor, and multiply by it. If it is no secret, store it as a "
                "Python number."
            )


def _compare_with_training(model: Traceable, trial: Traceable, evaluation: Recording) -> None:
    findings = model.findings
    try:
        training = Recording(trial.train())
    except Exception:  # the user's own code, which may want other arguments in training
        findings.other_in_training = [""]
        return
    before, after = evaluation.calls, training.calls
    findings.other_in_training = [name for name in before | after if before[name] != after[name]]
    is_alike = len(training.rates) == len(evaluation.rates)
    if is_alike:
        findings.rates = training.rates
        is_alike = all(a in (0, b) for a, b in zip(evaluation.rates, training.rates, strict=True))
    if not findings.other_in_training and not (is_alike and _same(evaluation, training)):
        findings.other_in_training = [""]
    buffers = trial.root.named_buffers()
    findings.frozen_means = {name for name, x in buffers if id(x) in training.frozen_means}


def _same(one: Recording, other: Recording) -> bool:
    return len(one.outputs) == len(other.outputs) and all(
        a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-3, 1e-4, equal_nan=True)
        for a, b in zip(one.outputs, other.outputs, strict=True)
    )


def _layers_with_own_gradients(trial: Traceable) -> list[str]:
    """Those with a custom autograd.Function or a hook, whose backward no exporter keeps."""
    modules, running_layer = trial.root.named_modules(), layer_finder(trial.root)
    layers = [name for name, layer in modules if layer._backward_hooks or layer._backward_pre_hooks]

    def note(func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if in_custom_function() or func is Tensor.register_hook or kwargs.get("scale_grad_by_freq"):
            layers.append(running_layer())
        return func(*args, **kwargs)

    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in trial.inputs.values()]
    with suppress(Exception):  # not all code runs with gradients
        trial.run(inputs, note)
    return list(dict.fromkeys(layers))
