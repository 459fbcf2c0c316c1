"""The modules that hold a converted model's secrets."""

from collections.abc import Callable, Mapping
from typing import Any

import crypten
import torch

from mpcpack.secret.arithmetic import add
from mpcpack.secret.powers import rsqrt
from mpcpack.secret.publics import INFINITY, representable, widened
from mpcpack.secret.values import Value


def finite(tensor: torch.Tensor) -> torch.Tensor:
    """It may be a mask of infinities. A large table has no room for a copy in float64."""
    tensor = widened(tensor)
    if not (tensor.is_floating_point() and tensor.numel()):
        return tensor
    is_ordinary = all(abs(extreme) < INFINITY for extreme in tensor.aminmax())
    return tensor if is_ordinary else representable(tensor).to(tensor.dtype)


class Weight(crypten.nn.Parameter):
    """A parameter, buffer or folded constant. As in CrypTen's own graphs, its tensor is `data`."""

    def __init__(self, tensor: torch.Tensor, trainable: bool) -> None:
        super().__init__(tensor.detach(), trainable)
        self.dtype = tensor.dtype

    def __getattr__(self, name: str) -> Any:
        """Stands for its tensor, as in `layer.weight.share`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "data" or name.startswith("_"):
                raise
        return getattr(self.data, name)

    def update(self, value: Value) -> None:
        self.data = value

    def _load_from_state_dict_crypten(
        self, state_dict: Mapping[str, Value], prefix: str, strict: bool
    ) -> None:
        """CrypTen checks only parameters, which would let wrong running statistics in."""
        for name, own in self._buffers.items():
            given = state_dict.get(prefix + name, None if strict else own)
            if given is None or given.shape != own.shape:
                raise ValueError(f"{prefix}{name} is missing from the state dict, or does not fit.")
        super()._load_from_state_dict_crypten(state_dict, prefix, strict)

    def _replace_each(self, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for held in (self._parameters, self._buffers):
            for name, tensor in held.items():
                changed = change(tensor.detach())
                held[name] = changed.requires_grad_(tensor.requires_grad)

    def encrypt(self, mode: bool = True, src: int = 0) -> "Weight":
        if mode and not self.encrypted:
            self.update(self.data)
            self._replace_each(finite)
            super().encrypt(mode, src)
        elif not mode and self.encrypted:
            super().encrypt(mode, src)
            self.restore()
        return self

    def restore(self) -> None:
        """Undoes what encryption did to tensors that have just been opened."""
        self._replace_each(lambda tensor: tensor.to(self.dtype))


class RunningVariance(Weight):
    """A BatchNorm's variance, with its inverse root.

    Pretrained variances reach far below the fixed-point resolution, so the owner takes the root
    before encrypting. That also saves every inference the rounds of a secret root.
    """

    def __init__(self, tensor: torch.Tensor, epsilon: float) -> None:
        tensor = tensor.detach().clamp(min=0)  # a noisy codec may have pushed it below zero
        super().__init__(tensor, trainable=False)
        self.epsilon = epsilon
        self.register_buffer("inverse_std", rsqrt(tensor + epsilon))

    def update(self, value: Value) -> None:
        self.data = value
        self.inverse_std = rsqrt(add(value, self.epsilon))

    def restore(self) -> None:
        # For a small variance, the inverse root holds more digits than the variance does.
        from_root = (self.inverse_std**-2 - self.epsilon).clamp(min=0)
        self.data = torch.where(self.inverse_std > 8, from_root, self.data)
        super().restore()
