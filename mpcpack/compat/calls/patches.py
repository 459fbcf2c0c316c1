"""The repairs that let ordinary torch code run on secrets."""

from functools import partial
from typing import Any

from mpcpack.compat import handovers
from mpcpack.compat.patching import repair, replace


@repair
def torch_calls() -> None:
    """Torch's functions, and most of its methods and operators, refused a CrypTensor."""
    from crypten import CrypTensor
    from crypten.mpc import MPCTensor
    from crypten.nn import Linear

    from mpcpack.compat.calls import torch_calls

    replace(Linear, "forward", torch_calls.refusing_plain_input)
    replace(CrypTensor, "__torch_function__", torch_calls.torch_function)
    replace(CrypTensor, "__getattribute__", torch_calls.attribute_lookup)
    replace(CrypTensor, "__len__", torch_calls.length_unless_an_index)
    for name in ("getitem", "setitem", *torch_calls.COMPARISONS):
        replace(MPCTensor, f"__{name}__", partial(torch_calls.shared_operator, f"__{name}__"))
    for name in torch_calls.OPERATORS:
        setattr(CrypTensor, name, torch_calls.operator(name))
    CrypTensor.__getattr__ = torch_calls.missing_attribute
    CrypTensor.__bool__ = torch_calls.no_truth
    CrypTensor.dtype = property(torch_calls.dtype)
    CrypTensor.ndim = property(lambda self: self.dim())
    CrypTensor.is_leaf = property(lambda self: self.grad_fn is None)


@repair
def mask_sharing() -> None:
    """A tensor of bools or of bfloat16 could not be encrypted."""
    from crypten.mpc import MPCTensor

    from mpcpack.compat.calls import torch_calls

    replace(MPCTensor, "__init__", torch_calls.sharing_any_dtype)


@repair
def adam() -> None:
    """CrypTen's only optimizer was SGD."""
    import crypten.optim

    def optimizer(name: str) -> Any:
        if name not in ("Adam", "AdamW"):
            raise AttributeError(f"module 'crypten.optim' has no attribute {name!r}")
        return handovers.target(name)

    crypten.optim.__getattr__ = optimizer


@repair
def gradient_clipping() -> None:
    """clip_grad_norm_ and clip_grad_value_ refused CrypTensors."""
    from torch.nn import utils

    from mpcpack.compat.calls import torch_calls

    for name in ("clip_grad_norm_", "clip_grad_value_"):
        # Inside torch's no_grad wrapper, so that it holds for a name that is already imported.
        [cell] = getattr(utils, name).__closure__
        cell.cell_contents = torch_calls.clipping(name, cell.cell_contents)
