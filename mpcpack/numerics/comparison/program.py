"""A user's function or model with its inputs, ready to run in floats, simulated or encrypted."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import crypten
import crypten.communicator as comm
import numpy
import torch

from mpcpack.compat.patching import Method
from mpcpack.compat.stubs import observing
from mpcpack.models.conversion import trace
from mpcpack.models.graph import ConvertedModel
from mpcpack.models.language import is_language_model
from mpcpack.models.slots import copy_module
from mpcpack.numerics.comparison.captures import map_leaves, named_leaves, rebind
from mpcpack.numerics.comparison.floats import computing_in_floats
from mpcpack.numerics.settings import Settings, active_settings
from mpcpack.numerics.simulator import simulating
from mpcpack.runtime.random_state import RandomState, drawing_from, random_state
from mpcpack.runtime.shipping.calls import PerRank


class Outcome(NamedTuple):
    """What one run gave, in plaintext."""

    output: Any
    gradients: dict[str, torch.Tensor]

    def leaves(self) -> dict[str, Any]:
        gradients = {f"gradient of {name}": value for name, value in self.gradients.items()}
        return dict(named_leaves(self.output, "output")) | gradients


@contextmanager
def _undoing_encryption() -> Iterator[None]:
    """Puts back the models that a function encrypts, since some are out of `rebind`'s sight."""

    @cache
    def save(module: crypten.nn.Module) -> None:
        for table in (vars(module), module._parameters, module._buffers):
            undo.enter_context(mock.patch.dict(table))

    def save_first(encrypt: Method, model: crypten.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        for module in model.modules():
            save(module)
        return encrypt(model, *args, **kwargs)

    with ExitStack() as undo, observing("plaintext", [(crypten.nn.Module, "encrypt", save_first)]):
        yield


def _on_models(swap: Callable[[crypten.nn.Module], Any]) -> Callable[[Any], Any]:
    """Keeps a model that is referred to twice as one model."""
    once = cache(swap)
    return lambda value: once(value) if isinstance(value, crypten.nn.Module) else value


def _plain_model(model: Any) -> Any:
    if not any(module.encrypted for module in model.modules()):
        return copy.deepcopy(model)
    if not crypten.is_initialized() or comm.get().get_world_size() > 1:
        raise ValueError(
            "The model is encrypted, and this process holds only one share of it. "
            "Pass the model as it was before encrypt(), or after decrypt()."
        )
    with simulating(active_settings(), world_size=1):
        model = copy.deepcopy(model).decrypt()
        for module in model.modules():  # decrypt() misses cached values, such as BatchNorm's
            vars(module).update({name: _opened(value) for name, value in vars(module).items()})
    return model


def _not_secret(value: Any) -> Any:
    if isinstance(value, crypten.CrypTensor):
        raise TypeError(
            "The function was given, or refers to, a tensor that is already encrypted. "
            "Pass the plain tensor as an input: each run encrypts it by itself."
        )
    return value


def _plain_input(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        raise TypeError(
            "A torch module cannot be an input. Pass it as the function, or pass "
            "mpcpack.convert(module, dummy_input) as the input."
        )
    if isinstance(value, PerRank) and any(map(torch.is_tensor, value.values)):  # tables are fine
        raise TypeError("per_rank() has no meaning here: pass each party's tensor as an input.")
    if isinstance(value, numpy.ndarray):
        return torch.tensor(value.copy())
    if torch.is_tensor(value):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value


def _in_dtype_of(module: torch.nn.Module, value: Any) -> Any:
    weight = next(module.parameters(), None)
    if weight is None or not torch.is_tensor(value) or not value.is_floating_point():
        return value
    return _plain_input(value.to(weight.dtype))


def _opened(value: Any) -> Any:
    if isinstance(value, crypten.CrypTensor):
        return value.get_plain_text()
    return value.detach().as_subclass(torch.Tensor) if torch.is_tensor(value) else value


def _opened_output(value: Any) -> Any:
    if isinstance(value, crypten.nn.Module):
        return {name: _opened(tensor) for name, tensor in value.named_parameters()}
    return _opened(value)


def _backward(output: Any, sources: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Differentiates a fixed random mix of the outputs: a plain sum hides a softmax's gradient."""
    generator = torch.Generator().manual_seed(0)
    terms = []
    for _, value in named_leaves(output, "output"):
        if isinstance(value, torch.Tensor | crypten.CrypTensor):
            weights = torch.rand(value.size(), generator=generator) + 0.5
            if value.requires_grad:
                terms.append((value * weights if value.numel() > 1 else value).sum())
    if not terms:
        raise ValueError(
            "There are no gradients to check: no output is differentiable in a floating-point "
            "input or parameter. Return the tensor itself, without get_plain_text() or detach(). "
            "Comparisons have no gradient."
        )
    sum(terms[1:], terms[0]).backward()
    return {
        name: torch.zeros(source.size()) if source.grad is None else _opened(source.grad)
        for name, source in sources.items()
    }


@dataclass(frozen=True)
class Program:
    """Holds copies of its models and inputs, and every run works on copies of those."""

    fn: Any
    inputs: tuple[Any, ...]
    gradients: bool
    random_state: RandomState

    def run(self) -> Outcome:
        """Runs on whatever CrypTen stands for now: real parties, or a simulation."""
        with crypten.enable_grad():
            return self._run(self.fn)

    def run_plain(self, settings: Settings, world_size: int, kind: type[torch.Tensor]) -> Outcome:
        with simulating(settings, world_size), computing_in_floats(kind):
            return self._run(self.fn)

    def run_reference(self, reference: Any) -> Outcome:
        """Runs a function of torch's tensors, or the module that `fn` was converted from."""
        is_module = isinstance(reference, torch.nn.Module)
        with (
            simulating(active_settings(), world_size=1),
            computing_in_floats(torch.Tensor),
            torch.set_grad_enabled(self.gradients or not is_module),
        ):
            return self._run(copy_module(reference).eval() if is_module else reference)

    def _run(self, fn: Any) -> Outcome:
        __tracebackhide__ = True
        used_models = [fn] if isinstance(fn, torch.nn.Module) else []
        tensors = [leaf for _, leaf in named_leaves(self.inputs, "") if torch.is_tensor(leaf)]
        all_inputs = self.gradients and not any(tensor.requires_grad for tensor in tensors)

        @_on_models
        def encrypt_model(value: crypten.nn.Module) -> crypten.nn.Module:
            used_models.append(model := copy.deepcopy(value).encrypt())
            for parameter in model.parameters() if self.gradients else ():
                parameter.requires_grad = True
            return model

        def encrypt_input(value: Any) -> Any:
            if not torch.is_tensor(value):
                return encrypt_model(value)
            requires_grad = value.requires_grad or (all_inputs and value.is_floating_point())
            return crypten.cryptensor(value.detach(), requires_grad=requires_grad)

        with drawing_from(self.random_state), _undoing_encryption():
            inputs = map_leaves(encrypt_input, self.inputs)
            output = rebind(encrypt_model, fn)(*inputs)
            if isinstance(self.fn, ConvertedModel) and is_language_model(self.fn.program):
                output = {"logits": output["logits"]}  # torch's cache is an object of its own
            gradients = _backward(output, _sources(inputs, used_models)) if self.gradients else {}
            return Outcome(map_leaves(_opened_output, output), gradients)


def _sources(inputs: Any, used_models: list[Any]) -> dict[str, Any]:
    """The inputs and parameters to differentiate by."""
    sources = dict(named_leaves(inputs, "input"))
    for index, model in enumerate(used_models):
        prefix = f"model[{index}]." if len(used_models) > 1 else ""
        for name, parameter in model.named_parameters():
            sources[prefix + name.removesuffix(".data")] = parameter
    return {name: value for name, value in sources.items() if getattr(value, "requires_grad", 0)}


def prepare(fn: Any, inputs: tuple[Any, ...], gradients: bool = False) -> Program:
    if not callable(fn):
        raise TypeError(f"Expected a function or a model as the first argument, not {fn!r:.60}.")
    state = random_state()
    plain_copy = _on_models(_plain_model)
    inputs = map_leaves(lambda value: _plain_input(plain_copy(_not_secret(value))), inputs)
    if isinstance(fn, torch.nn.Module):
        with drawing_from(state):
            inputs = map_leaves(partial(_in_dtype_of, fn), inputs)
            fn = trace(copy_module(fn).eval(), inputs)
    elif isinstance(fn, crypten.nn.Module):
        fn = plain_copy(fn).eval()
    else:
        fn = rebind(lambda value: plain_copy(_not_secret(value)), fn)
    return Program(fn, inputs, gradients, state)
