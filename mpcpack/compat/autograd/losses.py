"""The losses of `crypten.nn`, with torch's shapes, targets and reductions.

A mean over targets of the scores' shape runs CrypTen's own method. The rest is torch's function.
"""

from typing import Any

import crypten
import torch
from crypten.nn import loss
from torch.nn import functional

from mpcpack.compat.patching import Method, Patch

_IGNORED = -100  # torch's ignore_index

_losses = Patch("losses", "They refused class indices and all reductions but the mean.")


def flipped(logit: Any, alpha: float) -> Any:
    """RAPPOR's probability. To CrypTen, an alpha of 0 means no flipping."""
    probability = logit.sigmoid()
    return probability * (2 * alpha - 1) + (1 - alpha) if alpha else probability


def binary_cross_entropy(probability: Any, target: Any, reduction: str = "mean") -> Any:
    """A secret 0 may be a rounded sigmoid, so it counts as one unit, not as torch's e^-100."""
    if torch.is_tensor(probability):
        return functional.binary_cross_entropy(probability, target, reduction=reduction)
    of_one, of_zero = crypten.stack([probability, 1 - probability]).log(input_in_01=True).unbind()
    each = target * (of_zero - of_one) - of_zero
    return each if reduction == "none" else getattr(each, reduction)()


_ELEMENTWISE: dict[type, Method] = {
    loss.BCELoss: binary_cross_entropy,
    loss.BCEWithLogitsLoss: functional.binary_cross_entropy_with_logits,
    loss.L1Loss: functional.l1_loss,
    loss.MSELoss: functional.mse_loss,
    loss.RAPPORLoss: binary_cross_entropy,
}


@_losses.around(loss._Loss, "__init__")
def _init(original: Method, self: Any, reduction: str = "mean", skip_forward: bool = False) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')
    original(self, "mean", skip_forward)
    self.reduction = reduction


@_losses.around(tuple(_ELEMENTWISE), "forward")
def _elementwise(original: Method, self: Any, x: Any, y: Any) -> Any:
    assert x.size() == y.size(), "input and target must have the same size"
    if self.reduction == "mean" and not torch.is_tensor(x):
        return original(self, x, y)
    function = next(each for kind, each in _ELEMENTWISE.items() if isinstance(self, kind))
    x = flipped(x, self.alpha) if isinstance(self, loss.RAPPORLoss) else x
    return function(x, y.to(x.dtype) if torch.is_tensor(x) else y, reduction=self.reduction)


def _class_dim(scores: Any) -> int:
    return 1 if scores.dim() > 1 else 0


def _aligned(scores: Any, target: Any) -> tuple[Any, Any]:
    """As torch takes them. CrypTen also takes shapes that differ only in sides of one."""
    dim, shape = _class_dim(scores), scores.size()
    indices = shape[:dim] + shape[dim + 1 :]
    if target.size() == shape:
        return scores, target
    is_one_hot = [side for side in shape if side != 1] == [n for n in target.size() if n != 1]
    is_integer = torch.is_tensor(target) and not target.is_floating_point()
    if target.size() == indices and (is_integer or not is_one_hot):
        return scores, target
    if is_one_hot:
        return scores.squeeze(), target.squeeze()
    raise ValueError(
        f"For scores of shape {list(shape)}, the target must be class indices of shape "
        f"{list(indices)} or probabilities of shape {list(shape)}, not {list(target.size())}."
    )


@_losses.instead(loss.CrossEntropyLoss, "forward")
def _cross_entropy(self: Any, x: Any, y: Any) -> Any:
    """The target is class indices or probabilities, and either may be public or secret."""
    if torch.is_tensor(x) and (self.encrypted or not torch.is_tensor(y)):
        x = crypten.cryptensor(x)
    x, y = _aligned(x, y)
    if torch.is_tensor(y) and y.size() != x.size():
        count = x.size(dim := _class_dim(x))
        if (wrong := y[~torch.isin(y, torch.arange(count).to(y)) & (y != _IGNORED)]).numel():
            raise IndexError(f"Target {wrong[0].item()} is out of bounds for {count} classes.")
        y = y.long()
        y = y if _IGNORED in y else functional.one_hot(y, count).movedim(-1, dim).float()
    if self.reduction == "mean" and y.size() == x.size() and not torch.is_tensor(x):
        target = crypten.cryptensor(y) if torch.is_tensor(y) else y
        return x.cross_entropy(target, skip_forward=self.skip_forward)
    y = y.to(x.dtype) if torch.is_tensor(x) and y.size() == x.size() else y
    return functional.cross_entropy(x, y, reduction=self.reduction)


@_losses.around(loss.CrossEntropyLoss, "__getattribute__")
def _keep_targets_public(original: Method, self: Any, name: str) -> Any:
    """CrypTen encrypts a loss's plain arguments before `forward` can see that they are indices."""
    if name == "forward" and type(self).forward is loss.CrossEntropyLoss.forward:
        return object.__getattribute__(self, name)
    return original(self, name)
