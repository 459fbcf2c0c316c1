"""What makes the result of one of CrypTen's methods like torch's: its dtype, memory and layout."""

from collections.abc import Callable
from typing import Any

import torch
from crypten import CrypTensor
from crypten.mpc import MPCTensor

from mpcpack.compat.autograd import views
from mpcpack.compat.autograd.graph import inherit
from mpcpack.compat.calls import moves
from mpcpack.compat.calls.torch_calls import Extremes
from mpcpack.compat.dtypes import Label, label_of, promoted, set_dtype

Operands = tuple[Any, ...]


COMPARISONS = "eq ge gt le lt ne __eq__ __ge__ __gt__ __le__ __lt__ __ne__".split()
_ELEMENTWISE = frozenset(
    COMPARISONS
    + "__rsub__ abs add cos div erf exp log mul neg pow reciprocal relu sigmoid sign sin".split()
    + "sqrt square sub tanh".split()
)
_MAY_RETURN_SELF = ("dropout", "_feature_dropout")


def _counting(operands: Operands) -> Label:
    """To CrypTen masks are numbers, so their sum is a count."""
    label = promoted(operands)
    return int if label is torch.bool else label


def _difference(operands: Operands) -> Label:
    """Torch has none of masks, and `1 - mask` may be meant as a mask or as a number."""
    label = promoted(operands)
    is_of_masks = all(label_of(x) is torch.bool for x in operands if isinstance(x, CrypTensor))
    return int if is_of_masks and label in (torch.bool, torch.int64) else label


def _of_tensors(operands: Operands) -> Label:
    """Its integers are dimensions and sizes."""
    return promoted([each for each in operands if not isinstance(each, int)])


def _total(operands: Operands) -> Label:
    label = label_of(operands[0])
    return torch.int64 if label in (torch.bool, torch.int32) else label


def _power(operands: Operands) -> Label:
    return promoted(operands, real=operands[1] < 0)


_LABELS: dict[str, Callable[[Operands], Label]] = {
    **dict.fromkeys([*COMPARISONS, "_ltz", "_eqz_2PC"], lambda _: torch.bool),
    **dict.fromkeys("argmax argmin bernoulli weighted_index".split(), lambda _: int),
    **dict.fromkeys("cumsum prod sum trace".split(), _total),
    **dict.fromkeys("__rsub__ neg sub".split(), _difference),
    **dict.fromkeys("add dot ger matmul sign".split(), _counting),
    **dict.fromkeys("conv1d conv2d conv_transpose1d conv_transpose2d".split(), _counting),
    **dict.fromkeys("abs adaptive_max_pool2d hardtanh max max_pool2d min".split(), _of_tensors),
    **dict.fromkeys("index_add pad relu relu6 scatter scatter_add square".split(), _of_tensors),
    "mul": promoted,
    "pow": _power,
    "where": lambda operands: promoted(operands[::2]),
}


def _laid_out(result: MPCTensor, operands: Operands) -> MPCTensor:
    """Torch gives an elementwise result the order that its operands have in memory."""
    shares = [x._tensor._tensor if isinstance(x, CrypTensor) else x for x in operands[:2]]
    tensors = [share for share in shares if isinstance(share, torch.Tensor)]
    if all(share.is_contiguous() for share in tensors):
        return result
    like = torch.eq(tensors[0], tensors[-1])
    is_alike = like.shape != result.shape or like.stride() == result.share.stride()
    return result if is_alike else moves.copy_with(result, like.stride())


def finisher(name: str) -> Callable[..., Any]:
    """Takes a result of the method `name`, its tensor, and its other arguments."""
    label_for = _LABELS.get(name, lambda operands: promoted(operands, real=True))
    is_elementwise = name in _ELEMENTWISE

    def finish(result: Any, x: MPCTensor, args: Operands, kwargs: dict[str, Any]) -> Any:
        operands = (x, *args, *kwargs.values())
        if isinstance(result, tuple):
            first, second = finish(result[0], x, args, kwargs), result[1]
            if name == "cossin":
                return first, finish(second, x, args, kwargs)
            pair = first, set_dtype(second, int)
            return Extremes(pair, *args, **kwargs) if name in ("max", "min") else pair
        if views.overlap(result, x):
            if name in _MAY_RETURN_SELF:
                return result
            result = result.clone()
        if is_elementwise:
            result = _laid_out(result, operands)
        return inherit(set_dtype(result, label_for(operands)), operands)

    return finish
