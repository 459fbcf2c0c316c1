"""Where a patch hands its work to a later subpackage, which loads on first use."""

import pkgutil
from typing import Any

from mpcpack.compat.patching import repair

_TARGETS = {
    "from_pytorch": "mpcpack.models.conversion:from_pytorch",
    "from_onnx": "mpcpack.models.conversion:from_onnx",
    "corrections": "mpcpack.protocols.with_dealer.ttp_server:corrections",
    "call": "mpcpack.torch_ops.calls:call",
    **{
        name: f"mpcpack.torch_ops.optimizers:{name}"
        for name in (
            "Adam",
            "AdamW",
            "clip_grad_norm_",
            "clip_grad_value_",
            "step",
            "load_state_dict",
        )
    },
}


def target(name: str) -> Any:
    return pkgutil.resolve_name(_TARGETS[name])


@repair
def model_conversion() -> None:
    """from_pytorch fails on torch's current exporter, and most operators are refused."""
    import crypten.nn

    def from_pytorch(pytorch_model: Any, dummy_input: Any) -> Any:
        """Converts a torch module by tracing it on `dummy_input`. See `mpcpack.convert`."""
        return target("from_pytorch")(pytorch_model, dummy_input)

    def from_onnx(onnx_string_or_file: Any) -> Any:
        """Converts ONNX bytes or an open ONNX file. See `mpcpack.convert`."""
        return target("from_onnx")(onnx_string_or_file)

    for module in (crypten.nn, crypten.nn.onnx_converter):
        module.from_pytorch = from_pytorch
        module.from_onnx = from_onnx
