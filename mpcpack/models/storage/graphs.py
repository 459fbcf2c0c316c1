"""A converted model's structure as plain values: weightless ONNX, and notes beside it."""

from collections.abc import Collection, Mapping
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper

from mpcpack.errors import PackError
from mpcpack.models.graph import ConvertedModel
from mpcpack.models.onnx.reading import operator_of, setting_of, to_torch
from mpcpack.models.program import Input, Operation, Program, refusal

_FLAT_IF = "mpcpack::If"  # its branches are guarded steps, not subgraphs


def _attribute(name: str, setting: Any) -> onnx.AttributeProto:
    if torch.is_tensor(setting):
        setting = numpy_helper.from_array(setting.numpy())
    kind = onnx.AttributeProto.INTS if isinstance(setting, list) and not setting else None
    return helper.make_attribute(name, setting, attr_type=kind)


def _node(step: Operation) -> onnx.NodeProto:
    domain, _, op = (_FLAT_IF if step.op == "If" else step.op).rpartition("::")
    node = helper.make_node(op, step.inputs, step.outputs, domain=domain)
    node.attribute.extend(_attribute(*entry) for entry in step.attributes.items())
    return node


def describe(model: ConvertedModel) -> dict[str, Any]:
    program = model.program
    graph = helper.make_graph(
        [_node(step) for step in program.steps],
        "model",
        [onnx.ValueInfoProto(name=name) for name in [*model.input_names, *model.weights()]],
        [onnx.ValueInfoProto(name=name) for name in program.outputs],
        [numpy_helper.from_array(t.numpy(), name) for name, t in program.constants.items()],
    )
    opsets = [helper.make_opsetid("", program.opset)]
    return {
        "form": "onnx",
        "graph": helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(),
        "steps": [
            [step.name, step.layer, step.integers, step.guards, model._modules[step.name].training]
            for step in program.steps
        ],
        **model.notes(),
        "dtypes": program.dtypes,
    }


def rebuild(
    record: Mapping[str, Any], weights: Mapping[str, torch.Tensor], trainable: Collection[str]
) -> ConvertedModel:
    stored = onnx.load_from_string(record["graph"])
    steps, modes = [], {}
    for node, notes in zip(stored.graph.node, record["steps"], strict=True):
        name, layer, integers, guards, modes[name] = notes
        op = "If" if operator_of(node) == _FLAT_IF else operator_of(node)
        attributes = {attribute.name: setting_of(attribute) for attribute in node.attribute}
        inputs, outputs = list(node.input), list(node.output)
        steps.append(Operation(name, layer, op, inputs, outputs, attributes, integers, guards))
    program = Program(
        inputs=[Input(name, None) for name, *_ in record["inputs"]],
        outputs=[entry.name for entry in stored.graph.output],
        steps=steps,
        constants={tensor.name: to_torch(tensor) for tensor in stored.graph.initializer},
        opset=stored.opset_import[0].version,
        dtypes=dict(record.get("dtypes", {})),
    )
    if problems := list(program.problems(weights)):
        raise PackError(f"This packed model may need a newer mpcpack. {refusal(problems)}")
    model = ConvertedModel(program, weights, trainable).take_notes(record)
    for name, training in modes.items():
        model._modules[name].training = bool(training)
    return model
