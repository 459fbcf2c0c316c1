"""What a trace cannot show, found by running the model in plaintext under other conditions.

The trace is taken once, in evaluation mode. Another run in training mode shows what it leaves out,
and one with other weights shows which of its constants would give a weight away.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from mpcpack.errors import ConversionError
from mpcpack.models.export import dropouts
from mpcpack.models.export.intercepting import (
    callers,
    in_custom_function,
    layer_finder,
    named_layer,
)
from mpcpack.models.export.recording import Recorder
from mpcpack.models.export.tracing import Traceable
from mpcpack.models.torch_copies import copy_module, named_tensors

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_LIBRARIES = ("torch.", "mpcpack.")
_LARGE = 2**16  # elements of a weight that a trial does not copy


class _Run:
    """One call, with dropout and batch statistics off, since a converted model has its own."""

    def __init__(self, model: Traceable) -> None:
        self.rates: list[float] = []
        self.frozen_means: set[int] = set()
        self.users_of_len: dict[int, dict[str, Any]] = {}
        weights = [x for x in named_tensors(model).values() if x.is_floating_point()]
        self.record = Recorder(model.root, [*model.inputs.values(), *weights])
        torch.default_generator.manual_seed(0)
        with torch.no_grad(), self.record:
            self.outputs = model.run(model.inputs.values(), self._call)
        self.record.meet(self.outputs)

    def _note_rate(self, rate: float, is_on: bool) -> float:
        self.rates.append(rate * is_on)
        return 0.0

    def _call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = dropouts.at_rate(self._note_rate, func, args, kwargs)
        if func is functional.batch_norm and args[1] is not None:
            if not kwargs.get("training"):
                self.frozen_means.add(id(args[1]))
            kwargs = kwargs | {"training": False, "momentum": 0.0}
        elif func in _FROM_LISTS:
            self.record.reads_floats |= any(map(torch.is_tensor, tree_leaves(args[-1:])))
        elif func is Tensor.__len__:
            homes = (frame.f_globals for frame in callers())
            own = next(h for h in homes if not h.get("__name__", "").startswith(_LIBRARIES))
            self.users_of_len[id(own)] = own
        elif func in _RECURRENT and len(args) == 9:
            flag = 7 if isinstance(args[3], list | tuple) else 6  # for a packed sequence, or not
            args = *args[:flag], args[flag] and args[flag - 1] > 0, *args[flag + 1 :]
        return func(*args, **kwargs)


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
    evaluation = _Run(model)
    if evaluation.record.strays:
        model.adopt(evaluation.record.strays.values())
        evaluation = _Run(model)
    _refuse_baked_weights(model, evaluation)
    large = {name: x for name, x in model.named_parameters() if x.numel() > _LARGE}
    trial: Any = copy_module(model, large, {id(x): x for x, _ in model.adopted.values()})
    model.findings.own_gradients = _layers_with_own_gradients(trial)
    _compare_with_training(model, trial, evaluation)
    model.findings.users_of_len = evaluation.users_of_len


@contextmanager
def _other_weights(model: Traceable, most: float) -> Iterator[None]:
    weights = named_tensors(model).values()
    tensors = [(x, x.data) for x in weights if x.is_floating_point() and x.numel() <= most]
    arrays = [(array, array.copy()) for array in model.arrays]
    for tensor, own in tensors:
        tensor.data = own * (0.5 + torch.rand_like(own) / 4)  # signs and zeros may be flags
    for array in model.arrays:
        array *= (0.5 + torch.rand(array.shape) / 4).numpy()
    yield
    for tensor, own in tensors:
        tensor.data = own
    for array, numbers in arrays:
        array[...] = numbers


def _refuse_baked_weights(model: Traceable, usual: _Run) -> None:
    """Large weights take memory, and are changed only if some float has left its tensor."""
    with _other_weights(model, math.inf if usual.record.reads_floats else _LARGE):
        other = _Run(model)
    for layer, calls in usual.record.calls.items():
        if [call[:2] for call in calls] != [call[:2] for call in other.record.calls[layer]]:
            raise ConversionError(
                f"In {named_layer(layer)}, the model turns a weight into a Python value, which "
                "every party would see. A setting such as scale= or alpha= does that, and so does "
                "NumPy. Keep it a tensor, and multiply by it. If it is no secret, store it as a "
                "Python number."
            )


def _compare_with_training(model: Traceable, trial: Traceable, evaluation: _Run) -> None:
    findings = model.findings
    try:
        training = _Run(trial.train())
    except Exception:  # the user's own code, which may want other arguments in training
        findings.other_in_training = [""]
        return
    before, after = evaluation.record.calls, training.record.calls
    findings.other_in_training = [name for name in before | after if before[name] != after[name]]
    is_alike = len(training.rates) == len(evaluation.rates)
    if is_alike:
        findings.rates = training.rates
        is_alike = all(a in (0, b) for a, b in zip(evaluation.rates, training.rates, strict=True))
    if not findings.other_in_training and not (is_alike and _same(evaluation, training)):
        findings.other_in_training = [""]
    buffers = trial.root.named_buffers()
    findings.frozen_means = {name for name, x in buffers if id(x) in training.frozen_means}


def _same(one: _Run, other: _Run) -> bool:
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
