"""Single operations that crash, warn or give the wrong result."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import crypten
import torch
from crypten.mpc.primitives import BinarySharedTensor

Method = Callable[..., Any]


def take(original: Method) -> Method:
    @wraps(original)
    def take_along(self: Any, index: Any, dimension: int | None = None) -> Any:
        if dimension is None or self.dim() == 0:
            return original(self, index, dimension)
        selection = [slice(None)] * self.dim()
        selection[dimension] = index.long()
        result = self.shallow_copy()
        result._tensor = self._tensor[tuple(selection)]
        return result

    return take_along


def power(original: Method) -> Method:
    @wraps(original)
    def pow(self: Any, p: Any, **kwargs: Any) -> Any:
        if isinstance(p, int | float) and p >= 5 and p % 2 == 1:
            return self.pow(p - 1).mul(self)
        return original(self, p, **kwargs)

    return pow


def divide_scalar(original: Method) -> Method:
    @wraps(original)
    def div_(self: Any, y: Any) -> Any:
        is_fraction = isinstance(y, float) and not y.is_integer()
        return original(self, torch.tensor(y) if is_fraction and self.dim() == 0 else y)

    return div_


def dropout(original: Method) -> Method:
    @wraps(original)
    def only_in_training(
        self: Any, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        return original(self, 0.5 if p == 1 and not training else p, training, inplace)

    return only_in_training


def cat(original: Method) -> Method:
    @wraps(original)
    def cat_along(tensors: Any, dim: int = 0) -> Any:
        if isinstance(tensors, list) and all(map(torch.is_tensor, tensors)):
            return torch.cat(tensors, dim)
        return original(tensors, dim)

    return cat_along


def writable_sum(original: Method) -> Method:
    @wraps(original)
    def apply(self: Any, y: Any, op: str, *args: Any, **kwargs: Any) -> Any:
        result = original(self, y, op, *args, **kwargs)
        if op in ("add", "sub") and isinstance(y, torch.Tensor) and 0 in result.share.stride():
            result.share = result.share.contiguous()
        return result

    return apply


def decrypt_inverse_variance(original: Method) -> Method:
    @wraps(original)
    def encrypt(self: Any, mode: bool = True, src: int = 0) -> Any:
        original(self, mode, src)
        if not (mode or self.inv_var is None or torch.is_tensor(self.inv_var)):
            self.inv_var = self.running_var.add(self.eps).rsqrt()
        return self

    return encrypt


def normalize_plaintext(original: Method) -> Method:
    @wraps(original)
    def forward(self: Any, input: Any) -> Any:
        if self.encrypted or not torch.is_tensor(input):
            return original(self, input)
        state = self.running_mean, self.running_var, self.weight, self.bias
        return torch.nn.functional.batch_norm(input, *state, self.training, self.momentum, self.eps)

    return forward


def replicate_shares(original: Method) -> Method:
    return wraps(original)(lambda shares: original([share.contiguous() for share in shares]))


def rerandomized(original: Method) -> Method:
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


def validate_only_calls(original: Method) -> Method:
    @wraps(original)
    def validate(tensor: Any, attribute: Any, *args: Any, **kwargs: Any) -> Any:
        is_method = callable(attribute) and not isinstance(attribute, type)
        return original(tensor, attribute, *args, **kwargs) if is_method else attribute

    return validate
