"""Declassifies the bytes of `pack_model`, working on their document as it is stored."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mpcpack.errors import PackError, blaming, explaining
from mpcpack.packing.container import check_version
from mpcpack.packing.values import document_kind, pack_document, unpack_document
from mpcpack.weights.declassifying.flow import Flow
from mpcpack.weights.declassifying.onnx_models import parse_model, scrub_model
from mpcpack.weights.declassifying.operators import Role
from mpcpack.weights.declassifying.scrubbing import Scrubber
from mpcpack.weights.declassifying.tensor_data import TensorWriter
from mpcpack.weights.declassifying.uses import Use, find_uses

_KIND = "model"
_VERSION = 1
_BUFFER_ROLES = {"running_mean": Role.WEIGHT, "running_var": Role.VARIANCE}

_Record = dict[str, Any]


def declassify_packed(path: Path, scrubber: Scrubber, key: Any) -> bytes:
    with explaining(f"Cannot declassify {path}. ", PackError), blaming("Its packed model"):
        structure, weights = _read(path.read_bytes(), key)
        _scrub(structure, weights, scrubber)
    document = {"version": _VERSION, "structure": structure, "weights": weights, "encoded": False}
    return pack_document(_KIND, document)


def _read(packed: bytes, key: Any) -> tuple[_Record, dict[str, Any]]:
    if (kind := document_kind(packed)) != _KIND:
        raise PackError(f"It holds packed {kind[:40]!r}, not a model from pack_model().")
    document = unpack_document(packed, _KIND)
    check_version("It", document["version"], _VERSION)
    weights = document["weights"]
    if document["encoded"]:
        from mpcpack.weights.chain import decode_from_values

        weights = decode_from_values(weights, key=key)
    return document["structure"], weights


def _scrub(structure: _Record, weights: dict[str, Any], scrubber: Scrubber) -> None:
    masks = structure.get("masks", {})  # pack_model keeps attention masks away from a codec
    uses, tensors = defaultdict(list), weights | masks
    for record in [structure] if structure["form"] == "onnx" else structure["modules"]:
        scrub_record = _scrub_graph if record["form"] == "onnx" else _scrub_module
        for name, use in scrub_record(record, tensors, scrubber):
            uses[name].append(use)
    for name, tensor in weights.items():
        # Here it is known that a lone 0.5 was learned, and is no part of a formula.
        if structure["weights"][name]["trainable"] and tensor.numel() == 1:
            uses[name].append(Use(Role.WEIGHT, "training"))
        weights[name] = _scrubbed(name, tensor, uses[name], scrubber)
    for name, tensor in masks.items():
        masks[name] = _scrubbed(name, tensor, uses[name], scrubber)


def _scrub_graph(
    record: _Record, weights: dict[str, Any], scrubber: Scrubber
) -> Iterator[tuple[str, Use]]:
    """Scrubs the public constants, where an exporter may have left a learned scalar."""
    model = parse_model(record["graph"], "Its graph")
    flow = Flow(model, record["names"])
    scrub_model(model, flow, scrubber, None, TensorWriter(Path(), "", "inline"))
    record["graph"] = model.SerializeToString()
    for inner, name in record["names"].items():
        is_float = weights[name].is_floating_point()
        for use in find_uses([flow.weight_inputs[inner]], is_float=is_float):
            yield name, use


def _scrub_module(
    record: _Record, weights: dict[str, Any], scrubber: Scrubber
) -> Iterator[tuple[str, Use]]:
    kind, settings = record["class"], record["settings"]
    if hasattr(value := settings.get("value"), "numel"):
        # CrypTen's constants hold shapes and indices as floats.
        if value.frac().any():
            use = Use(Role.SETTING, kind)
        else:
            use = Use(Role.STRUCTURE, f"whole numbers of a {kind}")
        settings["value"] = _scrubbed(f"{kind}.value", value, [use], scrubber)
    for name in record["parameters"].values():
        yield name, Use(Role.WEIGHT, kind)
    for key, name in record["buffers"].items():
        yield name, Use(_BUFFER_ROLES.get(key, Role.UNKNOWN), kind)


def _scrubbed(name: str, tensor: Any, uses: list[Use], scrubber: Scrubber) -> Any:
    lacks_numpy_type = str(tensor.dtype).startswith(("torch.bfloat", "torch.float8"))
    values: np.ndarray = (tensor.float() if lacks_numpy_type else tensor).detach().numpy()
    new = scrubber.scrub(name, values, uses)
    return tensor if new is None else tensor.new_tensor(new)
