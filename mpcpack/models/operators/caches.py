"""A language model's keys and values, each of shape [batch, heads, tokens, width].

onnx/caching.py puts these operators in. `generate` keeps its cache in blocks that never change, so
that an engine that opens an operand once does not open the whole cache again for each token.
"""

from functools import reduce
from itertools import accumulate

import torch

from mpcpack import protocols
from mpcpack.models.operators.registry import operator
from mpcpack.secret import layout
from mpcpack.secret.arithmetic import add, matmul, transposed
from mpcpack.secret.values import Value, is_secret

_BLOCK_TOKENS = 32  # until it has as many, the last block grows, and so is opened at each step


class Blocks(list[Value]):
    """Stands for its tensors joined along the axis of tokens."""

    @property
    def shape(self) -> torch.Size:
        batch, heads, _, width = self[0].shape
        return torch.Size([batch, heads, sum(block.shape[2] for block in self), width])


def _blocks(cache: Value) -> list[Value]:
    return cache if isinstance(cache, Blocks) else [cache]


@operator("mpcpack::CacheAppend")
def append(cache: Value, new: Value) -> Value:
    if not isinstance(cache, Blocks):
        return layout.concat([cache, new], 2)
    full = len(cache) - (cache[-1].shape[2] < _BLOCK_TOKENS)
    last = layout.concat([*cache[full:], new], 2)
    if last.shape[2] >= _BLOCK_TOKENS and is_secret(last):
        protocols.current().keep(last.share)
    return Blocks([*cache[:full], last])


def _by_group(x: Value, cache: Value) -> Value:
    """Stacks the rows of the heads that share a cached head, which then need not be repeated."""
    return layout.reshape(x, (len(x), cache.shape[1], -1, x.shape[3]))


@operator("mpcpack::CacheScores")
def scores(queries: Value, keys: Value) -> Value:
    rows = _by_group(queries, keys)
    parts = [matmul(rows, transposed(block)) for block in _blocks(keys)]
    return layout.reshape(layout.concat(parts, 3), (*queries.shape[:3], -1))


@operator("mpcpack::CacheAverage")
def average(weights: Value, values: Value) -> Value:
    rows, blocks = _by_group(weights, values), _blocks(values)
    sizes = [block.shape[2] for block in blocks]
    parts = [
        matmul(layout.narrow(rows, 3, end - size, size), block)
        for block, size, end in zip(blocks, sizes, accumulate(sizes), strict=True)
    ]
    return layout.reshape(reduce(add, parts), (*weights.shape[:3], -1))
