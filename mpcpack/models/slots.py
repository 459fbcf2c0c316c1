"""The parameters and buffers of a torch module or a CrypTen model, each where it is held."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import crypten
import torch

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
