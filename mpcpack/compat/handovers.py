"""The only imports that go upwards: where a patch hands its work on. Each loads on first use."""

from functools import cache
from types import ModuleType
from typing import Any

from mpcpack.compat.patching import repair


@cache
def calls() -> ModuleType:
    from mpcpack.torch_ops import calls

    return calls


@cache
def methods() -> ModuleType:
    from mpcpack.torch_ops import methods

    return methods


def optimizers() -> ModuleType:
    from mpcpack.torch_ops import optimizers

    return optimizers


def corrections(*args: Any) -> Any:
    from mpcpack.protocols.with_dealer import ttp_server

    return ttp_server.corrections(*args)


def from_pytorch(pytorch_model: Any, dummy_input: Any) -> Any:
    """Converts a torch module by tracing it on `dummy_input`. See `mpcpack.convert`."""
    from mpcpack.models import conversion

    return conversion.from_pytorch(pytorch_model, dummy_input)


def from_onnx(onnx_string_or_file: Any) -> Any:
    """Converts ONNX bytes or an open ONNX file. See `mpcpack.convert`."""
    from mpcpack.models import conversion

    return conversion.from_onnx(onnx_string_or_file)


@repair
def model_conversion() -> None:
    """from_pytorch fails on torch's current exporter, and most operators are refused."""
    import crypten.nn

    for module in (crypten.nn, crypten.nn.onnx_converter):
        module.from_pytorch, module.from_onnx = from_pytorch, from_onnx
