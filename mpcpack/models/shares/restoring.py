"""Shared tensors and models from a save, whose checksum does not vouch for its structure."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import crypten
import torch
from crypten.mpc import MPCTensor

from mpcpack.compat.dtypes import label_of, set_dtype
from mpcpack.errors import PackError
from mpcpack.models.shares.contents import (
    CONTAINERS,
    LABELS,
    PRIMITIVES,
    fingerprint,
    is_encrypted_model,
    slots,
)
from mpcpack.models.storage import documents
from mpcpack.packing.container import element_count
from mpcpack.secret.values import is_secret
from mpcpack.wire.checks.fingerprints import mark_as_new

_MOST_DIFFERENCES_SHOWN = 5
_MOST_TIES = 64  # how many models of one save may hold the same weights


class Restorer:
    """`prepare` does all that can fail, so that no party's model changes unless all can."""

    def __init__(self, model: Any) -> None:
        self._rebuilds = model is None
        self._models = list(model) if isinstance(model, list | tuple) else [model]
        self._shares: list[Any] = []
        self._unused: set[tuple[str, int]] = set()
        self._changes: list[tuple[Any, str, Any, Any]] = []  # module, name, old and new tensor
        self._encrypted: list[set[str]] = []
        self._result: Any = None

    def prepare(self, document: dict[str, Any], path: Path) -> str:
        """Returns the fingerprint of the save, which must be the same on every party."""
        with _blaming(path):
            records = document["models"]
            self._shares = [_shared_tensor(**record) for record in document["shares"]]
            self._unused = {
                (table, index)
                for table in ("shares", "models")
                for index in range(len(document[table]))
            }
            self._value(document["value"], records)
            states = [self._state(record) for record in records]
            if self._unused:
                raise ValueError("it holds a share or a model that its value does not use")
            structures = [record["structure"] for record in records]
        if self._rebuilds and None in structures:
            raise TypeError(
                "The save holds a model that only your own code can build. Pass one of the same "
                "structure to load it into: load_shares(directory, model)."
            )
        if not self._rebuilds:
            _check_models(self._models, len(records))
        with _blaming(path):
            if self._rebuilds:
                self._models = _rebuilt(structures, states)
            for model, record in zip(self._models, records, strict=True):
                self._plan(model, record)
            self._result = self._value(document["value"], self._models)
            return fingerprint(document)

    def modules_to_encrypt(self) -> list[torch.nn.Module]:
        """A torch module takes shares in place, so it must hold secrets before the final plan."""
        torchs = (model for model in self._models if isinstance(model, torch.nn.Module))
        return [model for model in torchs if not is_encrypted_model(model)]

    def _state(self, record: dict[str, Any]) -> dict[str, Any]:
        return {name: self._value(node, []) for name, node in record["state"].items()}

    def _plan(self, model: Any, record: dict[str, Any]) -> None:
        _check_fit(model, self._state(record))
        self._encrypted.append(set(record["encrypted"]))
        reused = set()
        for full_name, module, name, old in slots(model):
            node = record["state"][full_name]
            new = self._value(node, [])
            if isinstance(old, MPCTensor) and isinstance(new, MPCTensor) and id(old) not in reused:
                # In place, so that an optimizer keeps pointing at the model's parameters.
                reused.add(id(old))
                self._shares[node[1]] = old
                self._changes.append((module, name, old, new))
                continue
            if isinstance(module, torch.nn.Module):  # a plain tensor, or a tied one once more
                self._changes.append((module, name, old, old if is_secret(old) else new))
                continue
            if not self._rebuilds and id(new) not in reused and hasattr(old, "requires_grad"):
                new.requires_grad = old.requires_grad
            self._changes.append((module, name, None, new))

    def restore(self) -> Any:
        for module, name, old, new in self._changes:
            if is_secret(old):
                old._tensor, old.ptype, old.grad = new._tensor, new.ptype, None
                set_dtype(old, label_of(new))
            elif old is not None:
                old.detach().copy_(new)
            if isinstance(module, crypten.nn.Module):
                put = module.set_parameter if name in module._parameters else module.set_buffer
                put(name, new if old is None else old)
        for model, encrypted in zip(self._models, self._encrypted, strict=True):
            for name, module in (
                model.named_modules() if isinstance(model, crypten.nn.Module) else ()
            ):
                module.encrypted = name in encrypted
                # Batch normalization caches this function of its running variance.
                if vars(module).get("inv_var") is not None:
                    module.inv_var = None
        for tensor in self._shares:
            mark_as_new(tensor)
        return self._result

    def _value(self, node: list[Any], models: list[Any]) -> Any:
        tag, item, *extras = node
        if tag == "plain":
            return item
        if tag in ("shares", "models"):
            table = self._shares if tag == "shares" else models
            if type(item) is not int or not 0 <= item < len(table):
                raise ValueError(f"it refers to item {item!r:.20} of {len(table)} {tag}")
            self._unused.discard((tag, item))
            return table[item]
        inner = [self._value(each, models) for each in item]
        if tag in ("list", "tuple"):
            return CONTAINERS[tag](inner)
        keys, metadata = extras
        mapping = CONTAINERS[tag](zip(keys, inner, strict=True))
        if len(mapping) != len(inner):
            raise ValueError("a dict has the same key twice")
        if metadata is not None:
            mapping._metadata = metadata  # CrypTen's load_state_dict insists on it
        return mapping


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        with documents.blaming_the_bytes("save"):
            yield
    except PackError as error:
        raise PackError(f"Cannot load {path}. {error}") from error


