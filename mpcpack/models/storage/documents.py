"""A whole model as bytes: its structure, which is public, beside its weights, which are not."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import crypten
import torch

from mpcpack.errors import ConversionError, PackError
from mpcpack.models.conversion import convert, trace
from mpcpack.models.onnx.secrecy import is_mask
from mpcpack.models.storage import modules
from mpcpack.packing import pack_document, refuse_encrypted, unpack_document
from mpcpack.secret.values import Value, is_secret

KIND = "model"
VERSION = 1

Structure = dict[str, Any]


def pack_model(model: Any, dummy_input: Any = None, *, codec: Any = None) -> bytes:
    """Packs a model's graph and weights, with no pickle. Unpacking needs no model class.

    `model` is anything that `convert` takes, a converted model, or one built from `crypten.nn`'s
    own classes. A `codec` from `mpcpack.weights` encodes the weights.
    """
    structure, weights = dismantle(plaintext_model(model, dummy_input))
    stored: Any = {name: tensor.detach() for name, tensor in weights.items()}
    if codec is not None:
        from mpcpack.weights.pipeline import encode_to_values

        # A codec would refuse or blur an attention mask, which holds nothing that was learned.
        masks = {n: t for n, t in stored.items() if t.is_floating_point() and is_mask(t)}
        for name in masks:
            del stored[name], structure["weights"][name]
        structure["masks"] = masks
        stored = encode_to_values(codec, stored)
    document = {"version": VERSION, "structure": structure, "weights": stored}
    return pack_document(KIND, document | {"encoded": codec is not None})


def unpack_model(packed: bytes, *, key: Any = None) -> crypten.nn.Module:
    """Gives back a packed model, not encrypted. `key` is for a codec that needs one."""
    document = read(packed)
    with blaming_the_bytes():
        weights = document["weights"]
        if document["encoded"]:
            from mpcpack.weights.chain import decode_from_values

            weights = decode_from_values(weights, key=key)
        return build(document["structure"], weights)


def plaintext_model(model: Any, dummy_input: Any) -> crypten.nn.Module:
    model = trace(model, dummy_input) if isinstance(model, torch.nn.Module) else convert(model)
    for module in model.modules():
        refuse_encrypted(module)
    return model


def dismantle(model: crypten.nn.Module) -> tuple[Structure, dict[str, Value]]:
    """The structure, which holds no value of any weight, and the weights, encrypted or not."""
    inventory = modules.Inventory(model)
    shapes = {
        name: {
            "shape": list(tensor.shape),
            "dtype": "float32" if is_secret(tensor) else str(tensor.dtype).removeprefix("torch."),
            "trainable": name in inventory.trainable,
        }
        for name, tensor in inventory.weights.items()
    }
    root = inventory.records[-1]
    form = root if root["form"] == "onnx" else {"form": "modules", "modules": inventory.records}
    return form | {"weights": shapes}, inventory.weights


def build(structure: Structure, weights: Mapping[str, torch.Tensor] | None) -> crypten.nn.Module:
    """A model that owns these weights, or zeros in their shapes."""
    declared = structure["weights"]
    if weights is None:
        weights = {
            name: torch.zeros(entry["shape"], dtype=getattr(torch, entry["dtype"]))
            for name, entry in declared.items()
        }
    shapes = {
        name: list(tensor.shape) for name, tensor in weights.items() if torch.is_tensor(tensor)
    }
    if shapes != {name: entry["shape"] for name, entry in declared.items()}:
        raise ValueError("its weights do not match its structure")
    trainable = {name for name, entry in declared.items() if entry["trainable"]}
    records = [structure] if structure["form"] == "onnx" else structure["modules"]
    return modules.rebuild(records, {**weights, **structure.get("masks", {})}, trainable)


def read(packed: bytes, kind: str = KIND) -> dict[str, Any]:
    document = unpack_document(packed, kind)
    with blaming_the_bytes():
        if (version := document["version"]) != VERSION:
            raise PackError(
                f"This is a packed model of version {version!r:.20}, and this mpcpack reads "
                f"version {VERSION}. Upgrade mpcpack."
            )
    return document


@contextmanager
def blaming_the_bytes(subject: str = "packed model") -> Iterator[None]:
    try:
        yield
    except (PackError, ImportError, MemoryError):
        raise
    except ConversionError as error:
        raise PackError(f"This {subject} may need a newer mpcpack. {error}") from error
    except Exception as error:
        raise PackError(
            f"The {subject} is malformed: {type(error).__name__}: {error!s:.200}"
        ) from error
