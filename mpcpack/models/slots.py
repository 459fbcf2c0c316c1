"""The parameters and buffers of a torch module or a CrypTen model, and copies that share them."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import crypten
import torch
from torch import Tensor, nn

from mpcpack.secret.values import Value, is_secret

Model: TypeAlias = torch.nn.Module | crypten.nn.Module


class Slot(NamedTuple):
    path: str
    module: Any
    name: str
    tensor: Value


def slots(model: Model) -> Iterator[Slot]:
    """In the order of a state dict."""
    for prefix, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None or isinstance(module, crypten.nn.Module):
                yield Slot(f"{prefix}.{name}" if prefix else name, module, name, tensor)


def first_names(state: Mapping[str, Value]) -> dict[str, str]:
    """For each name, the first that its tensor has. They differ where weights are tied."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}


def state_of(model: Model) -> dict[str, Value]:
    return {slot.path: slot.tensor for slot in slots(model)}


def is_encrypted_model(model: object) -> bool:
    if isinstance(model, torch.nn.Module):
        return is_secret(*state_of(model).values())
    return isinstance(model, crypten.nn.Module) and any(each.encrypted for each in model.modules())


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter and buffer once."""
    state = state_of(model)
    return {name: state[name] for name in first_names(state).values()}


def copy_module(
    model: nn.Module,
    stand_ins: Mapping[str, Tensor] | None = None,
    made: dict[int, Any] | None = None,
) -> nn.Module:
    """A deep copy, even of a module that keeps computed tensors, as weight_norm does.

    A parameter or buffer that has a stand-in is not copied, and shares that tensor's memory. `made`
    is deepcopy's memo.
    """
    made = {} if made is None else made
    kept = (
        value
        for module in model.modules()
        for value in [*vars(module).values(), *module._buffers.values()]
    )
    computed = [value for value in kept if torch.is_tensor(value) and not value.is_leaf]
    with torch.no_grad():  # or a ScriptModule's parameters are copied as computed tensors
        made |= {id(value): value.clone() for value in computed}
        for name, own in named_tensors(model).items():
            if stand_ins and name in stand_ins and type(own) in (Tensor, nn.Parameter):
                stand_in = stand_ins[name].detach().to(own)
                made[id(own)] = stand_in if type(own) is Tensor else nn.Parameter(stand_in, False)
        copied = copy.deepcopy(model, made)
    for own, original in zip(copied.parameters(), model.parameters(), strict=True):
        own.requires_grad_(original.requires_grad)
    return copied
