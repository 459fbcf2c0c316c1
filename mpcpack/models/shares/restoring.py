"""Shared tensors and models from a save, whose checksum does not vouch for its structure."""

import math
from typing import Any

import crypten
import torch
from crypten.mpc import MPCTensor

from mpcpack.compat.dtypes import label_of, set_dtype
from mpcpack.errors import blaming
from mpcpack.models.encrypting import encrypt_module
from mpcpack.models.shares.contents import CONTAINERS, LABELS, PRIMITIVES, fingerprint
from mpcpack.models.slots import Model, first_names, is_encrypted_model, slots, state_of
from mpcpack.models.storage import documents
from mpcpack.packing.container import element_count
from mpcpack.packing.model_state import require_fit
from mpcpack.secret.values import is_secret
from mpcpack.wire.checks.fingerprints import mark_as_new

_ADVICE = "Build the model as the job that saved it did."
_MOST_TIES = 64  # how many models of one save may hold the same weights


class Restorer:
    """All that can fail is done first, so that no party's model changes unless all can."""

    def __init__(self, document: dict[str, Any], model: Any) -> None:
        self._document, self._rebuilds = document, model is None
        self._models = list(model) if isinstance(model, list | tuple) else [model]
        self._used: set[tuple[str, int]] = set()
        with blaming("The save"):
            records = document["models"]
            self._shares = [_shared_tensor(**record) for record in document["shares"]]
            self._value(document["value"], records)
            states = [{n: self._value(x, []) for n, x in each["state"].items()} for each in records]
            if len(self._used) < len(self._shares) + len(records):
                raise ValueError("it holds a share or a model that its value does not use")
            structures = [record["structure"] for record in records]
            self._encrypted = [set(record["encrypted"]) for record in records]
            self.fingerprint = fingerprint(document)  # which must be the same on every party
        if not self._rebuilds:
            _check_models(self._models, len(records))
        elif None in structures:
            raise TypeError(
                "The save holds a model that only your own code can build. Pass one of the same "
                "structure to load it into: load_shares(directory, model)."
            )
        with blaming("The save"):
            self._models = _rebuilt(structures, states) if self._rebuilds else self._models
            for each, state in zip(self._models, states, strict=True):
                own = _kinds(state_of(each), each)
                require_fit(_kinds(state, each), own, "saved shares", _ADVICE)

    def restore(self) -> Any:
        for model in [each for each in self._models if not is_encrypted_model(each)]:
            if isinstance(model, torch.nn.Module):  # it takes shares in place
                encrypt_module(model)
        records = self._document["models"]
        for model, record, encrypted in zip(self._models, records, self._encrypted, strict=True):
            self._fill(model, record["state"])
            for name, module in () if isinstance(model, torch.nn.Module) else model.named_modules():
                module.encrypted = name in encrypted
                # Batch normalization caches this function of its running variance.
                if vars(module).get("inv_var") is not None:
                    module.inv_var = None
        for tensor in self._shares:
            mark_as_new(tensor)
        return self._value(self._document["value"], self._models)

    def _fill(self, model: Model, nodes: dict[str, list[Any]]) -> None:
        reused = set()
        for path, module, name, old in slots(model):
            new = self._value(nodes[path], [])
            if isinstance(old, MPCTensor) and isinstance(new, MPCTensor) and id(old) not in reused:
                # In place, so that an optimizer keeps pointing at the model's parameters.
                reused.add(id(old))
                old._tensor, old.ptype, old.grad = new._tensor, new.ptype, None
                self._shares[nodes[path][1]] = set_dtype(old, label_of(new))
            elif isinstance(module, crypten.nn.Module):
                if not self._rebuilds and id(new) not in reused and _may_train(new):
                    new.requires_grad = old.requires_grad
                setattr(module, name, new)
            elif not is_secret(old):  # otherwise it is a tied one once more
                old.detach().copy_(new)

    def _value(self, node: list[Any], models: list[Any]) -> Any:
        tag, item, *extras = node
        if tag == "plain":
            return item
        if tag in ("shares", "models"):
            table = self._shares if tag == "shares" else models
            if type(item) is not int or not 0 <= item < len(table):
                raise ValueError(f"it refers to item {item!r:.20} of {len(table)} {tag}")
            self._used.add((tag, item))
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


def _may_train(item: Any) -> bool:
    return _is_dense(item) and (is_secret(item) or item.is_floating_point())


def _check_models(models: list[Any], saved: int) -> None:
    for model in models:
        if not isinstance(model, Model):
            raise TypeError(f"model must be a CrypTen or torch module, not {type(model).__name__}.")
    if len(models) != saved:
        raise TypeError(
            f"Models in the save: {saved}; passed as model=: {len(models)}. "
            "Pass one model of the same structure for each, in order."
        )


def _kinds(state: dict[str, Any], model: Any) -> dict[str, str]:
    """What must agree. A torch module keeps its own tensors, and so its ties and its plain ones."""
    shapes = {n: list(x.shape) for n, x in state.items() if isinstance(x, torch.Tensor | MPCTensor)}
    kinds = {name: str(shapes.get(name, "no tensor")) for name in state}
    will_be_secret = not is_encrypted_model(model) and not is_secret(*state.values())
    for name, first in first_names(state).items() if isinstance(model, torch.nn.Module) else ():
        if first != name:
            kinds[name] += f", tied to {first}"
        if torch.is_tensor(state[name]) and state[name].is_floating_point() and not will_be_secret:
            kinds[name] += ", not encrypted"
    return kinds


def _is_dense(item: Any) -> bool:
    return isinstance(item, MPCTensor) or (torch.is_tensor(item) and item.layout is torch.strided)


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
