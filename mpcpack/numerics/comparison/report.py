"""Lays a comparison out as text."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from mpcpack.numerics.comparison.agreement import Deviation, Gap, Tolerance
from mpcpack.numerics.ranges.range_log import Range
from mpcpack.runtime.ranges.findings import interval_text

_MOST_ROWS = 12


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    head, *lines = (" | ".join(map(str.ljust, row, widths)).rstrip() for row in (headings, *rows))
    return "\n".join([head, "-|-".join("-" * width for width in widths), *lines]) if rows else ""


def _index_of_largest(values: torch.Tensor) -> tuple[int, ...]:
    # torch's own unravel_index first imports sympy, which takes half a second.
    return tuple(map(int, np.unravel_index(int(values.argmax()), values.shape)))


def _element(name: str, index: tuple[int, ...]) -> str:
    return f"{name}{list(index)}" if index else name


def results_table(simulated: Gap, encrypted: Gap) -> str:
    """For each result, the element at which the real run is furthest from plaintext."""
    predictions = {each.name: each.other for each in simulated.deviations}
    results = encrypted.deviations
    if len(results) > _MOST_ROWS:
        results = sorted(results, key=lambda each: -each.errors.max().item())[:_MOST_ROWS]
    rows = []
    for each in results:
        index = _index_of_largest(each.errors)
        predicted = predictions[each.name][index] if each.name in predictions else math.nan
        numbers = [f"{value:.6g}" for value in (each.plain[index], predicted, each.other[index])]
        rows.append([_element(each.name, index), *numbers, f"{each.errors[index]:.3g}"])
    return _table(["largest error at", "plain", "simulated", "encrypted", "error"], rows)


def ranges_table(ranges: Sequence[Range]) -> str:
    """The operations with the least headroom, in the order in which they ran."""
    tightest = set(sorted(ranges, key=lambda each: each.headroom)[:_MOST_ROWS])
    rows = [
        [
            each.operation,
            each.where,
            interval_text((each.low, each.high)),
            interval_text(each.valid),
            f"{each.headroom:.1f} bits" if math.isfinite(each.headroom) else "-",
        ]
        for each in ranges
        if each in tightest
    ]
    table = _table(["operation", "where", "seen", "valid", "headroom"], rows)
    hidden = len(ranges) - len(rows)
    return f"{table}\n({hidden} more with more headroom, in .ranges)" if hidden else table


def mismatch_line(deviation: Deviation, tolerance: Tolerance) -> str:
    excess = deviation.excess(tolerance)
    index = _index_of_largest(excess)
    return (
        f"{_element(deviation.name, index)} is {deviation.other[index]:.6g} encrypted and "
        f"{deviation.plain[index]:.6g} in plaintext; {(excess > 1).sum()} of {excess.numel()} "
        f"values are outside {tolerance}"
    )
