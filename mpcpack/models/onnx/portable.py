"""A torch model as standard ONNX bytes, which convert back to the same model."""

import json

import numpy
import onnx
from onnx import ModelProto

from mpcpack.errors import ConversionError, blaming
from mpcpack.models.graph import ConvertedModel
from mpcpack.models.onnx.files import nodes_in
from mpcpack.models.onnx.importing import import_onnx
from mpcpack.models.program import ALWAYS

_NOTES = "mpcpack.notes.v1"


def is_standard(model: ModelProto) -> bool:
    return not any(node.domain for node in model.graph.node)


def finish(
    exported: ModelProto, names: dict[str, str], outputs: list[str], converted: ConvertedModel
) -> bytes:
    """Gives weights their torch names and Dropout the model's mode, which the trace did not."""
    graph, mode = exported.graph, "mpcpack.training"
    stored = {tensor.name for tensor in graph.initializer}
    computed = {name for node in graph.node for name in node.output}
    # A tied weight may be stored twice, and then the second copy keeps its own name.
    names = {old: new for old, new in names.items() if old in stored and new not in computed}
    names = {old: new for new, old in {new: old for old, new in names.items()}.items()}
    for entry in [*graph.initializer, *graph.input, *graph.value_info]:
        entry.name = names.get(entry.name, entry.name)
    del graph.output[len(outputs) :]  # the conditions on sizes, which the notes name
    always = {step.outputs[0] for step in converted.program.steps if ALWAYS in step.inputs}
    nodes = list(nodes_in(graph))
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        if node.op_type == "Dropout":
            node.input[:] = [*[*node.input, ""][:2], ALWAYS if node.output[0] in always else mode]
    for flag, is_on in [(mode, converted.training), (ALWAYS, True)]:
        if any(flag in node.input for node in nodes):
            graph.initializer.append(onnx.numpy_helper.from_array(numpy.array(is_on), flag))
    exported.metadata_props.add(key=_NOTES, value=json.dumps(converted.notes()))
    return exported.SerializeToString()


def import_with_notes(model: ModelProto) -> ConvertedModel:
    """Restores the mode, the call signature and the limits of a model that `finish` wrote."""
    texts = [entry.value for entry in model.metadata_props if entry.key == _NOTES]
    if not texts:
        return import_onnx(model)
    advice = "If the graph was edited since, remove that entry from its metadata_props."
    with blaming(f"The model's {_NOTES} metadata", ConversionError, advice):
        notes = json.loads(texts[-1])
        conditions = [name for kind, name, _ in notes.get("limits", []) if kind == "size"]
    converted = import_onnx(model, also=conditions)
    with blaming(f"The model's {_NOTES} metadata", ConversionError, advice):
        return converted.take_notes(notes)
