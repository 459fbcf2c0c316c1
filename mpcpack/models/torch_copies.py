"""Copies of a torch module, with its weights or without them."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mpcpack.models.slots import first_names, state_of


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
