"""The calls of CrypTen's methods that its own code cannot serve, told by their arguments.

Each test takes a call's arguments. The shares are the same on both engines, so what CrypTen lacks
or gets wrong runs on the native protocols there too.
"""

from collections.abc import Callable
from typing import Any

import torch
from crypten import CrypTensor

from mpcpack.compat.autograd.graph import needs_gradient
from mpcpack.compat.calls.results import COMPARISONS
from mpcpack.compat.calls.torch_calls import has_secret

Test = Callable[..., bool]

_BEYOND_THE_RING = 2.0**44
_TOO_MANY_BITS = 31  # CrypTen gives a public factor as many, and the product must hold both
_POOLING_BITS = 16  # the precision that CrypTen chose max_pool2d's padding value for


def _each(names: str, test: Test) -> dict[str, Test]:
    return dict.fromkeys(names.split(), test)


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


def _is_unencodable(x: CrypTensor, y: Any = 0, **_: Any) -> bool:
    if isinstance(y, CrypTensor | int):
        return False
    if isinstance(y, torch.Tensor) and y.is_floating_point() and y.numel():
        y = y.detach().abs().max().item()
    return not abs(y) < _BEYOND_THE_RING if type(y) is float else not torch.is_tensor(y)


def _is_empty(x: CrypTensor, *args: Any, **kwargs: Any) -> bool:
    return not x._tensor._tensor.numel()


def _picks_secretly(place: int) -> Test:
    return lambda x, *args, index=None, **_: has_secret((args[place : place + 1], index))


def _scatters_oddly(x: CrypTensor, *args: Any, **kwargs: Any) -> bool:
    is_number = isinstance([*args, *kwargs.values()][-1], int | float)
    return is_number or _picks_secretly(1)(x, *args, **kwargs)


# These go to torch's method of the same name, on either engine. So does one that is given a dtype.
TORCHS_KEYWORDS = frozenset(
    """alpha axis dtype exponent generator keepdims other out reduce rounding_mode source
    split_size_or_sections""".split()
)
FOR_TORCH: dict[str, Test] = {
    **_each(" ".join(["add div matmul mul sub __rsub__", *COMPARISONS]), _is_unencodable),
    **_each("argmax argmin log_softmax mean softmax", _is_empty),
    **_each("max min", lambda x, y=0, *_, **__: _is_empty(x) or hasattr(y, "shape")),
    **_each("__getitem__ take", _picks_secretly(0)),
    **_each("gather index_select", _picks_secretly(1)),
    **_each("index_add scatter scatter_add", _scatters_oddly),
    **_each("narrow select", lambda x, *args, **_: has_secret(args)),
    **_each("bernoulli clone", lambda x, *args, **kwargs: bool(args or kwargs)),
    "norm": lambda x, p=2, *_, **__: _is_empty(x) or p in (None, "nuc") or (p != "fro" and p < 1),
    "pow": lambda x, p=0, **_: not (isinstance(p, int | float) and p % 1 == 0),
    "prod": lambda x, *_, **__: _is_empty(x) or not x.dim(),
    "var": lambda x, *_, correction=None, **__: _is_empty(x) or correction not in (None, 0, 1),
}


def _pools_oddly(x: CrypTensor, kernel_size: Any, padding: Any = 0, *_: Any, **__: Any) -> bool:
    is_uneven = isinstance(padding, tuple | list) and padding[0] != padding[-1]
    return is_uneven or x.encoder._precision_bits > _POOLING_BITS


def _convolves_oddly(x: CrypTensor, kernel: Any, *_: Any, groups: int = 1, **__: Any) -> bool:
    is_usual = x.dim() == kernel.dim() and x.is_contiguous()
    return not (is_usual and groups in (1, x.size(1)))


def _has_vector_and_batch(x: CrypTensor, *args: Any, **kwargs: Any) -> bool:
    fewest, most = sorted(each.dim() for each in (x, *args, *kwargs.values()))
    return fewest == 1 and most > 2


def _trains_target(x: CrypTensor, target: Any, *_: Any, **__: Any) -> bool:
    return needs_gradient(target)


def _reduces_oddly(x: CrypTensor, dim: Any = None, *args: Any, keepdim: bool = False) -> bool:
    return bool(args) or not (isinstance(dim, int) or (dim is None and not keepdim))


def _has_no_room_for_a_factor(x: CrypTensor, *args: Any, **kwargs: Any) -> bool:
    is_fine = x.encoder._precision_bits >= _TOO_MANY_BITS
    return is_fine and not has_secret((*args, *kwargs.values()))


# CrypTen's own result is wrong, or an error.
WRONG: dict[str, Test] = {
    "avg_pool2d": lambda x, *args, ceil_mode=False, **_: ceil_mode or any(args[3:]),
    "cosine_similarity": lambda x, x2, dim=1, *_, **__: dim < 0,
    "cross_entropy": lambda x, target, *_, **__: x.dim() != 2 or torch.is_tensor(target),
    "max_pool2d": _pools_oddly,
    **_each("div matmul mul", _has_no_room_for_a_factor),
    **_each("dropout _feature_dropout", lambda x, p=0.5, *_, **__: p == 1),
}
# Its gradient is wrong, missing, or an error.
WRONG_GRADIENT: dict[str, Test] = {
    **_each("conv_transpose1d conv_transpose2d cossin index_add inv_sqrt scatter_add", _always),
    **_each("mean sum", _reduces_oddly),
    **_each("binary_cross_entropy binary_cross_entropy_with_logits", _trains_target),
    **_each("cross_entropy rappor_loss", _trains_target),
    **_each("conv1d conv2d", _convolves_oddly),
    **_each("log reciprocal", lambda x, *args, **kwargs: bool(args or kwargs)),
    **_each("max min", lambda x, *args, one_hot=True, **_: not one_hot or len(args) > 1),
    "avg_pool2d": lambda x, *_, **__: x.dim() != 4 or not x.is_contiguous(),
    "batchnorm": lambda x, weight, *_, **__: torch.is_tensor(weight),
    "dot": lambda x, y, weights=None: weights is not None,
    "matmul": _has_vector_and_batch,
    "norm": lambda x, p=2, dim=None, keepdim=False: dim is not None and not (keepdim and dim != ()),
    "pos_pow": lambda x, p: not isinstance(p, int),
    "pow": lambda x, p: p == 0,
    "trace": lambda x: x.size(0) != x.size(-1),
}
