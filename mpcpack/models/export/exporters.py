"""Runs torch's two ONNX exporters, quietly and without changing either."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from typing import Any

import onnx
import torch

from mpcpack.compat.exporting import unflatten_at_any_size, without_graph_dumps
from mpcpack.models.export.tracing import Traceable

_OPSET = 20
_MANY = 65


@contextmanager
def quietly() -> Iterator[None]:
    """Exporters warn and log about routes that may not even be taken."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def _traced_len(value: Any) -> Any:
    return value.shape[0] if torch.is_tensor(value) and value.dim() else len(value)


@contextmanager
def _exporting(model: Traceable) -> Iterator[None]:
    """`len(x)` would bake the batch size in, so the model's own code sees one that is traced."""
    homes = [home for home in model.findings.users_of_len.values() if "len" not in home]
    for home in homes:
        home["len"] = _traced_len
    model.watched, model.findings.edges = True, {}
    try:
        with quietly():
            yield
    finally:
        model.watched = False
        for home in homes:
            del home["len"]


def _examples(model: Traceable) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.clone() for tensor in model.inputs.values())


@contextmanager
def _weights_as_inputs(model: Traceable) -> Iterator[dict[str, torch.Tensor]]:
    """Hides the weights from the exporter, which would keep a transposed copy of each.

    It finds them through the state dict. Its tracer knows the same tensors again as inputs.
    """
    state = model.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    with model.register_state_dict_post_hook(lambda _, state, *__: state.clear()):
        yield {name: x for name, x in state.items() if first_names[id(x)] == name}


def with_torchscript(model: Traceable, free_axes: int | None) -> onnx.ModelProto:
    """The fast exporter, which torch has deprecated. The first `free_axes` sizes may vary."""
    file = io.BytesIO()
    axes = {name: list(range(x.dim()))[:free_axes] for name, x in model.inputs.items()}
    # The exporter's own tracer cannot enter a module that is already compiled.
    compiled = any(isinstance(part, torch.jit.ScriptModule) for part in model.modules())
    embedded = compiled or model.exports_weights
    apart: Any = nullcontext({}) if embedded else _weights_as_inputs(model)
    with _exporting(model), without_graph_dumps(model), unflatten_at_any_size(), apart as weights:
        torch.onnx.export(
            torch.jit.trace(model, _examples(model), check_trace=False) if compiled else model,
            (*_examples(model), *weights.values()),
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
    nodes = [
        node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs
    ]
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
    with _exporting(model):
        exported = torch.onnx.export(
            model,
            _examples(model),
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
