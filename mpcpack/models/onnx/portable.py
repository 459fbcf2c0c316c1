"""A torch model as standard ONNX bytes, which convert back to the same model."""

import json
from typing import Any

import numpy
import onnx
from onnx import ModelProto

from mpcpack.errors import ConversionError
from mpcpack.models import signatures
from mpcpack.models.graph import ConvertedModel
from mpcpack.models.program import Input

_NOTES = "mpcpack.notes.v1"


def is_standard(model: ModelProto) -> bool:
    return not any(node.domain for node in model.graph.node)


def finish(exported: ModelProto, names: dict[str, str], converted: ConvertedModel) -> bytes:
    """Gives weights their torch names and Dropout the model's mode, which the trace did not."""
    graph, mode = exported.graph, "mpcpack.training"
    stored = {tensor.name for tensor in graph.initializer}
    computed = {name for node in graph.node for name in node.output}
    # A tied weight may be stored twice, and then the second copy keeps its own name.
    names = {old: new for old, new in names.items() if old in stored and new not in computed}
    names = {old: new for new, old in {new: old for old, new in names.items()}.items()}
    for entry in [*graph.initializer, *graph.input, *graph.value_info]:
        entry.name = names.get(entry.name, entry.name)
    graphs = [graph]
    for inner in graphs:
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            if node.op_type == "Dropout":
                node.input[:] = [*[*node.input, ""][:2], mode]
    if any(mode in node.input for inner in graphs for node in inner.node):
        graph.initializer.append(
            onnx.numpy_helper.from_array(numpy.array(converted.training), mode)
        )
    program = converted.program
    notes = {
        "inputs": [[entry.name, entry.shape, entry.pinned] for entry in program.inputs],
        "arguments": program.arguments,
        "result": program.result,
        "training": converted.training,
    }
    exported.metadata_props.add(key=_NOTES, value=json.dumps(notes))
    return exported.SerializeToString()


def apply_notes(model: ModelProto, converted: ConvertedModel) -> None:
    """Restores the mode and the call signature of a model that `finish` wrote."""
    for entry in model.metadata_props:
        if entry.key == _NOTES:
            try:
                notes: dict[str, Any] = json.loads(entry.value)
                inputs = [Input(*fields) for fields in notes["inputs"]]
                signatures.assemble(notes["result"], dict.fromkeys(converted.output_names))
                names = {entry.name for entry in inputs}
                if not names >= set(converted.input_names):
                    raise LookupError("an input is missing")
                for nesting in notes["arguments"].values():
                    signatures.assemble(nesting, dict.fromkeys(names))
                converted.set_signature(inputs, notes["arguments"], notes["result"])
                converted.train(bool(notes["training"]))
            except (ValueError, LookupError, TypeError) as error:
                raise ConversionError(
                    f"The model's {_NOTES} metadata is damaged, or its graph was edited since. "
                    "Remove that entry from its metadata_props."
                ) from error
