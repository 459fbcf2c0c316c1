"""Where a secret may have another dtype than torch's operator wants, and what it is taken for.

Fixed point is one format for all numbers, a placeholder need not have its owner's dtype, and
CrypTen has none. So these tables let through what torch would refuse, and nothing else changes.
"""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Cast = Callable[[Tensor, torch.dtype], Tensor]

# Arguments that are no values: by name, or by operator and name.
_POSITIONS = """*.index *.indices *.sorter *.offsets *.repeats cov.fweights one_hot.self
    bincount.self nll_loss*.target multi*_margin_loss*.target"""
_MASKS = "*.mask *.condition"
# Operators whose values must be floats of one dtype.
_OF_FLOATS = """*_loss *_loss_forward nll_loss* *cross_entropy* kl_div *_norm norm renorm *softmax
    *avg_pool* upsample_* *attention mean nanmean std* var* *quantile *dist *distance histc
    cosine_similarity lerp normal rand_like randn_like bernoulli *dropout elu celu selu gelu silu
    mish glu softplus hardswish hardsigmoid *shrink log_sigmoid leaky_relu prelu frac lstm* gru*
    rnn_* linalg_inv linalg_solve* linalg_*det linalg_cholesky cholesky* inverse det *logdet"""
# Those whose values must be numbers of one dtype.
_OF_ONE_DTYPE = """matmul mm bmm mv dot vdot inner addmm addmv addbmm baddbmm linear bilinear einsum
    tensordot linalg_multi_dot linalg_vecdot *cross conv* *max_pool* index_add index_reduce
    scatter_add scatter_reduce"""
# Those whose values must be of one dtype, which may be bool.
_MOVING = "*index_put* index_copy scatter put masked_scatter heaviside isclose meshgrid"
# Those that take any number, but no mask.
_OF_NUMBERS = "sub rsub neg abs relu argmax argmin"


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


@cache
def _demands(op: Any) -> tuple[dict[str, torch.dtype], str | None]:
    """The dtypes of the arguments that are no values, and the table that the operator is in."""
    name = op.overloadpacket.__name__.removesuffix("_")
    named = {
        argument.name: dtype
        for argument in op._schema.arguments
        for patterns, dtype in ((_POSITIONS, torch.long), (_MASKS, torch.bool))
        if _matches(f"{name}.{argument.name}", patterns)
    }
    tables = _OF_FLOATS, _OF_ONE_DTYPE, _MOVING, _OF_NUMBERS
    return named, next((table for table in tables if _matches(name, table)), None)


def _common(table: str, values: Sequence[Tensor]) -> torch.dtype:
    dtype = reduce(torch.promote_types, [value.dtype for value in values])
    if table is _OF_FLOATS and not dtype.is_floating_point:
        return torch.float32
    return torch.long if dtype is torch.bool and table is not _MOVING else dtype


def coerce(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], is_secret: Callable[..., bool], cast: Cast
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments with the dtypes that the operator wants. `cast` rounds nothing."""
    named, table = _demands(op)
    if not (named or table):
        return args, kwargs
    parameters = op._schema.arguments
    given = dict(zip([each.name for each in parameters], args, strict=False)) | kwargs
    if op is torch.ops.aten.cross_entropy_loss.default and args[0].shape != args[1].shape:
        named = {"target": torch.long}
    written = [each.name for each in parameters if each.is_write or each.name == "running_mean"]

    def tensors(names: Any) -> list[Tensor]:
        leaves = tree_leaves([given.get(name) for name in names])
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    others = [name for name in given if name not in named and name != "batch_sizes"]
    values = [
        x for x in tensors(others) if x.dtype is not torch.bool or "attention" not in op.name()
    ]
    common = table and values and _common(table, tensors(written)[:1] or values)

    def fitted(name: str, x: Tensor) -> Tensor:
        if name in named:
            is_fine = x.dtype is torch.int32 or (x.dtype is torch.bool and name == "indices")
            is_fine &= named[name] is torch.long
            wanted = named[name] if is_secret(x) and not is_fine else x.dtype
        elif not common or name in written or not any(x is value for value in values):
            wanted = x.dtype
        elif table is _OF_NUMBERS:
            wanted = torch.long if x.dtype is torch.bool else x.dtype
        else:
            wanted = common if torch.can_cast(x.dtype, common) else x.dtype
        return x if wanted is x.dtype else cast(x, wanted)

    new = [tree_map_only(Tensor, partial(fitted, name), given[name]) for name in given]
    return new[: len(args)], dict(zip(kwargs, new[len(args) :], strict=True))
