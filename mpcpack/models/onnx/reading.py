"""Reads ONNX into a flat list of steps."""

import re
from ast import literal_eval
from bisect import bisect
from collections.abc import Mapping
from typing import Any

import numpy
import onnx
import torch
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from mpcpack.errors import ConversionError
from mpcpack.models.onnx.upgrading import ONNX_DOMAINS, ONNX_ERRORS, opset_of, upgraded
from mpcpack.models.operators.integers import DTYPES, as_type, finishing
from mpcpack.models.program import Input, Operation, Problem

ROOT = "mpcpack_root"  # the attribute under which a torch model is exported
_LITERALS = {"value", "value_float", "value_floats", "value_int", "value_ints"}  # of a Constant


def _layer_of(node: NodeProto) -> str:
    """The path of the torch module that a node came from, as either exporter records it."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    if scopes := re.fullmatch(
        r"\[.*?('[^']*'), '[^']*'\]", notes.get("pkg.torch.onnx.name_scopes", "")
    ):
        parts = literal_eval(scopes[1]).split(".")
    else:
        parts, previous = [], ""
        for scope in node.name.split("/")[:-1]:  # "/layer1/layer1.0/conv1/Conv"
            parts.append(scope.removeprefix(f"{previous}."))
            previous = scope
    return ".".join(part for part in parts if part and part != ROOT)


def to_torch(tensor: TensorProto) -> torch.Tensor:
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ConversionError(
            f"The ONNX tensor {tensor.name!r} is kept in another file. "
            "Pass the model's path, not its bytes."
        )
    dtype = str(DTYPES[tensor.data_type]).removeprefix("torch.")
    values = torch.from_numpy(numpy.array(onnx.numpy_helper.to_array(tensor), dtype=dtype))
    return as_type(values, tensor.data_type) if tensor.data_type == TensorProto.UINT64 else values


def setting_of(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    if attribute.type == AttributeProto.TENSOR:
        return to_torch(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def operator_of(node: NodeProto) -> str:
    domain = node.domain.removeprefix("org.pytorch.")
    return node.op_type if domain in ONNX_DOMAINS else f"{domain}::{node.op_type}"


def unused_name(name: str, taken: set[str]) -> str:
    """Adds to `taken` the name, or a numbered form of it."""
    candidate, number = name, 0
    if name in taken:  # a graph may have thousands of nameless nodes
        number = bisect(range(1, len(taken)), False, key=lambda n: f"{name}_{n}" not in taken)
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    taken.add(candidate)
    return candidate


def _typed(model: ModelProto) -> GraphProto:
    """Infers every value's type, without the weights, which may be too large to pass around."""
    light = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    for part in ("node", "input", "output", "value_info"):
        getattr(light.graph, part).extend(getattr(model.graph, part))
    declared = {entry.name for entry in model.graph.input}
    light.graph.input.extend(
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
        if tensor.name not in declared
    )
    try:
        return onnx.shape_inference.infer_shapes(light).graph
    except ONNX_ERRORS:  # a malformed node; it is reported with the others
        return light.graph


