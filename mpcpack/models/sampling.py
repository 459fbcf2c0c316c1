"""Picks each row's next token from its logits. Only functions of secrets are composed here."""

import math

import crypten
import torch
from torch.nn import functional

from mpcpack.secret import layout
from mpcpack.secret.arithmetic import add, matmul, mul, sub
from mpcpack.secret.comparisons import label_of_largest, largest, less, one_hot
from mpcpack.secret.powers import decay
from mpcpack.secret.values import Value, is_secret, precision

_ROOT_GAIN = 32  # so the likeliest token weighs 2^10, and a million tokens stay under 2^30
_COLDEST = 2.0**-21  # at which one unit of fixed point already decides
_NEVER = -(2.0**14)  # a logit


def next_tokens(logits: Value, temperature: float, top_k: int | None) -> Value:
    """From [batch, vocabulary] to [batch]."""
    vocabulary = logits.shape[1]
    if temperature == 0 or top_k == 1:
        return label_of_largest(logits, torch.arange(vocabulary))
    if top_k is None or top_k >= vocabulary:
        return _draw(logits, temperature)
    candidates, tokens = _shortlist(logits, top_k)
    best, places = torch.topk(candidates, top_k)
    drawn = _draw(best, temperature).unsqueeze(1)
    return _picked(tokens, _picked(places, drawn)).reshape(-1)


def _picked(x: Value, indices: Value) -> Value:
    """Entries of the second axis, by indices that differ from row to row."""
    batch, size = x.shape[:2]
    hot = one_hot(indices, size) if is_secret(indices) else functional.one_hot(indices, size)
    return matmul(hot, x.reshape(batch, size, -1)).reshape(*indices.shape, *x.shape[2:])


def _shortlist(logits: Value, count: int) -> tuple[Value, Value]:
    """Some logits that include the `count` largest, and their tokens.

    Those lie in the `count` groups with the largest maxima. So two sorts of about
    sqrt(count * vocabulary) numbers take the place of one of the whole vocabulary.
    """
    batch, vocabulary = logits.shape
    width = math.isqrt(vocabulary // count)
    filler = torch.full((batch, -vocabulary % width), _NEVER)
    groups = layout.concat([logits, filler], 1).reshape(batch, -1, width)
    _, chosen = torch.topk(largest(groups), count)
    tokens = add(mul(chosen, width).unsqueeze(2), torch.arange(width))
    return _picked(groups, chosen).reshape(batch, -1), tokens.reshape(batch, -1)


def _draw(logits: Value, temperature: float) -> Value:
    """Finds where a secret random point falls among the running sums of the tokens' weights.

    A probability in a large vocabulary lies below fixed point's resolution, but its root does not.
    So the roots are scaled up and squared, and nothing is divided by their sum.
    """
    gaps = sub(logits, largest(logits).unsqueeze(1))
    roots = mul(decay(mul(gaps, 0.5 / max(temperature, _COLDEST))), _ROOT_GAIN)
    sums = mul(roots, roots).cumsum(1)
    point = _random_part_of(sums[:, -1:])
    return sub(sums.shape[1] - 1, less(point, sums[:, :-1]).sum(1))


def _random_part_of(whole: Value) -> Value:
    if not is_secret(whole):
        return whole * torch.rand(whole.shape)
    # One draw has too few digits to reach every token.
    coarse, fine = mul(crypten.rand(2, *whole.shape), whole).unbind(0)
    return add(coarse, mul(fine, 2.0 ** -precision()))
