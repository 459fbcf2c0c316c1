"""The only imports that go upwards: where a patch hands its work on. Each loads on first use."""

from typing import Any

from mpcpack import models
from mpcpack import torch_ops as torch_ops
from mpcpack.compat.patching import Patch

_conversion = Patch("model-conversion", "It failed on torch's exporter, and on most operators.")
_dealer = Patch("native-dealer", "CrypTen's dealer served only its own protocols.")
_CONVERTERS = "crypten.nn", "crypten.nn.onnx_converter"


def corrections(*args: Any) -> Any:
    from mpcpack.protocols.with_dealer import ttp_server

    return ttp_server.corrections(*args)


_dealer.sets("crypten.mpc.provider:TTPServer", corrections=corrections)


@_conversion.instead(_CONVERTERS, "from_pytorch")
def from_pytorch(pytorch_model: Any, dummy_input: Any) -> Any:
    """Converts a torch module by tracing it on `dummy_input`. See `mpcpack.convert`."""
    return models.conversion.from_pytorch(pytorch_model, dummy_input)


@_conversion.instead(_CONVERTERS, "from_onnx")
def from_onnx(onnx_string_or_file: Any) -> Any:
    """Converts ONNX bytes or an open ONNX file. See `mpcpack.convert`."""
    return models.conversion.from_onnx(onnx_string_or_file)
