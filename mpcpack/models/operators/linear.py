"""Matrix products."""

import math
from collections import Counter
from functools import reduce

import numpy
import torch

from mpcpack.models.operators.registry import Flag, operator
from mpcpack.secret import layout
from mpcpack.secret.arithmetic import add, matmul, mul, transposed
from mpcpack.secret.values import Value, is_secret

operator("MatMul")(matmul)

Term = tuple[Value, str]  # an operand and one label for each of its axes


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Value:
    product = matmul(transposed(a) if transA else a, transposed(b) if transB else b)
    if alpha != 1:
        product = mul(product, alpha)
    return product if c is None else add(product, c if beta == 1 else mul(c, beta))


def _arranged(term: Term, order: str) -> Value:
    """Sums out the labels that `order` lacks, and puts the others in that order."""
    x, labels = term
    summed = [axis for axis, label in enumerate(labels) if label not in order]
    moved = layout.permute(layout.total(x, summed), [*map(labels.index, order), *summed])
    return layout.reshape(moved, moved.shape[: len(order)])


def _diagonal(term: Term) -> Term:
    x, labels = term
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            axes = labels.index(label), labels.rindex(label)
            x = layout.rearrange(x, lambda all_, axes=axes: all_.diagonal(0, *axes))  # type: ignore[misc]
            labels = "".join(c for axis, c in enumerate(labels) if axis not in axes) + label
    return x, labels


def _contract(left: Term, right: Term, needed: str) -> Term:
    shared = [label for label in left[1] if label in right[1]]
    batch = "".join(label for label in shared if label in needed)
    inner = "".join(label for label in shared if label not in needed)
    rows, columns = (
        "".join(c for c in t[1] if c in needed and c not in shared) for t in (left, right)
    )
    a, b = _arranged(left, batch + rows + inner), _arranged(right, batch + columns + inner)
    start, a_end, b_end = len(batch), len(batch + rows), len(batch + columns)
    depth = numpy.broadcast_shapes(a.shape[a_end:], b.shape[b_end:])

    def matrices(x: Value, end: int) -> Value:
        full = layout.broadcast(x, (*x.shape[:end], *depth))
        return layout.reshape(full, (*x.shape[:start], -1, math.prod(depth)))

    product = matmul(matrices(a, a_end), transposed(matrices(b, b_end)))
    shape = (*product.shape[:start], *a.shape[start:a_end], *b.shape[start:b_end])
    return layout.reshape(product, shape), batch + rows + columns


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    if not is_secret(*operands):
        return torch.einsum(equation, *operands)
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        counts = Counter(filter(str.isalpha, inputs))
        output = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    terms, widest = [], ""
    for x, labels in zip(operands, inputs.split(","), strict=True):
        unnamed = x.dim() - len(labels.replace("...", ""))
        filler = "".join(chr(0x100 + axis) for axis in reversed(range(unnamed)))
        widest = max(widest, filler, key=len)
        terms.append(_diagonal((x, labels.replace("...", filler))))
    output = output.replace("...", widest)

    def absorb(left: Term, position: int) -> Term:
        later = "".join(labels for _, labels in terms[position + 1 :])
        return _contract(left, terms[position], output + later)

    return _arranged(reduce(absorb, range(1, len(terms)), terms[0]), output)
