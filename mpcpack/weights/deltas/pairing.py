"""Finds the base tensor that each tuned tensor came from.

A poor pair costs space, never correctness. A missing pair publishes the tensor as it is.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from mpcpack.weights.deltas.tensors import FLOATS, Tensor

_SAMPLE_VALUES = 256
# With this many values, unrelated tensors pass the threshold about once in 10^15 tries.
_FEWEST_TO_CORRELATE = 64
_RELATED_CORRELATION = 0.8


def pair_tensors(base: list[Tensor], tuned: list[Tensor]) -> dict[Tensor, Tensor]:
    by_name = defaultdict(list)
    for tensor in base:
        by_name[tensor.name].append(tensor)
    pairs = {each: _nearest(each, by_name[each.name]) for each in tuned if each.name in by_name}

    def unpaired() -> list[Tensor]:
        return [tensor for tensor in tuned if tensor not in pairs]

    taken = {tensor.name for tensor in pairs.values()}
    for new, old in _changed_prefixes(by_name, taken, unpaired()):
        for tensor in unpaired():
            name = old + tensor.name.removeprefix(new)
            if tensor.name.startswith(new) and name in by_name:
                pairs[tensor] = _nearest(tensor, by_name[name])
    return pairs | dict(_pair_by_values(base, unpaired()))


def _nearest(tensor: Tensor, namesakes: list[Tensor]) -> Tensor:
    """Chooses between the parts of a pipeline, whose folders may repeat tensor names."""
    return max(
        namesakes,
        key=lambda other: (
            other.shape == tensor.shape,
            other.file.name == tensor.file.name,
            posixpath.dirname(other.file.name) == posixpath.dirname(tensor.file.name),
            other.dtype == tensor.dtype,
        ),
    )


def _endings(name: str) -> list[str]:
    """`a.b_c` gives `a.b_c`, `b_c` and `c`."""
    return [name, *(name[found.end() :] for found in re.finditer(r"[._/:-](?=.)", name))]


def _changed_prefixes(
    base: dict[str, list[Tensor]], taken: set[str], tuned: list[Tensor]
) -> list[tuple[str, str]]:
    """Pairs of (tuned prefix, base prefix), the best attested first.

    The evidence for one is a name's ending that only one base tensor has. So `layer.3.query.bias`
    counts, and the `bias` of a new head does not.
    """
    owners = defaultdict(list)
    for name in base:
        for ending in _endings(name):
            owners[ending].append(name)
    votes: Counter[tuple[str, str]] = Counter()
    for tensor in tuned:
        ending = next((each for each in _endings(tensor.name) if each in owners), "")
        names = [ending] if ending in base else owners.get(ending, [])
        if not ending or len(names) > 1 or names[0] in taken:
            continue
        if any(other.shape[1:] == tensor.shape[1:] for other in base[names[0]]):
            votes[tensor.name.removesuffix(ending), names[0].removesuffix(ending)] += 1
    return [prefixes for prefixes, _ in votes.most_common()]


def _pair_by_values(base: list[Tensor], tuned: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Catches what names miss: `gamma` that became `weight`, or a tied matrix stored twice."""
    for shape in {tensor.shape for tensor in base} & {tensor.shape for tensor in tuned}:
        candidates = [tensor for tensor in base if tensor.shape == shape]
        samples = [_sample(each) for each in candidates]
        copies = dict(zip(samples, candidates, strict=True))
        directions = np.stack(list(map(_direction, candidates, samples)))
        for tensor in (each for each in tuned if each.shape == shape):
            sample = _sample(tensor)
            correlations = directions @ _direction(tensor, sample)
            # Zeros match any other zeros, and an XOR with zeros hides nothing.
            if sample in copies and any(sample):
                yield tensor, copies[sample]
            elif correlations.max() >= _RELATED_CORRELATION:
                yield tensor, candidates[correlations.argmax()]


def _sample(tensor: Tensor) -> bytes:
    """Values from the middle, since the first row of an embedding is often padding."""
    count = tensor.size // tensor.width
    sampled = min(count, _SAMPLE_VALUES)
    start = tensor.start + (count - sampled) // 2 * tensor.width
    return tensor.file.read(start, sampled * tensor.width)


def _direction(tensor: Tensor, sample: bytes) -> np.ndarray:
    """A unit vector whose product with another is their correlation; zero if there is none."""
    direction = np.zeros(_SAMPLE_VALUES, np.float32)
    if tensor.dtype in FLOATS and len(sample) >= _FEWEST_TO_CORRELATE * tensor.width:
        with np.errstate(all="ignore"):
            values = np.frombuffer(sample, FLOATS[tensor.dtype]).astype(np.float64)
            values -= values.mean()
            direction[: len(values)] = np.nan_to_num(values / np.linalg.norm(values))
    return direction
