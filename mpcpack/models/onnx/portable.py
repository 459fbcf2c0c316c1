"""A torch model as standard ONNX bytes, which convert back to the same model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import onnx
from onnx import ModelProto

from mpcpack.errors import ConversionError
from mpcpack.models import signatures
from mpcpack.models.graph import ConvertedModel
from mpcpack.models.onnx.importing import import_onnx
from mpcpack.models.program import ALWAYS, Input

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
    program, graphs = converted.program, [graph]
    del graph.output[len(outputs) :]  # the conditions on sizes, which the notes name
    always = {step.outputs[0] for step in program.steps if ALWAYS in step.inputs}
    for inner in graphs:
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            if node.op_type == "Dropout":
                flag = ALWAYS if node.output[0] in always else mode
                node.input[:] = [*[*node.input, ""][:2], flag]
    for flag, is_on in [(mode, converted.training), (ALWAYS, True)]:
        if any(flag in node.input for inner in graphs for node in inner.node):
            graph.initializer.append(onnx.numpy_helper.from_array(numpy.array(is_on), flag))
    notes = {
        "inputs": [[entry.name, entry.shape, entry.pinned] for entry in program.inputs],
        "arguments": program.arguments,
        "result": program.result,
        "training": converted.training,
        "limits": program.limits,
    }
    exported.metadata_props.add(key=_NOTES, value=json.dumps(notes))
    return exported.SerializeToString()


def import_with_notes(model: ModelProto) -> ConvertedModel:
    """Restores the mode, the call signature and the limits of a model that `finish` wrote."""
    texts = [entry.value for entry in model.metadata_props if entry.key == _NOTES]
    if not texts:
        return import_onnx(model)
    with _blaming_the_notes():
        notes: dict[str, Any] = json.loads(texts[-1])
        limits = [[kind, name, reason] for kind, name, reason in notes.get("limits", [])]
    converted = import_onnx(model, also=[name for kind, name, _ in limits if kind == "size"])
    with _blaming_the_notes():
        inputs = [Input(*fields) for fields in notes["inputs"]]
        signatures.assemble(notes["result"], dict.fromkeys(converted.output_names))
        names = {entry.name for entry in inputs}
        if not names >= set(converted.input_names):
            raise LookupError("an input is missing")
        for nesting in notes["arguments"].values():
            signatures.assemble(nesting, dict.fromkeys(names))
        converted.set_signature(inputs, notes["arguments"], notes["result"])
        converted.program.limits = limits
        return converted.train(bool(notes["training"]))


@contextmanager
def _blaming_the_notes() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConversionError(
            f"The model's {_NOTES} metadata is damaged, or its graph was edited since. "
            "Remove that entry from its metadata_props."
        ) from error
