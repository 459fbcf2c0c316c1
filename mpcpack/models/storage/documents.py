"""A whole model as bytes: its structure, which is public, beside its weights, which are not."""

from collections.abc import Mapping
from typing import Any

import crypten
import torch

from mpcpack.errors import blaming
from mpcpack.models.conversion import convert, trace
from mpcpack.models.onnx.secrecy import is_mask
from mpcpack.models.storage import modules
from mpcpack.packing.container import check_version
from mpcpack.packing.encrypted import refuse_encrypted
from mpcpack.packing.values import pack_document, unpack_document
from mpcpack.secret.values import Value
from mpcpack.weights.chain import decode_from_values
from mpcpack.weights.pipeline import encode_to_values

KIND = "model"
VERSION = 1

Structure = dict[str, Any]


def pack_model(model: Any, dummy_input: Any = None, *, codec: Any = None) -> bytes:
    """Packs a model's graph and weights, with no pickle. Unpacking needs no model class.

    `model` is anything that `convert` takes, a converted model, or one built from `crypten.nn`'s
    own classes. A `codec` from `mpcpack.weights` encodes the weights.
    """
    structure, stored = plaintext_parts(model, dummy_input)
    if codec is not None:
        # A codec would refuse or blur an attention mask, which holds nothing that was learned.
        masks = {n: t for n, t in stored.items() if t.is_floating_point() and is_mask(t)}
        for name in masks:
            del stored[name], structure["weights"][name]
        structure["masks"] = masks
        stored = encode_to_values(codec, stored)
    return write(KIND, structure=structure, weights=stored, encoded=codec is not None)


def unpack_model(packed: bytes, *, key: Any = None) -> crypten.nn.Module:
    """Gives back a packed model, not encrypted. `key` is for a codec that needs one."""
    document = read(packed)
    with blaming("The packed model"):
        weights = document["weights"]
        if document["encoded"]:
            weights = decode_from_values(weights, key=key)
        return build(document["structure"], weights)


def plaintext_model(model: Any, dummy_input: Any) -> crypten.nn.Module:
    model = trace(model, dummy_input) if isinstance(model, torch.nn.Module) else convert(model)
    for module in model.modules():
        refuse_encrypted(module)
    return model


def plaintext_parts(model: Any, dummy_input: Any) -> tuple[Structure, Any]:
    structure, weights = dismantle(plaintext_model(model, dummy_input))
    return structure, {name: tensor.detach() for name, tensor in weights.items()}


def dismantle(model: crypten.nn.Module) -> tuple[Structure, dict[str, Value]]:
    """The structure, which holds no value of any weight, and the weights, encrypted or not."""
    inventory = modules.Inventory(model)
    root = inventory.records[-1]
    form = root if root["form"] == "onnx" else {"form": "modules", "modules": inventory.records}
    return form | {"weights": inventory.declared}, inventory.weights


def build(structure: Structure, weights: Mapping[str, torch.Tensor] | None) -> crypten.nn.Module:
    """A model that owns these weights, or zeros in their shapes."""
    declared = structure["weights"]
    if weights is None:
        weights = {
            name: torch.zeros(entry["shape"], dtype=getattr(torch, entry["dtype"]))
            for name, entry in declared.items()
        }
    shapes = {name: list(x.shape) for name, x in weights.items() if torch.is_tensor(x)}
    if shapes != {name: entry["shape"] for name, entry in declared.items()}:
        raise ValueError("its weights do not match its structure")
    trainable = {name for name, entry in declared.items() if entry["trainable"]}
    records = [structure] if structure["form"] == "onnx" else structure["modules"]
    return modules.rebuild(records, {**weights, **structure.get("masks", {})}, trainable)


def write(kind: str, **fields: Any) -> bytes:
    return pack_document(kind, {"version": VERSION, **fields})


def read(packed: bytes, kind: str = KIND) -> dict[str, Any]:
    document = unpack_document(packed, kind)
    with blaming("The packed model"):
        check_version("This packed model", document["version"], VERSION)
    return document
