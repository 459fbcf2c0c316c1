"""Runs torch's two ONNX exporters, quietly and without changing either."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import onnx
import torch

from mpcpack.compat.tracing import unflatten_at_any_size, without_graph_dumps
from mpcpack.models.export.intercepting import quietly
from mpcpack.models.export.tracing import Traceable
from mpcpack.models.slots import named_tensors

_OPSET = 20
_MANY = 65


def _traced_len(value: Any) -> Any:
    return value.shape[0] if torch.is_tensor(value) and value.dim() else len(value)


@contextmanager
def _exporting(model: Traceable) -> Iterator[tuple[torch.Tensor, ...]]:
    """Gives inputs to export with.

    `len(x)` would bake the batch size in, so the model's own code sees one that is traced.
    """
    homes = [home for home in model.findings.users_of_len.values() if "len" not in home]
    for home in homes:
        home["len"] = _traced_len
    model.watched, model.findings.edges = True, {}
    try:
        with quietly():
            yield tuple(map(torch.clone, model.inputs.values()))
    finally:
        model.watched = False
        for home in homes:
            del home["len"]


def with_torchscript(model: Traceable, free_axes: int | None) -> onnx.ModelProto:
    """The fast exporter, which torch has deprecated. The first `free_axes` sizes may vary."""
    file = io.BytesIO()
    axes = {name: list(range(x.dim()))[:free_axes] for name, x in model.inputs.items()}
    # The exporter's own tracer cannot enter a module that is already compiled.
    compiled = any(isinstance(part, torch.jit.ScriptModule) for part in model.modules())
    with _exporting(model) as examples, ExitStack() as changes:
        changes.enter_context(without_graph_dumps(model))
        changes.enter_context(unflatten_at_any_size())
        weights = {}
        if not (compiled or model.exports_weights):
            # The exporter would keep a transposed copy of each weight that it finds in the state
            # dict. Its tracer knows the same tensors again as inputs.
            weights = named_tensors(model)
            changes.enter_context(model.register_state_dict_post_hook(lambda _, s, *__: s.clear()))
        torch.onnx.export(
            torch.jit.trace(model, examples, check_trace=False) if compiled else model,
            (*examples, *weights.values()),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=_OPSET,
            dynamic_axes=axes,
            do_constant_folding=False,
            training=torch.onnx.TrainingMode.PRESERVE,
            # What it cannot translate stays in the graph, so that all of it can be reported.
            operator_export_type=torch.onnx.OperatorExportTypes.ONNX_FALLTHROUGH,
            input_names=[*model.inputs, *weights],
            output_names=model.output_names,
        )
    return onnx.load_from_string(file.getvalue())


def _edges(program: Any, inputs: list[str]) -> dict[tuple[str, int], list[int]]:
    """For each input's axis, the sizes just beyond those that the export was made for."""
    nodes = [n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs]
    edges = {}
    for name, node in zip(inputs, nodes, strict=True):
        for axis, size in enumerate(node.meta["val"].shape):
            if isinstance(size, int):  # it takes a size of one for fixed, and notes no branch on it
                edges[name, axis] = [_MANY] * (size == 1)
            elif bounds := program.range_constraints.get(size.node.expr):
                beyond = bounds.lower - 1, bounds.upper + 1
                edges[name, axis] = [int(n) for n in beyond if 1 < n <= _MANY**2]
    return edges


def with_dynamo(model: Traceable, free_axes: int | None) -> onnx.ModelProto:
    axes = tuple(
        dict.fromkeys(range(x.dim())[:free_axes], torch.export.Dim.AUTO)
        for x in model.inputs.values()
    )
    with _exporting(model) as examples:
        exported = torch.onnx.export(
            model,
            examples,
            dynamo=True,
            opset_version=_OPSET,
            dynamic_shapes=(axes,),
            optimize=False,  # which would fold weights together, and drop Dropout
            verbose=False,
            input_names=list(model.inputs),
            output_names=model.output_names,
        )
    assert exported is not None
    model.findings.edges = _edges(exported.exported_program, list(model.inputs))
    graph = exported.model.graph
    for name in [] if model.exports_weights else model.weights():
        if name in graph.initializers:
            graph.inputs.append(graph.initializers.pop(name))
    return exported.model_proto
