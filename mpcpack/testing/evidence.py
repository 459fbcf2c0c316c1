"""Decides whether a party's views of many runs tell two secrets apart.

A view becomes a long list of yes-or-no features. A few pilot runs fix the list and are then thrown
away, so the runs that count are independent of it. If the view does not depend on the secret, each
feature has one probability under both secrets, and Fisher's exact test gives a true bound on the
chance of so uneven a split. The union bound over features does the rest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import hypergeom

from mpcpack.wire.sites import Site

_NOISE_BITS = 4  # rounding may move a masked value by a few units


class Slot(NamedTuple):
    """Where in a run a value was seen. The same in every run, unless the protocol varies."""

    kind: str
    op: str
    source: int | None
    site: Site
    content: str
    occurrence: int


View = dict[Slot, np.ndarray]


@dataclass(frozen=True)
class Leak:
    place: Slot | None  # None for messages that no pilot run had
    linked_to: Slot | None
    in_presence: bool
    counts: tuple[int, int]


def _equal_pairs(signatures: np.ndarray) -> np.ndarray:
    """Pairs of columns that are equal and not zero, as a chain through each group."""
    varying = np.flatnonzero(signatures.any(axis=0))
    order = varying[np.lexsort(signatures[:, varying])]
    same = (signatures[:, order[1:]] == signatures[:, order[:-1]]).all(axis=0)
    return np.stack([order[:-1][same], order[1:][same]])


class Evidence:
    """Counts each feature under each of the two secrets, for one party."""

    def __init__(self, pilots: Sequence[Sequence[View]]) -> None:
        sizes = {
            place: len(values) for runs in pilots for view in runs for place, values in view.items()
        }
        self._places = list(sizes)
        ends = np.cumsum([0, *sizes.values()])
        self._slices = {place: slice(*ends[i : i + 2]) for i, place in enumerate(sizes)}
        self._owners = np.repeat(np.arange(len(sizes)), list(sizes.values()))
        flat = [np.stack([self._flatten(view) for view in runs]) for runs in pilots]

        # Values that move together from run to run share a mask, which their difference,
        # sum or xor removes.
        moves = np.concatenate([runs[1:] - runs[0] for runs in flat])
        flips = np.concatenate([runs[1:] ^ runs[0] for runs in flat])
        pairs = [_equal_pairs(np.abs(moves) >> _NOISE_BITS), _equal_pairs(np.abs(moves))]
        self._added = np.unique(np.concatenate(pairs, axis=1), axis=1)
        self._xored = _equal_pairs(flips)
        first, second = np.concatenate([self._added, self._added, self._xored], axis=1)
        plain = np.arange(len(self._owners))
        self._seen_at = self._owners[np.concatenate([plain, np.maximum(first, second)])]
        self._linked_at = self._owners[np.concatenate([plain, np.minimum(first, second)])]

        self._thresholds = np.stack(
            [self._with_links(run) for runs in flat for run in runs], axis=1
        )
        per_value = 64 + self._thresholds.shape[1]
        self._value_counts = np.zeros((2, len(self._seen_at), per_value), dtype=np.uint32)
        self._presence_counts = np.zeros((2, len(sizes) + 1), dtype=np.uint32)

    def add(self, secret: int, view: Mapping[Slot, np.ndarray]) -> None:
        values = self._with_links(self._flatten(view))
        counts = self._value_counts[secret]
        counts[:, :64] += np.unpackbits(values.view(np.uint8)).reshape(-1, 64)
        counts[:, 64:] += values[:, None] > self._thresholds
        unforeseen = not view.keys() <= self._slices.keys()
        present = [*(place in view for place in self._places), unforeseen]
        self._presence_counts[secret] += np.array(present)

    def first_leak(self, runs: int, false_alarm_rate: float) -> Leak | None:
        """The earliest place at which the counts of `runs` runs with each secret differ."""
        features = self._value_counts[0].size + self._presence_counts[0].size
        uneven = _uneven_splits(runs, false_alarm_rate / features)

        odd_places = np.flatnonzero(uneven[tuple(self._presence_counts)])
        odd_values, odd_features = np.nonzero(uneven[tuple(self._value_counts)])
        if len(odd_values):
            earliest = np.argmin(self._seen_at[odd_values])
            value, feature = odd_values[earliest], odd_features[earliest]
            if not len(odd_places) or self._seen_at[value] < odd_places[0]:
                is_link = value >= len(self._owners)
                linked_to = self._places[self._linked_at[value]] if is_link else None
                a, b = self._value_counts[:, value, feature].tolist()
                return Leak(self._places[self._seen_at[value]], linked_to, False, (a, b))
        if len(odd_places):
            a, b = self._presence_counts[:, odd_places[0]].tolist()
            return Leak([*self._places, None][odd_places[0]], None, True, (a, b))
        return None

    def _flatten(self, view: Mapping[Slot, np.ndarray]) -> np.ndarray:
        flat = np.zeros(len(self._owners), dtype=np.int64)
        for place, values in view.items():
            if place in self._slices:
                flat[self._slices[place]] = values
        return flat

    def _with_links(self, flat: np.ndarray) -> np.ndarray:
        (left, right), (one, other) = flat[self._added], flat[self._xored]
        return np.concatenate([flat, left - right, left + right, one ^ other])


def _uneven_splits(runs: int, level: float) -> np.ndarray:
    """Whether a yeses against b, out of `runs` each, fail Fisher's two-sided test at `level`."""
    a, b = np.indices((runs + 1, runs + 1))
    counts = np.arange(runs + 1)
    tails = np.cumsum(
        hypergeom.pmf(counts, 2 * runs, np.arange(2 * runs + 1)[:, None], runs), axis=1
    )
    return 2 * tails[a + b, np.minimum(a, b)] <= level