class Reading:
    """An ONNX model's parts. Both branches of an If become steps, guarded by its condition.

    Each value gets a name of its own, since old exporters reuse one for an operation in place.
    `names` gives weights their torch names, and `held` has those that were exported as inputs.
    """

    def __init__(
        self, model: ModelProto, names: Mapping[str, str], held: Mapping[str, torch.Tensor]
    ) -> None:
        model = upgraded(model)
        self.opset = opset_of(model)
        self.steps: list[Operation] = []
        self.tensors: dict[str, torch.Tensor] = {}
        self.stored: set[str] = set()  # the tensors that are initializers, and not Constant nodes
        self.problems: list[Problem] = []
        self._types: dict[str, int] = {}
        self._step_names: set[str] = set()
        self._branches = 0
        declared = model.graph.input
        scope = {entry.name: entry.name for entry in declared} | dict(names)
        self._values = set(scope.values())
        self._read_initializers(model.graph, scope, "")
        self.tensors |= {scope[e.name]: held[e.name] for e in declared if e.name in held}
        self.inputs = [self._input(e) for e in declared if scope[e.name] not in self.tensors]
        self.outputs = self._read_nodes(_typed(model), scope, {})

    def dtype_of(self, name: str) -> torch.dtype:
        return DTYPES.get(self._types.get(name, 0), torch.float32)

    def holds_integers(self, name: str) -> bool:
        return not self.dtype_of(name).is_floating_point

    def _input(self, entry: onnx.ValueInfoProto) -> Input:
        described = entry.type.tensor_type
        if described.elem_type not in DTYPES:
            self.problems.append((f"the input {entry.name!r} is not a tensor of real numbers", ""))
        sizes = [d.dim_value if d.HasField("dim_value") else None for d in described.shape.dim]
        return Input(entry.name, sizes if described.HasField("shape") else None)

    def _tensor(self, tensor: TensorProto, where: str) -> torch.Tensor:
        if tensor.data_type in DTYPES:
            return to_torch(tensor)
        kind = TensorProto.DataType.Name(tensor.data_type).lower()
        self.problems.append((f"{kind} tensors are not supported", where))
        return torch.zeros(())

    def _read_initializers(self, graph: GraphProto, scope: dict[str, str], prefix: str) -> None:
        for tensor in graph.initializer:
            if prefix or tensor.name not in scope:
                scope[tensor.name] = unused_name(prefix + tensor.name, self._values)
            self.stored.add(name := scope[tensor.name])
            self.tensors[name], self._types[name] = self._tensor(tensor, name), tensor.data_type
        for sparse in graph.sparse_initializer:
            self.problems.append(("sparse tensors are not supported", sparse.values.name))

    def _read_nodes(
        self, graph: GraphProto, scope: dict[str, str], guards: dict[str, bool], prefix: str = ""
    ) -> list[str]:
        """Returns the graph's outputs. `scope` maps the file's names to ours."""
        described = [*graph.input, *graph.value_info, *graph.output]
        types = {entry.name: entry.type.tensor_type.elem_type for entry in described}
        self._types |= {scope[e.name]: types[e.name] for e in graph.input if e.name in scope}
        for node in graph.node:
            op, layer = operator_of(node), _layer_of(node)
            name = f"{layer}.{node.op_type}" if layer else node.name.lstrip("/") or node.op_type
            name = name.removeprefix(f"{ROOT}/")
            inputs = [scope.get(name, name) for name in node.input]
            attributes: dict[str, Any] = {
                a.name: self._tensor(a.t, layer or name) if a.type == a.TENSOR else setting_of(a)
                for a in node.attribute
            }
            if op == "If" and inputs:
                for key, taken in [("then_branch", True), ("else_branch", False)]:
                    branch, inner = attributes.pop(key, GraphProto()), dict(scope)
                    self._branches += 1
                    self._read_initializers(branch, inner, own := f"branch{self._branches}:")
                    inputs += self._read_nodes(branch, inner, guards | {inputs[0]: taken}, own)
            elif op == "CastLike" and self._types.get(inputs[-1]):
                op, attributes["to"] = "Cast", self._types[inputs.pop()]
            for output in filter(None, node.output):
                scope[output] = unused_name(prefix + output, self._values)
                self._types[scope[output]] = types.get(output, 0)
            outputs = [output and scope[output] for output in node.output]
            if op == "Constant" and (keys := sorted(_LITERALS.intersection(attributes))):
                dtype = torch.int64 if "int" in keys[0] else None
                self.tensors[outputs[0]] = torch.as_tensor(attributes[keys[0]], dtype=dtype)
                continue
            while inputs and not inputs[-1]:
                inputs.pop()
            integers = [self.holds_integers(name) for name in inputs]
            name = unused_name(name, self._step_names)
            self._add(Operation(name, layer, op, inputs, outputs, attributes, integers, guards))
        return [scope.get(entry.name, entry.name) for entry in graph.output]

    def _add(self, step: Operation) -> None:
        self.steps.append(step)
        result = step.outputs[0] if step.outputs else ""
        settings = finishing(step.op, step.attributes, self._types.get(result, 0))
        if settings and self.holds_integers(result):
            name = unused_name(f"{step.name}.Integer", self._step_names)
            step.outputs[0] = raw = f"{result}:unfinished"
            parts = "mpcpack::Integer", [raw], [result], settings
            self.steps.append(Operation(name, step.layer, *parts, guards=step.guards))
