"""Single operations that crash, warn or give the wrong result."""

from typing import Any

import crypten
import torch
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor, replicated

from mpcpack.compat.patching import Method, Patch

_take = Patch("take", "It indexes with a list, which torch is about to read differently.")
_powers = Patch("odd-powers", "2 to the fifth was 64.")
_products = Patch("replicated-products", "The protocol crashed on a transposed operand.")
_masks = Patch("replicated-masks", "A product's shares were not fresh, so the next one leaked.")
_validation = Patch("validation-mode", "Attributes such as shape turned into functions.")
_pooling = Patch("pooling-options", "Adaptive pooling misread `(None, b)`, and refused one number.")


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
