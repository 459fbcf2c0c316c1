"""Declassifies the bytes of `pack_model`, working on their document as it is stored."""

from pathlib import Path
from typing import Any

import numpy as np

from mpcpack.errors import PackError
from mpcpack.packing import document_kind, pack_document, unpack_document
from mpcpack.packing.files import atomic_write
from mpcpack.weights.declassifying.flow import Flow
from mpcpack.weights.declassifying.onnx_models import parse_model, scrub_model
from mpcpack.weights.declassifying.operators import Role
from mpcpack.weights.declassifying.scrubbing import Scrubber
from mpcpack.weights.declassifying.tensor_data import TensorWriter
from mpcpack.weights.declassifying.uses import Use, find_uses

_KIND = "model"
_VERSION = 1


def is_packed(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(9)[4:] == b"\0\0\0\0{"  # safetensors: a 64-bit length, then JSON


def declassify_packed(path: Path, out: Path, scrubber: Scrubber, key: Any, overwrite: bool) -> None:
    structure, weights = _read(path, key)
    flow = None
    if structure["form"] == "onnx":
        model = parse_model(structure["graph"], path)
        flow = Flow(model, weights)
        scrub_model(model, flow, scrubber, None, TensorWriter(out.parent, out.name, "inline"))
        structure = structure | {"graph": model.SerializeToString()}

    for name, tensor in weights.items():
        if flow:
            uses = find_uses([flow.weight_inputs[name]], is_float=tensor.is_floating_point())
        else:
            uses = [Use(_role_without_graph(name), "a module")]
        # A parameter is learned whatever it holds, unless a shape depends on it.
        if structure["weights"][name]["trainable"]:
            uses.append(Use(Role.WEIGHT, "training"))
        if (values := scrubber.scrub(name, _to_numpy(tensor), uses)) is not None:
            weights[name] = tensor.new_tensor(values)

    document = {"version": _VERSION, "structure": structure, "weights": weights, "encoded": False}
    with atomic_write(out, overwrite=overwrite) as stream:
        stream.write(pack_document(_KIND, document))


def _read(path: Path, key: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    import torch

    from mpcpack.weights.pipeline import decode_from_values

    packed = path.read_bytes()
    try:
        if (kind := document_kind(packed)) != _KIND:
            raise PackError(f"It holds packed {kind[:40]!r}, not a model from pack_model().")
        document = unpack_document(packed, _KIND)
        if document["version"] != _VERSION:
            raise PackError("It is a packed model of another version. Upgrade mpcpack.")
        structure, weights = document["structure"], document["weights"]
        if document["encoded"]:
            weights = decode_from_values(weights, key=key)
        if weights.keys() != structure["weights"].keys() or not all(
            isinstance(tensor, torch.Tensor) for tensor in weights.values()
        ):
            raise PackError("Its weights do not match its structure.")
    except PackError as error:
        raise PackError(f"Cannot declassify {path}. {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise PackError(f"Cannot declassify {path}. Its packed model is malformed.") from error
    return structure, dict(weights)


def _role_without_graph(name: str) -> Role:
    if name.endswith("running_var"):
        return Role.VARIANCE
    return Role.WEIGHT if name.endswith("running_mean") else Role.UNKNOWN


def _to_numpy(tensor: Any) -> np.ndarray:
    tensor = tensor.detach()
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
