"""Replaces a model's weights with random ones and keeps its structure.

operators ──> flow ──> uses ──> verdicts ──> scrubbing <── randomising
(tables)    (network) (tracing) (keep or not)    │
                                    onnx_models, packed_models
"""

import os
from pathlib import Path
from typing import Any, get_args

from mpcpack.errors import PackError
from mpcpack.packing.files import atomic_write, refuse_replacing_inputs
from mpcpack.weights.declassifying.onnx_models import declassify_onnx
from mpcpack.weights.declassifying.packed_models import declassify_packed
from mpcpack.weights.declassifying.scrubbing import DeclassifyReport, Scrubber
from mpcpack.weights.declassifying.tensor_data import Layout

__all__ = ["declassify"]


def declassify(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    external_data: Layout | None = None,
    seed: int | None = None,
    key: Any = None,
) -> DeclassifyReport:
    """Writes a copy of an ONNX or packed model with random weights, and reports what it kept.

    `external_data` says where an ONNX model's tensors go: "inline", "one-file" or "per-tensor".
    The default follows the input. `key` opens a packed model whose codec needs one.
    """
    if external_data not in (None, *get_args(Layout)):
        raise ValueError(f"external_data must be one of {get_args(Layout)}, not {external_data!r}.")
    path, out, scrubber = Path(path), Path(out), Scrubber(seed)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name the model file in it.")
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    refuse_replacing_inputs(out, [path])
    with atomic_write(out, overwrite=overwrite) as stream:
        if not _is_packed(path):
            declassify_onnx(path, out, stream, scrubber, external_data, overwrite)
        elif external_data in (None, "inline"):
            stream.write(declassify_packed(path, scrubber, key))
        else:
            raise PackError(f"{path} is not an ONNX model, and only those can have external data.")
    return scrubber.report()


def _is_packed(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(9)[4:] == b"\0\0\0\0{"  # safetensors: a 64-bit length, then JSON
