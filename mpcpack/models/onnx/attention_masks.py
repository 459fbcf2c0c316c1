"""Attention masks, which torch writes as -1e9 or -inf.

Such a number overflows the ring once it is scaled along with the scores. So on the way to a
softmax, or to an exponential of its own, it becomes a smaller one, which hides a score as well.
"""

import torch

from mpcpack.models.program import Operation
from mpcpack.secret.values import Value

_HUGE = 1e8
_SOFTENED = 2.0**14
_EXPONENTIALS = {"Softmax", "LogSoftmax", "ReduceLogSumExp", "Exp"}
_MASKING = {"Add", "Sub", "Mul", "Sum", "Where", "Max", "Min", "Concat", "Pad"}
_BETWEEN_MASK_AND_SOFTMAX = _MASKING | {
    *("Div", "Neg", "Cast", "CastLike", "Clip", "Identity", "If", "Reshape", "Flatten", "Squeeze"),
    *("Unsqueeze", "Expand", "Tile", "Transpose", "Slice", "Gather", "Trilu"),
}


def is_mask(tensor: torch.Tensor) -> bool:
    """Whether it holds only zeros and infinities, or numbers that stand for them."""
    huge = tensor.abs() >= _HUGE
    return bool(huge.any() and (huge | (tensor == 0)).all())


def softened(value: Value) -> Value:
    if not torch.is_tensor(value) or not value.is_floating_point():
        return value
    return torch.where(value.abs() >= _HUGE, value.sign() * _SOFTENED, value)


def feeding_softmax(steps: list[Operation]) -> set[str]:
    """The names of the values that may be masks."""
    names: set[str] = set()
    for step in reversed(steps):
        passes_on = step.op in _BETWEEN_MASK_AND_SOFTMAX and names.intersection(step.outputs)
        if passes_on or step.op in _EXPONENTIALS:
            names.update(step.inputs)
    return names


def applies_mask(step: Operation, feeding: set[str]) -> bool:
    return step.op in _MASKING and not feeding.isdisjoint(step.outputs)