def _check_models(models: list[Any], saved: int) -> None:
    for model in models:
        if not isinstance(model, crypten.nn.Module | torch.nn.Module):
            raise TypeError(f"model must be a CrypTen or torch module, not {type(model).__name__}.")
    if len(models) != saved:
        raise TypeError(
            f"Models in the save: {saved}; passed as model=: {len(models)}. "
            "Pass one model of the same structure for each, in order."
        )


def _check_fit(model: Any, state: dict[str, Any]) -> None:
    saved, own = (
        _kinds(each, model) for each in (state, {name: x for name, _, _, x in slots(model)})
    )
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


def _kinds(state: dict[str, Any], model: Any) -> dict[str, str]:
    """What must agree. A torch module keeps its own tensors, and so its ties and its plain ones."""
    kinds = {name: _shape(tensor) for name, tensor in state.items()}
    first_names: dict[int, str] = {}
    will_be_secret = not is_encrypted_model(model) and not is_secret(*state.values())
    for name, tensor in state.items() if isinstance(model, torch.nn.Module) else ():
        if (first := first_names.setdefault(id(tensor), name)) != name:
            kinds[name] += f", tied to {first}"
        if torch.is_tensor(tensor) and tensor.is_floating_point() and not will_be_secret:
            kinds[name] += ", not encrypted"
    return kinds


def _is_dense(item: Any) -> bool:
    return isinstance(item, MPCTensor) or (torch.is_tensor(item) and item.layout is torch.strided)


def _shape(item: Any) -> str:
    return str(list(item.size())) if isinstance(item, torch.Tensor | MPCTensor) else "no tensor"


def _rebuilt(structures: list[dict[str, Any]], states: list[dict[str, Any]]) -> list[Any]:
    """Models are built on zeros, so what they declare must be in proportion to the file."""
    tensors = {id(item): item for state in states for item in state.values() if _is_dense(item)}
    held = sum(math.prod(item.size()) for item in tensors.values())
    entries = [entry for structure in structures for entry in structure["weights"].values()]
    if sum(element_count(entry["shape"]) for entry in entries) > _MOST_TIES * held:
        raise ValueError("a model's structure has more weights than were saved")
    return [documents.build(structure, None) for structure in structures]


def _shared_tensor(
    share: torch.Tensor,
    sharing: str,
    precision_bits: int,
    requires_grad: bool | None,
    dtype: str | None = None,
) -> Any:
    if not _is_dense(share) or share.dtype is not torch.int64:
        raise ValueError("a share is not a tensor of int64")
    if sharing not in PRIMITIVES:
        raise ValueError(f"the sharing {sharing!r:.40} is neither arithmetic nor binary")
    if type(precision_bits) is not int or not 0 <= precision_bits < 64:
        raise ValueError(f"a share has a precision of {precision_bits!r:.20} bits")
    if requires_grad is None:
        return PRIMITIVES[sharing].from_shares(share, precision=precision_bits)
    tensor = MPCTensor.from_shares(share, precision_bits, getattr(crypten.mpc, sharing))
    tensor.requires_grad = bool(requires_grad)
    return set_dtype(tensor, dtype and LABELS[dtype])
