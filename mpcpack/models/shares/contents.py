"""Shared tensors and models to and from packable values. docs/shares.md has the format."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import crypten
import torch
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor

from mpcpack.errors import PackError
from mpcpack.models.storage import documents
from mpcpack.wire.checks.fingerprints import mark_as_new

_PRIMITIVES = {"arithmetic": ArithmeticSharedTensor, "binary": BinarySharedTensor}
_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict, "ordereddict": OrderedDict}
_MOST_DIFFERENCES_SHOWN = 5


def _slots(model: Any) -> Iterator[tuple[str, Any, str, Any]]:
    """Each parameter and buffer as (full name, module, its name there, tensor)."""
    for prefix, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            yield f"{prefix}.{name}" if prefix else name, module, name, tensor


def describe(value: Any) -> dict[str, Any]:
    """Moves shares and models into tables, and leaves their numbers in a tree of the rest."""
    tables: dict[str, list[Any]] = {"shares": [], "models": []}
    numbers: dict[int, int] = {}

    def entry(table: str, item: Any) -> list[Any]:
        if id(item) not in numbers:
            record = _share_record(item) if table == "shares" else model_record(item)
            numbers[id(item)] = len(tables[table])
            tables[table].append(record)
        return [table, numbers[id(item)]]

    def model_record(model: Any) -> dict[str, Any]:
        return {
            "encrypted": [name for name, module in model.named_modules() if module.encrypted],
            "state": {name: node(tensor) for name, _, _, tensor in _slots(model)},
            "structure": _structure(model),
        }

    def node(item: Any) -> list[Any]:
        if isinstance(item, (MPCTensor, *_PRIMITIVES.values())):
            return entry("shares", item)
        if isinstance(item, crypten.nn.Module):
            return entry("models", item)
        if type(item) in _CONTAINERS.values():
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
    try:
        structure, weights = documents.dismantle(model)
    except PackError:
        return None
    saved = {id(tensor) for *_, tensor in _slots(model)}
    return structure if saved >= set(map(id, weights.values())) else None


def _share_record(tensor: Any) -> dict[str, Any]:
    is_wrapped = isinstance(tensor, MPCTensor)
    primitive = tensor._tensor if is_wrapped else tensor
    return {
        "share": primitive.share,
        "sharing": "binary" if isinstance(primitive, BinarySharedTensor) else "arithmetic",
        "precision_bits": primitive.encoder._precision_bits,
        "requires_grad": bool(tensor.requires_grad) if is_wrapped else None,
    }


def fingerprint(contents: dict[str, Any]) -> str:
    """Covers what all parties know anyway. Plain values may be private, so they stay out."""
    shares = [(*e["share"].shape, e["sharing"], e["precision_bits"]) for e in contents["shares"]]
    return hashlib.sha256(repr((shares, _outline(contents["value"]))).encode()).hexdigest()


def _outline(node: list[Any]) -> Any:
    if node[0] not in _CONTAINERS:
        return node
    keys = node[2] if len(node) > 2 else [None] * len(node[1])
    return [(key, _outline(e)) for key, e in zip(keys, node[1], strict=True) if e[0] != "plain"]


class Restorer:
    """`prepare` does all that can fail, so that no party's model changes unless all can."""

    def __init__(self, model: Any) -> None:
        self._rebuilds = model is None
        self._models = list(model) if isinstance(model, list | tuple) else [model]
        self._document: dict[str, Any] = {}
        self._shares: list[Any] = []

    def prepare(self, document: dict[str, Any]) -> None:
        self._document = document
        if self._rebuilds:
            self._models = [_rebuilt(record["structure"]) for record in document["models"]]
        for model in self._models:
            if not isinstance(model, crypten.nn.Module):
                raise TypeError(
                    f"model must be a crypten.nn.Module, not {type(model).__name__}. "
                    "Convert a torch model with mpcpack.convert() first."
                )
        if len(self._models) != len(document["models"]):
            raise TypeError(
                f"Models in the save: {len(document['models'])}; passed as model=: "
                f"{len(self._models)}. Pass one model of the same structure for each, in order."
            )
        for model, record in zip(self._models, document["models"], strict=True):
            self._check_fit(model, record["state"])

    def _check_fit(self, model: Any, state: dict[str, list[Any]]) -> None:
        saved = {
            name: _shape(self._document["shares"][item]["share"] if tag == "shares" else item)
            for name, (tag, item, *_) in state.items()
        }
        own = {name: _shape(tensor) for name, _, _, tensor in _slots(model)}
        differences = [
            f"{name} is {saved.get(name, 'absent')} in the save and {own.get(name, 'absent')} here"
            for name in saved | own
            if saved.get(name) != own.get(name)
        ]
        if differences:
            hidden = len(differences) - _MOST_DIFFERENCES_SHOWN
            raise PackError(
                "The saved shares do not fit the model: "
                + "; ".join(differences[:_MOST_DIFFERENCES_SHOWN])
                + (f"; and {hidden} more" if hidden > 0 else "")
                + ". Build the model as the job that saved it did."
            )

    def restore(self) -> Any:
        self._shares = [_shared_tensor(**record) for record in self._document["shares"]]
        for model, record in zip(self._models, self._document["models"], strict=True):
            self._fill(model, record)
        return self._value(self._document["value"])

    def _fill(self, model: Any, record: dict[str, Any]) -> None:
        reused = set()
        for full_name, module, name, old in list(_slots(model)):
            node = record["state"][full_name]
            new = self._value(node)
            if isinstance(old, MPCTensor) and isinstance(new, MPCTensor) and id(old) not in reused:
                # In place, so that an optimizer keeps pointing at the model's parameters.
                reused.add(id(old))
                old._tensor, old.ptype, old.grad = new._tensor, new.ptype, None
                new = self._shares[node[1]] = old
            elif not self._rebuilds and hasattr(old, "requires_grad"):
                new.requires_grad = old.requires_grad
            (module.set_parameter if name in module._parameters else module.set_buffer)(name, new)
        encrypted = set(record["encrypted"])
        for name, module in model.named_modules():
            module.encrypted = name in encrypted
            # Batch normalization caches this function of its running variance.
            if vars(module).get("inv_var") is not None:
                module.inv_var = None

    def _value(self, node: list[Any]) -> Any:
        tag, item, *extras = node
        if tag == "plain":
            return item
        if tag in ("shares", "models"):
            return (self._shares if tag == "shares" else self._models)[item]
        inner = map(self._value, item)
        if not extras:
            return _CONTAINERS[tag](inner)
        keys, metadata = extras
        mapping = _CONTAINERS[tag](zip(keys, inner, strict=True))
        if metadata is not None:
            mapping._metadata = metadata  # CrypTen's load_state_dict insists on it
        return mapping


def _rebuilt(structure: dict[str, Any] | None) -> Any:
    if structure is None:
        raise TypeError(
            "The save holds a model that only your own code can build. Pass one of the same "
            "structure to load it into: load_shares(directory, model)."
        )
    with documents.blaming_the_bytes():
        return documents.build(structure, None)


def _shape(item: Any) -> str:
    return str(list(item.size())) if isinstance(item, torch.Tensor | MPCTensor) else "no tensor"


def _shared_tensor(
    share: torch.Tensor, sharing: str, precision_bits: int, requires_grad: bool | None
) -> Any:
    if requires_grad is None:
        tensor = _PRIMITIVES[sharing].from_shares(share, precision=precision_bits)
    else:
        tensor = MPCTensor.from_shares(share, precision_bits, getattr(crypten.mpc, sharing))
        tensor.requires_grad = requires_grad
    mark_as_new(tensor)
    return tensor
