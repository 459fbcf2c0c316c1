"""Shared tensors and models as packable values. docs/shares.md has the format."""

import hashlib
from collections import OrderedDict, defaultdict
from typing import Any

import crypten
import torch
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor

from mpcpack.compat.dtypes import Label, label_of
from mpcpack.errors import PackError
from mpcpack.models.slots import is_encrypted_model, state_of
from mpcpack.models.storage import documents

PRIMITIVES = {"arithmetic": ArithmeticSharedTensor, "binary": BinarySharedTensor}
CONTAINERS = {"list": list, "tuple": tuple, "dict": dict, "ordereddict": OrderedDict}
LABELS: dict[str, Label] = {"int": int, "float": float} | {
    name: getattr(torch, name) for name in ("bool", "int32", "int64", "float32", "float64")
}
_LABEL_NAMES = {label: name for name, label in LABELS.items()}


def describe(value: Any, shared: list[Any]) -> dict[str, Any]:
    """Moves shares and models into tables, and leaves their numbers in a tree of the rest.

    The shared tensors themselves are added to `shared`.
    """
    tables: dict[str, list[Any]] = {"shares": [], "models": []}
    numbers: dict[int, int] = {}

    def entry(table: str, item: Any) -> list[Any]:
        if id(item) not in numbers:
            record = _share_record(item) if table == "shares" else model_record(item)
            numbers[id(item)] = len(tables[table])
            tables[table].append(record)
            if table == "shares":
                shared.append(item)
        return [table, numbers[id(item)]]

    def model_record(model: Any) -> dict[str, Any]:
        modules = model.named_modules() if isinstance(model, crypten.nn.Module) else ()
        return {
            "encrypted": [name for name, module in modules if module.encrypted],
            "state": {name: node(tensor) for name, tensor in state_of(model).items()},
            "structure": _structure(model),
        }

    def node(item: Any) -> list[Any]:
        if isinstance(item, (MPCTensor, *PRIMITIVES.values())):
            return entry("shares", item)
        if isinstance(item, crypten.nn.Module) or is_encrypted_model(item):
            return entry("models", item)
        if isinstance(item, torch.optim.Optimizer):
            item = item.state_dict()
        if type(item) is defaultdict:  # an optimizer's state
            item = dict(item)
        if type(item) in CONTAINERS.values():
            is_mapping = isinstance(item, dict)
            inner = [node(each) for each in (item.values() if is_mapping else item)]
            if any(each[0] != "plain" for each in inner):
                extras = [list(item), getattr(item, "_metadata", None)] if is_mapping else []
                return [type(item).__name__.lower(), inner, *extras]
        return ["plain", item]

    try:
        return {"value": node(value), **tables}
    except RecursionError:
        raise PackError("The value contains itself, or is nested too deeply to save.") from None


def _structure(model: Any) -> dict[str, Any] | None:
    """What rebuilds the model without its class, or None if it cannot be rebuilt so."""
    if isinstance(model, torch.nn.Module):
        return None
    try:
        structure, weights = documents.dismantle(model)
    except PackError:
        return None
    saved = set(map(id, state_of(model).values()))
    return structure if saved >= set(map(id, weights.values())) else None


def _share_record(tensor: Any) -> dict[str, Any]:
    is_wrapped = isinstance(tensor, MPCTensor)
    primitive = tensor._tensor if is_wrapped else tensor
    return {
        "share": primitive.share,
        "sharing": "binary" if isinstance(primitive, BinarySharedTensor) else "arithmetic",
        "precision_bits": primitive.encoder._precision_bits,
        "requires_grad": bool(tensor.requires_grad) if is_wrapped else None,
        "dtype": _LABEL_NAMES[label_of(tensor)] if is_wrapped else None,
    }


def fingerprint(contents: dict[str, Any]) -> str:
    """Covers what all parties know anyway. Plain values may be private, so they stay out."""
    shares = [(*e["share"].shape, e["sharing"], e["precision_bits"]) for e in contents["shares"]]
    models = [
        [(name, node) for name, node in record["state"].items() if node[0] == "shares"]
        for record in contents["models"]
    ]
    outline = shares, models, _outline(contents["value"])
    return hashlib.sha256(repr(outline).encode()).hexdigest()


def _outline(node: list[Any]) -> Any:
    if node[0] not in CONTAINERS:
        return None if node[0] == "plain" else node
    keys = node[2] if len(node) > 2 else [None] * len(node[1])
    return [(key, _outline(e)) for key, e in zip(keys, node[1], strict=True) if e[0] != "plain"]
