"""Four names for code written against PySyft's CrypTen helpers."""

from typing import TYPE_CHECKING, Any

from mpcpack import models
from mpcpack.packing.values import pack_values, unpack_values

if TYPE_CHECKING:
    import crypten

__all__ = ["onnx_to_crypten", "pack_values", "pytorch_to_onnx", "unpack_values"]


def pytorch_to_onnx(model: Any, dummy_input: Any) -> bytes:
    """Exports a torch module as ONNX bytes, having checked that `onnx_to_crypten` takes them."""
    return models.conversion.to_onnx(model, dummy_input)


def onnx_to_crypten(onnx_bytes: bytes) -> "crypten.nn.Module":
    """A CrypTen model, not yet encrypted. See `mpcpack.convert`."""
    return models.conversion.from_onnx(onnx_bytes)
