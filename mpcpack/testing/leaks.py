"""Runs a protocol many times with each of two secrets, and compares what the other parties see."""

import random
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mpcpack.packing.nested import map_leaves
from mpcpack.runtime.options import parse_options
from mpcpack.runtime.processes.pool import Pool
from mpcpack.runtime.shipping.calls import per_rank
from mpcpack.testing.defaults import with_test_options
from mpcpack.testing.evidence import Evidence, Leak, Slot, View
from mpcpack.testing.watching import watch
from mpcpack.wire.conditions import is_count
from mpcpack.wire.sites import Site

__tracebackhide__ = True
FALSE_ALARM_RATE = 1e-6
_PILOT_RUNS = 3
_EARLY_LOOK = 32  # enough for a plain leak, which then fails fast
_FEWEST_RUNS, _MOST_RUNS = 64, 300
_STEP_BUDGET = 6000


def assert_no_leak(
    fn: Callable[[Any], object],
    secret_a: Any,
    secret_b: Any,
    *,
    owner: int = 0,
    world_size: int | None = None,
    runs: int | None = None,
    **options: Any,
) -> None:
    """Raises AssertionError if a party other than `owner` can tell the two secrets apart.

    `fn(secret)` runs `runs` times with each secret on the owner, and with zeros of the same shape
    elsewhere. Its result is ignored. Put what is meant to be opened in `with public_output():`.
    A protocol that does not leak fails less than once in a million calls. More runs find fainter
    leaks; the default is 64 to 300, by the length of the protocol. Other options are `launch`'s,
    and by default the running test's.
    """
    options = with_test_options(options)
    of_the_test = max(options.pop("world_size", 2), 2)
    world_size = of_the_test if world_size is None else world_size
    checked = parse_options(world_size, options)
    if world_size < 2:
        raise ValueError("assert_no_leak needs 2 parties or more: there must be one to leak to.")
    if not (is_count(owner) and owner < world_size):
        raise ValueError(f"owner must be a rank from 0 to {world_size - 1}, not {owner!r}")
    if runs is not None and not (is_count(runs) and runs >= _EARLY_LOOK):
        raise ValueError(f"runs must be {_EARLY_LOOK} or more to show anything, not {runs!r}")
    pair = secret_a, secret_b
    if (shapes := [_map(lambda x: tuple(np.shape(x)), one) for one in pair])[0] != shapes[1]:
        raise ValueError(f"The secrets must have one shape, which is public; they have {shapes}.")
    if _map(_listed, secret_a) == _map(_listed, secret_b):
        raise ValueError("The two secrets are equal, so no view could tell them apart.")

    seeds = random.Random(checked.seed)

    def views_of(secret: Any) -> dict[int, View]:
        zeros = _map(_zeros, secret)
        inputs = per_rank(*(secret if rank == owner else zeros for rank in range(world_size)))
        job = replace(checked, record=True, seed=seeds.getrandbits(63))
        results = pool.run(watch, (fn, inputs, owner), {}, job).results
        return {rank: _view(*seen) for rank, seen in enumerate(results) if rank != owner}

    with closing(Pool()) as pool:
        _compare(views_of, pair, runs)


def _compare(
    run: Callable[[Any], dict[int, View]], pair: tuple[Any, Any], runs: int | None
) -> None:
    pilots = [[run(secret) for _ in range(_PILOT_RUNS)] for secret in pair]
    evidence = {
        rank: Evidence([[views[rank] for views in each] for each in pilots])
        for rank in pilots[0][0]
    }
    events = max(len(view) for view in pilots[0][0].values())
    runs = runs or min(max(_STEP_BUDGET // (events or 1), _FEWEST_RUNS), _MOST_RUNS)
    looks = {_EARLY_LOOK, runs}
    for done in range(1, runs + 1):
        for which, secret in enumerate(pair):
            for rank, view in run(secret).items():
                evidence[rank].add(which, view)
        if done in looks:
            for rank, seen in evidence.items():
                if leak := seen.first_leak(done, FALSE_ALARM_RATE / len(looks) / len(evidence)):
                    raise AssertionError(_explain(leak, rank, done))


def _view(places: list[tuple[Any, ...]], values: np.ndarray) -> View:
    view, occurrences, start = {}, Counter[tuple[Any, ...]](), 0
    for kind, op, source, site, content, size in places:
        key = kind, op, source, Site(*site), content
        occurrences[key] += 1
        view[Slot(*key, occurrences[key])] = values[start : start + size]
        start += size
    return view


def _map(convert: Callable[[Any], Any], secret: Any) -> Any:
    def checked(value: Any) -> Any:
        if not isinstance(value, torch.Tensor | np.ndarray | np.number | int | float):
            raise TypeError(
                "A secret must be a tensor, an array, a number, or a list, tuple or dict of them, "
                f"not {type(value).__name__}."
            )
        return convert(value)

    return map_leaves(checked, secret, plain=True)


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _zeros(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.zeros_like(value)
    return np.zeros_like(value) if isinstance(value, np.ndarray) else type(value)(0)


def _row(place: Slot) -> str:
    what = {"received": f"received from rank {place.source}", "held": "its own share"}
    seen = f"{what.get(place.kind, place.kind)}  {place.op} {place.content}"
    return f"  {seen}  {place.site}  {place.site.source}"


def _explain(leak: Leak, rank: int, runs: int) -> str:
    split = (
        f"in {leak.counts[0]} of {runs} runs with secret_a, and in {leak.counts[1]} with secret_b"
    )
    places = [place for place in (leak.linked_to, leak.place) if place is not None]
    if leak.in_presence:
        cause = f"This message came {split}: the size or number of messages depends on the secret."
    elif leak.linked_to is not None:
        cause = (
            "Two values here share a mask, or are shares of one secret, and together give it "
            f"away: one test of them held {split}."
        )
    else:
        cause = (
            f"One test of this value held {split}.\nIt is plaintext, or its mask is too small or "
            "never changes.\nIf it is meant to be public, put the line in `with public_output():`."
        )
    rows = dict.fromkeys(map(_row, places))
    return "\n".join([f"rank {rank} can tell the two secrets apart", *rows, cause])
