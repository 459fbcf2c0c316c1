"""Options of reductions that CrypTen ignores or reads the wrong way round."""

from typing import Any

import crypten
from crypten import gradients
from crypten.common.functions import regular

from mpcpack.compat.patching import Method, Patch, replacing

_options = Patch(
    "reduction-options", "var reversed `unbiased`, and ignored `dim` and `correction`."
)


def var_arguments(
    dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> tuple[Any, ...]:
    """torch's arguments as CrypTen's, whose `unbiased` asks for the biased variance."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction not in (None, 0, 1):
        raise ValueError(f"CrypTen's var takes a correction of 0 or 1, not {correction!r}.")
    biased = not unbiased if correction is None else correction == 0
    return dim, biased, keepdim


def _call(var: Method, operands: tuple[Any, ...], dim: Any, biased: bool, keepdim: bool) -> Any:
    if dim is None and keepdim:
        dim = tuple(range(operands[-1].dim()))
    return var(*operands, unbiased=biased) if dim is None else var(*operands, dim, biased, keepdim)


@_options.around(crypten.CrypTensor, "var")
def _variance(original: Method, self: Any, *args: Any, **options: Any) -> Any:
    return _call(original, (self,), *var_arguments(*args, **options))


@_options.around(gradients.AutogradVariance, "forward")
def _recorded_variance(original: Method, ctx: Any, tensor: Any, *args: Any, **options: Any) -> Any:
    # The function goes on to call var, and counts on CrypTen's meaning of `unbiased`.
    with replacing(type(tensor), var=regular.var):
        return _call(original, (ctx, tensor), *var_arguments(*args, **options))
