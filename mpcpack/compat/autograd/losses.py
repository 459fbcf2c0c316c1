"""The losses of `crypten.nn`, with torch's shapes, targets and reductions.

A mean over targets of the scores' shape runs CrypTen's fused method, at CrypTen's cost. The rest is
written in recorded operations.
"""

from functools import partial, wraps
from typing import Any

import crypten
import torch
from torch.nn import functional

from mpcpack.compat import handovers
from mpcpack.compat.patching import Method, repair, replace

_IGNORED = -100  # torch's ignore_index


def _class_dim(scores: Any) -> int:
    return 1 if scores.dim() > 1 else 0


def _logs(probability: Any) -> Any:
    return crypten.stack([probability, 1 - probability]).log(input_in_01=True).unbind()


def flipped(logit: Any, alpha: float) -> Any:
    """RAPPOR's probability. To CrypTen, an alpha of 0 means no flipping."""
    probability = logit.sigmoid()
    return probability * (2 * alpha - 1) + (1 - alpha) if alpha else probability


def any_reduction(original: Method) -> Method:
    @wraps(original)
    def init(self: Any, reduction: str = "mean", skip_forward: bool = False) -> None:
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')
        original(self, "mean", skip_forward)
        self.reduction = reduction

    return init


def _binary(probability: Any, target: Any) -> Any:
    of_one, of_zero = _logs(probability)
    return target * (of_zero - of_one) - of_zero


def _binary_with_logits(logit: Any, target: Any) -> Any:
    positive_part = logit * logit.ge(0)
    return positive_part - logit * target + ((logit - positive_part * 2).exp() + 1).log()


# Each loss, element by element: on secrets, and torch's.
ELEMENTWISE: dict[str, tuple[Method, Method]] = {
    "BCELoss": (_binary, functional.binary_cross_entropy),
    "BCEWithLogitsLoss": (_binary_with_logits, functional.binary_cross_entropy_with_logits),
    "L1Loss": (lambda x, y: (x - y).abs(), functional.l1_loss),
    "MSELoss": (lambda x, y: (x - y).square(), functional.mse_loss),
    "RAPPORLoss": (_binary, functional.binary_cross_entropy),
}


def of_each(name: str, x: Any, target: Any) -> Any:
    """The loss of each element, or of each sample for a cross-entropy."""
    if name == "CrossEntropyLoss":
        return (x.log_softmax(_class_dim(x)) * target).sum(_class_dim(x)).neg()
    return ELEMENTWISE[name][0](x, target)


def _reduced(losses: Any, reduction: str) -> Any:
    return losses if reduction == "none" else getattr(losses, reduction)()


def in_torch(name: str, loss: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """What a loss module of this name gives on plain tensors."""
    if name == "CrossEntropyLoss":
        x, y = _aligned(x, y)
        y = y.to(x.dtype) if x.shape == y.shape else y.round().long()
        return functional.cross_entropy(x, y, reduction=loss.reduction)
    x = flipped(x, loss.alpha) if name == "RAPPORLoss" else x
    return ELEMENTWISE[name][1](x, y.to(x.dtype), reduction=loss.reduction)


def elementwise(name: str, original: Method) -> Method:
    @wraps(original)
    def forward(self: Any, x: Any, y: Any) -> Any:
        assert x.size() == y.size(), "input and target must have the same size"
        if torch.is_tensor(x):
            return in_torch(name, self, x, y)
        if self.reduction == "mean":
            return original(self, x, y)
        x = flipped(x, self.alpha) if name == "RAPPORLoss" else x
        return _reduced(of_each(name, x, y), self.reduction)

    return forward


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


def _one_hot(indices: Any, scores: Any) -> Any:
    """All zeros for an index that is to be ignored."""
    dim = _class_dim(scores)
    count, column = scores.size(dim), indices.unsqueeze(dim)
    classes = torch.arange(count + 1, device=scores.device)
    classes = classes.view(-1, *[1] * (scores.dim() - 1 - dim))
    if not torch.is_tensor(indices):
        handovers.methods().require_within(indices, _IGNORED, count - 1, "a class label")
        below = column.detach().lt(classes - 0.5)  # unlike eq, this forgives rounding
        return below.narrow(dim, 1, count) - below.narrow(dim, 0, count)
    one_hot = column == classes[:-1]
    if (wrong := indices[~one_hot.any(dim) & (indices != _IGNORED)]).numel():
        raise IndexError(f"Target {wrong[0].item()} is out of bounds for {count} classes.")
    return one_hot.float()


def cross_entropy(self: Any, x: Any, y: Any) -> Any:
    """The target is class indices or probabilities, and either may be public or secret."""
    if torch.is_tensor(x) and (self.encrypted or not torch.is_tensor(y)):
        x = crypten.cryptensor(x)
    if torch.is_tensor(x):
        return in_torch("CrossEntropyLoss", self, x, y)
    x, y = _aligned(x, y)
    all_count = x.size() == y.size() or (torch.is_tensor(y) and not (y == _IGNORED).any())
    target = y if x.size() == y.size() else _one_hot(y, x)
    secret = crypten.cryptensor(target) if torch.is_tensor(target) else target
    if self.reduction == "mean" and all_count:
        return x.cross_entropy(secret, skip_forward=self.skip_forward)
    losses = of_each("CrossEntropyLoss", x, secret)
    if self.reduction != "mean":
        return _reduced(losses, self.reduction)
    if torch.is_tensor(target):
        return losses.sum() / max(int(target.sum()), 1)
    # A count can be beyond the reach of CrypTen's reciprocal; a share of the batch is not.
    return losses.mean() * (target.sum() / losses.nelement()).reciprocal()


def keeping_public_targets(original: Method) -> Method:
    """CrypTen encrypts a loss's plain arguments before `forward` can see that they are indices."""

    @wraps(original)
    def look_up(self: Any, name: str) -> Any:
        if name == "forward" and type(self).forward is crypten.nn.CrossEntropyLoss.forward:
            return object.__getattribute__(self, name)
        return original(self, name)

    return look_up


@repair
def losses() -> None:
    """They refused class indices and all reductions but the mean, and squeezed a batch of one."""
    replace(crypten.nn.loss._Loss, "__init__", any_reduction)
    for name in ELEMENTWISE:
        replace(getattr(crypten.nn.loss, name), "forward", partial(elementwise, name))
    replace(crypten.nn.CrossEntropyLoss, "forward", lambda _: cross_entropy)
    replace(crypten.nn.CrossEntropyLoss, "__getattribute__", keeping_public_targets)
