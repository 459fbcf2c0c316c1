"""A circuit's steps on concrete's tracers. Only the child process may import this module."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from concrete import fhe

from mpcpack.circuits.graph import Evaluator, Graph, Instruction, Table, sum_and_difference_bits

_FAILURE_PROBABILITY = 1e-9
_RANGE = "mpcpack_range"
_HINT = "bit_width_hint"


def _within(value: Any, low: int, high: int) -> Any:
    value.computation.properties.setdefault(_RANGE, (low, high))
    return value


class ConcreteEvaluator(Evaluator):
    def take(self, values: Sequence[Any], positions: np.ndarray) -> Any:
        flat = [self._encrypted(value).reshape(-1) for value in values]
        joined = np.concatenate(tuple(flat)) if len(flat) > 1 else flat[0]
        if not np.array_equal(positions.ravel(), np.arange(math.prod(joined.shape))):
            joined = joined[positions.ravel()]
        return joined.reshape((1, *positions.shape))

    def maximum(self, left: Any, right: Any, sources: Sequence[Instruction]) -> Any:
        (operand,) = sources
        spread = operand.high - operand.low
        gap = _within(left - right, -spread, spread)
        excess = _within(np.maximum(gap, 0), 0, spread)
        return _within(right + excess, operand.low, operand.high)

    def lookup(self, value: Any, table: Table) -> Any:
        # concrete tabulates the whole integer type, which is wider than the range.
        return fhe.univariate(table.read)(value)

    def finish(self, value: Any, step: Instruction) -> Any:
        return None if value is None else _within(value, step.low, step.high)

    def _encrypted(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        zeros = _within(fhe.zeros(value.shape), 0, 0)
        return _within(zeros + value, int(value.min()), int(value.max()))


class _ImposeRanges(fhe.GraphProcessor):
    """Replaces the ranges that concrete measures on samples, outside which it is silently wrong."""

    def apply(self, graph: Any) -> None:
        ranges: dict[Any, tuple[int, int]] = {}
        for node in graph.query_nodes(ordered=True, is_encrypted_filter=True):
            # A node without a range of its own only moves the elements of its operands.
            sources = [source for source in graph.ordered_preds_of(node) if source in ranges]
            moved = [ranges[source] for source in sources]
            ranges[node] = node.properties.get(_RANGE) or (
                min(low for low, _ in moved),
                max(high for _, high in moved),
            )
            if node.properties.get("name") in ("multiply", "matmul") and len(sources) == 2:
                # Left alone, concrete overflows when unsigned factors give a signed product.
                bits = sum_and_difference_bits(*moved)
                for source in sources:
                    source.properties[_HINT] = max(bits, source.properties.get(_HINT, 0))
        graph.update_with_bounds(
            {node: {"min": low, "max": high} for node, (low, high) in ranges.items()}
        )


def compile_graph(graph: Graph) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """Compiles, makes keys, and returns a function that encrypts, runs and decrypts one sample."""
    # concrete gets the type of an argument wrong if nothing reads it, so those are left out.
    read = {*graph.outputs, *(operand for step in graph.steps for operand in step.operands)}
    used = {number: step for number, step in enumerate(graph.inputs) if number in read}
    names = [f"x{number}" for number in used]

    def circuit(**inputs: Any) -> tuple[Any, ...]:
        arguments = [inputs.get(f"x{number}") for number in range(len(graph.inputs))]
        return tuple(graph.results(ConcreteEvaluator().run(graph, arguments)))

    circuit.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )
    configuration = fhe.Configuration(
        global_p_error=_FAILURE_PROBABILITY,
        additional_pre_processors=[_ImposeRanges()],
        dump_artifacts_on_unexpected_failures=False,
    )
    lowest = tuple(np.full((1, *step.shape), step.low) for step in used.values())
    highest = tuple(np.full((1, *step.shape), step.high) for step in used.values())
    compiler = fhe.Compiler(circuit, dict.fromkeys(names, "encrypted"))
    compiled = compiler.compile([lowest, highest], configuration)
    compiled.keygen()

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        result = compiled.encrypt_run_decrypt(*(inputs[number] for number in used))
        results = result if isinstance(result, tuple) else (result,)
        return [np.array(value, dtype=np.int64) for value in results]

    return run
