"""Single operations that crash, warn or give the wrong result."""

from typing import Any

import crypten
import torch
from crypten import gradients
from crypten.common.functions import regular
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor, replicated

from mpcpack.compat.patching import Method, Patch, replacing

_take = Patch("take", "It indexes with a list, which torch is about to read differently.")
_powers = Patch("odd-powers", "2 to the fifth was 64.")
_products = Patch("replicated-products", "The protocol crashed on a transposed operand.")
_masks = Patch("replicated-masks", "A product's shares were not fresh, so the next one leaked.")
_validation = Patch("validation-mode", "Attributes such as shape turned into functions.")
_pooling = Patch("pooling-options", "Adaptive pooling misread `(None, b)`, and refused one number.")
_options = Patch(
    "reduction-options", "var reversed `unbiased`, and ignored `dim` and `correction`."
)


@_take.instead((ArithmeticSharedTensor, BinarySharedTensor), "take")
def take_along(x: Any, index: torch.Tensor, dimension: int | None = None, dim: Any = None) -> Any:
    """CrypTen's `take`, for a torch tensor too."""
    dim = dimension if dim is None else dim
    if dim is None or x.dim() == 0:
        return x.reshape(-1)[index.long()]
    return x[(*[slice(None)] * (dim % x.dim()), index.long())]


@_powers.around(crypten.CrypTensor, "pow")
def _pow(original: Method, self: Any, p: Any, **kwargs: Any) -> Any:
    if isinstance(p, int | float) and p >= 5 and p % 2 == 1:
        return self.pow(p - 1).mul(self)
    return original(self, p, **kwargs)


@_products.around(replicated, "replicate_shares")
def _replicate_shares(original: Method, shares: list[torch.Tensor]) -> Any:
    return original([share.contiguous() for share in shares])


@_masks.around(replicated, "__replicated_secret_sharing_protocol", "square", "AND")
def _rerandomize(original: Method, *args: Any, **kwargs: Any) -> Any:
    """Adds a sharing of zero to a replicated product, as ABY3 does.

    A party's share of the product is a function of its own and its predecessor's input shares,
    and the next product sends it to its successor, who has seen only one of those two. The mask
    comes from a key that the successor lacks, so all that it receives is uniform.
    """
    if (parties := crypten.communicator.get().get_world_size()) > 3:
        raise ValueError(
            f"The replicated protocol needs exactly 3 parties, not {parties}. "
            "Set mpc.protocol to beaver."
        )
    result = original(*args, **kwargs)
    share = result.share
    mask = type(result).PRZS(share.size(), device=share.device).share
    result.share = share ^ mask if isinstance(result, BinarySharedTensor) else share + mask
    return result


@_validation.around(crypten.debug, "validate_correctness")
def _validate_calls(original: Method, tensor: Any, found: Any, *args: Any, **kwargs: Any) -> Any:
    is_method = callable(found) and not isinstance(found, type)
    return original(tensor, found, *args, **kwargs) if is_method else found


@_pooling.around(crypten.CrypTensor, "adaptive_avg_pool2d", "adaptive_max_pool2d")
def _pool(original: Method, self: Any, output_size: Any, *args: Any, **options: Any) -> Any:
    sides = output_size if isinstance(output_size, tuple | list) else (output_size,) * 2
    if len(sides) == 2:
        own = self.shape[-2:]
        sides = tuple(own[axis] if side is None else side for axis, side in enumerate(sides))
    return original(self, sides, *args, **options)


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
