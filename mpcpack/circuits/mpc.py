"""The "mpc" back end: the caller splits the inputs into shares and adds up the parties' results."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpcpack.circuits.graph import Graph
from mpcpack.circuits.nodes import INTEGER_BITS
from mpcpack.runtime.options import parse_options
from mpcpack.runtime.parties import Parties
from mpcpack.runtime.shipping.calls import per_rank


class MpcBackend:
    table_bits, value_bits = 20, INTEGER_BITS

    def __init__(self, graph: Graph, /, *, parties: Parties | None = None, **options: Any) -> None:
        if parties is not None and options:
            raise TypeError(
                f"Existing parties keep their own options; leave out {', '.join(options)}."
            )
        self._world_size = options.pop("world_size", 2)
        parse_options(self._world_size, options)
        self._options = options
        self._borrowed = parties
        self._own: Parties | None = None
        self._graph = graph

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        parties = self._borrowed or self._own or self._start()
        shares = zip(*(_split(value, parties.world_size) for value in inputs), strict=True)
        results = parties.run(_run_rank, self._graph, per_rank(*shares))
        return [np.sum(output, axis=0) for output in zip(*results, strict=True)]

    def close(self) -> None:
        if self._own is not None:
            self._own = None
            self._stop()

    def _start(self) -> Parties:
        self._own = Parties(self._world_size, **self._options)
        self._stop = weakref.finalize(self, self._own.close)
        self._stop.atexit = False  # at exit the runtime ends its processes itself
        return self._own


def _split(value: np.ndarray, count: int) -> list[np.ndarray]:
    """Shares that add up to `value` modulo 2**64, masked by the operating system's generator."""
    masks = np.frombuffer(os.urandom(value.size * 8 * (count - 1)), np.int64)
    masks = masks.reshape(count - 1, *value.shape).copy()
    return [value - masks.sum(axis=0), *masks]


def _run_rank(graph: Graph, shares: Sequence[np.ndarray]) -> list[np.ndarray]:
    from mpcpack.circuits.protocols import ShareEvaluator

    return graph.results(ShareEvaluator().run(graph, shares))
