"""Finds attention over a language model's cache, and has operators/caches.py compute it.

A cache that is used in any other way keeps the steps that it was exported with.
"""

from collections.abc import Collection

from mpcpack.models.onnx.reading import Reading
from mpcpack.models.program import Operation

_NO_CHANGE = ("Cast", "Identity")
_REPEATING_HEADS = ["Unsqueeze", "Expand", "Reshape"]
_PRODUCTS = ("mpcpack::CacheScores", "mpcpack::CacheAverage")


def _appends(step: Operation, caches: Collection[str]) -> bool:
    joins_tokens = step.op == "Concat" and step.attributes.get("axis") in (2, -2)
    return joins_tokens and len(step.inputs) == 2 and step.inputs[0] in caches


def multiply_caches_directly(reading: Reading, caches: Collection[str]) -> None:
    """Skips the steps that repeat a cache's heads and transpose it."""
    makers = {name: step for step in reading.steps for name in step.outputs}
    for step in reading.steps:
        path: list[Operation] = []
        source = makers.get(step.inputs[1]) if step.op == "MatMul" else None
        while source and source.op in (*_NO_CHANGE, *_REPEATING_HEADS, "Transpose"):
            path += [] if source.op in _NO_CHANGE else [source]
            source = makers.get(source.inputs[0])
        of_keys = bool(path) and path[0].attributes.get("perm") == [0, 1, 3, 2]
        others = [between.op for between in reversed(path[of_keys:])]
        if source and _appends(source, caches) and others in ([], _REPEATING_HEADS):
            step.op, step.inputs[1] = _PRODUCTS[not of_keys], source.outputs[0]


def keep_caches_in_blocks(reading: Reading, caches: Collection[str]) -> None:
    """The steps that nothing reads must be gone by now."""
    read_whole = {
        name
        for step in reading.steps
        if not _appends(step, caches)
        for name in (step.inputs[:1] if step.op in _PRODUCTS else step.data_inputs())
    }
    for step in reading.steps:
        if _appends(step, caches) and read_whole.isdisjoint([step.inputs[0], *step.outputs]):
            step.op, step.attributes = "mpcpack::CacheAppend", {}
