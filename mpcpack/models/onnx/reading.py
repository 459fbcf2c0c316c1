"""Reads ONNX into a flat list of steps."""

import re
from ast import literal_eval
from bisect import bisect
from collections import ChainMap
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
        raise ValueError("it is kept in another file. Pass the model's path, not its bytes.")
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


class Reading:
    """An ONNX model's parts. Both branches of an If become steps, guarded by its condition."""

    def __init__(self, model: ModelProto) -> None:
        model = upgraded(model)
        self.opset = opset_of(model)
        self.steps: list[Operation] = []
        self.initializers: dict[str, torch.Tensor] = {}
        self.literals: dict[str, torch.Tensor] = {}  # from Constant nodes
        self.problems: list[Problem] = []
        self._types: dict[str, int] = {}
        self._names: set[str] = set()
        self._values: set[str] = set()
        self._branches = 0
        graph = model.graph
        self._read_initializers(graph, ChainMap())
        self.inputs = [self._input(e) for e in graph.input if e.name not in self.initializers]
        self._values.update(entry.name for entry in graph.input)
        scope: ChainMap[str, str] = ChainMap()
        self._read_nodes(self._typed(model), scope, {})
        self.outputs = [scope.get(entry.name, entry.name) for entry in graph.output]

    def dtype_of(self, name: str) -> torch.dtype:
        return DTYPES.get(self._types.get(name, 0), torch.float32)

    def holds_integers(self, name: str) -> bool:
        return not self.dtype_of(name).is_floating_point

    def _typed(self, model: ModelProto) -> GraphProto:
        """Infers every value's type, without the weights, which may be too large to pass around."""
        graph = model.graph
        declared = {entry.name for entry in graph.input}
        stored = [
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            for tensor in graph.initializer
            if tensor.name not in declared
        ]
        light = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        for part in ("node", "input", "output", "value_info"):
            getattr(light.graph, part).extend(getattr(graph, part))
        light.graph.input.extend(stored)
        try:
            return onnx.shape_inference.infer_shapes(light).graph
        except ONNX_ERRORS:  # a malformed node; it is reported with the others
            return light.graph

    def _input(self, entry: onnx.ValueInfoProto) -> Input:
        described = entry.type.tensor_type
        if described.elem_type not in DTYPES:
            self.problems.append((f"the input {entry.name!r} is not a tensor of real numbers", ""))
        sizes = [d.dim_value if d.HasField("dim_value") else None for d in described.shape.dim]
        return Input(entry.name, sizes if described.HasField("shape") else None)

    def _tensor(self, tensor: TensorProto, where: str) -> torch.Tensor:
        if tensor.data_type not in DTYPES:
            kind = TensorProto.DataType.Name(tensor.data_type).lower()
            self.problems.append((f"{kind} tensors are not supported", where))
            return torch.zeros(())
        try:
            return to_torch(tensor)
        except ValueError as error:
            raise ConversionError(f"Cannot read the ONNX tensor {where!r}: {error}") from error

    def _attribute(self, attribute: AttributeProto, where: str) -> Any:
        is_tensor = attribute.type == AttributeProto.TENSOR
        return self._tensor(attribute.t, where) if is_tensor else setting_of(attribute)

    def _read_initializers(self, graph: GraphProto, scope: ChainMap[str, str]) -> None:
        for tensor in graph.initializer:
            name = scope.get(tensor.name, tensor.name)
            self.initializers[name] = self._tensor(tensor, name)
            self._types[name] = tensor.data_type
            self._values.add(name)
        for sparse in graph.sparse_initializer:
            self.problems.append(("sparse tensors are not supported", sparse.values.name))

    def _read_branch(
        self, graph: GraphProto, outer: ChainMap[str, str], guards: dict[str, bool]
    ) -> list[str]:
        self._branches += 1
        own = [
            *(t.name for t in graph.initializer),
            *(n for node in graph.node for n in node.output),
        ]
        scope = outer.new_child({name: f"branch{self._branches}:{name}" for name in own if name})
        self._read_initializers(graph, scope)
        self._read_nodes(graph, scope, guards)
        return [scope.get(entry.name, entry.name) for entry in graph.output]

    def _read_nodes(
        self, graph: GraphProto, scope: ChainMap[str, str], guards: dict[str, bool]
    ) -> None:
        for entry in [*graph.input, *graph.value_info, *graph.output]:
            self._types[scope.get(entry.name, entry.name)] = entry.type.tensor_type.elem_type
        for node in graph.node:
            op = operator_of(node)
            layer = _layer_of(node)
            name = f"{layer}.{node.op_type}" if layer else node.name.lstrip("/") or node.op_type
            name = name.removeprefix(f"{ROOT}/")
            inputs = [scope.get(name, name) for name in node.input]
            attributes = {a.name: self._attribute(a, layer or name) for a in node.attribute}
            if op == "If" and inputs:
                for key, taken in [("then_branch", True), ("else_branch", False)]:
                    branch = attributes.pop(key, GraphProto())
                    inputs += self._read_branch(branch, scope, guards | {inputs[0]: taken})
            elif op == "CastLike" and self._types.get(inputs[-1]):
                op, attributes["to"] = "Cast", self._types[inputs.pop()]
            outputs = [output and self._define(output, scope) for output in node.output]
            if op == "Constant" and self._read_literal(outputs[0], attributes):
                continue
            while inputs and not inputs[-1]:
                inputs.pop()
            integers = [self.holds_integers(name) for name in inputs]
            name = unused_name(name, self._names)
            self._add(Operation(name, layer, op, inputs, outputs, attributes, integers, guards))

    def _define(self, name: str, scope: ChainMap[str, str]) -> str:
        """Old exporters reuse a name for an operation in place. Each value gets its own."""
        known = scope.get(name, name)
        scope[name] = fresh = unused_name(known, self._values)
        self._types.setdefault(fresh, self._types.get(known, 0))
        return fresh

    def _add(self, step: Operation) -> None:
        self.steps.append(step)
        result = step.outputs[0] if step.outputs else ""
        if not self.holds_integers(result):
            return
        if settings := finishing(step.op, step.attributes, self._types[result]):
            name, raw = unused_name(f"{step.name}.Integer", self._names), f"{result}:unfinished"
            step.outputs[0] = raw
            self.steps.append(
                Operation(
                    name, step.layer, "mpcpack::Integer", [raw], [result], settings, [], step.guards
                )
            )

    def _read_literal(self, name: str, attributes: dict[str, Any]) -> bool:
        for key, value in attributes.items():
            if key in ("value", "value_float", "value_floats", "value_int", "value_ints"):
                dtype = torch.int64 if "int" in key else None
                self.literals[name] = torch.as_tensor(value, dtype=dtype)
                return True
        return False
