"""Single operations that crash, warn or give the wrong result."""

from functools import wraps
from typing import Any

import crypten
import torch
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor, replicated

from mpcpack.compat.patching import Method, repair, replace


def take_along(x: Any, index: torch.Tensor, dimension: int | None = None, dim: Any = None) -> Any:
    """CrypTen's `take`, for a torch tensor too."""
    dim = dimension if dim is None else dim
    if dim is None or x.dim() == 0:
        return x.reshape(-1)[index.long()]
    return x[(*[slice(None)] * (dim % x.dim()), index.long())]


@repair
def take() -> None:
    """take along a dimension indexes with a list, which torch is about to read differently."""
    for kind in (ArithmeticSharedTensor, BinarySharedTensor):
        replace(kind, "take", lambda _: take_along)


def _power(original: Method) -> Method:
    @wraps(original)
    def pow(self: Any, p: Any, **kwargs: Any) -> Any:
        if isinstance(p, int | float) and p >= 5 and p % 2 == 1:
            return self.pow(p - 1).mul(self)
        return original(self, p, **kwargs)

    return pow


@repair
def odd_powers() -> None:
    """pow raised the cube to (p - 1) / 2 for an odd p, so 2 to the fifth was 64."""
    replace(crypten.CrypTensor, "pow", _power)


def _replicate_shares(original: Method) -> Method:
    return wraps(original)(lambda shares: original([share.contiguous() for share in shares]))


@repair
def replicated_products() -> None:
    """The replicated protocol crashed on a transposed operand."""
    replace(replicated, "replicate_shares", _replicate_shares)


def _rerandomized(original: Method) -> Method:
    """Adds a sharing of zero to a replicated product, as ABY3 does.

    A party's share of the product is a function of its own and its predecessor's input shares,
    and the next product sends it to its successor, who has seen only one of those two. The mask
    comes from a key that the successor lacks, so all that it receives is uniform.
    """

    @wraps(original)
    def product(*args: Any, **kwargs: Any) -> Any:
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

    return product


@repair
def replicated_masks() -> None:
    """A replicated product's shares were not fresh, so the next product leaked the factors."""
    for name in ("__replicated_secret_sharing_protocol", "square", "AND"):
        replace(replicated, name, _rerandomized)


def _validate_only_calls(original: Method) -> Method:
    @wraps(original)
    def validate(tensor: Any, attribute: Any, *args: Any, **kwargs: Any) -> Any:
        is_method = callable(attribute) and not isinstance(attribute, type)
        return original(tensor, attribute, *args, **kwargs) if is_method else attribute

    return validate


@repair
def validation_mode() -> None:
    """In validation mode, attributes such as shape and requires_grad turned into functions."""
    replace(crypten.debug, "validate_correctness", _validate_only_calls)


def _adaptive(original: Method) -> Method:
    @wraps(original)
    def pool(self: Any, output_size: Any, *args: Any, **options: Any) -> Any:
        sides = output_size if isinstance(output_size, tuple | list) else (output_size,) * 2
        if len(sides) == 2:
            own = self.shape[-2:]
            sides = tuple(own[axis] if side is None else side for axis, side in enumerate(sides))
        return original(self, sides, *args, **options)

    return pool


@repair
def pooling_options() -> None:
    """Adaptive pooling ignored a size of `(None, b)`, and refused a single number."""
    for name in ("adaptive_avg_pool2d", "adaptive_max_pool2d"):
        replace(crypten.CrypTensor, name, _adaptive)
