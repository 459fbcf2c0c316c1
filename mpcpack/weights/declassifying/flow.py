"""Joins a model's graphs, subgraphs and function calls into one network of values."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from mpcpack.errors import PackError
from mpcpack.weights.declassifying import operators
from mpcpack.weights.declassifying.operators import Role

_LISTS = (AttributeProto.FLOATS, AttributeProto.INTS, AttributeProto.STRINGS)
_DATA = (AttributeProto.FLOATS, AttributeProto.STRING)


@dataclass(eq=False)
class Value:
    edges: list["Edge"] = field(default_factory=list)
    follows_inputs: bool = False
    is_integer_product: bool = False


@dataclass(frozen=True)
class Edge:
    """One use of a value. `beside` holds the values that it is combined with there."""

    role: Role
    label: str
    outputs: Sequence[Value] = ()
    beside: Sequence[Value] = ()
    cast_to: int | None = None


@dataclass(eq=False)
class Stored:
    """A tensor, sparse tensor or attribute in the file, and the values that it gives rise to."""

    name: str
    message: Any
    values: list[Value] = field(default_factory=list)


_Scope = ChainMap[str, Value]
_Attributes = dict[str, AttributeProto]


class Flow:
    """A function's body is added once for each call, so that calls do not blur together.

    Inputs of the main graph that are named in `weight_inputs` count as stored tensors.
    """

    def __init__(self, model: ModelProto, weight_inputs: Iterable[str] = ()) -> None:
        self.stored: dict[int, Stored] = {}  # by the message's id; Stored keeps it alive
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._calls: list[FunctionProto] = []
        self._called: set[int] = set()
        self._sources: list[Value] = []
        self._products: list[Value] = []
        self.weight_inputs = {name: Value() for name in weight_inputs}

        initialized = {tensor.name for tensor in model.graph.initializer}
        initialized |= {tensor.values.name for tensor in model.graph.sparse_initializer}
        inputs = [
            self.weight_inputs.get(each.name)
            or (Value() if each.name in initialized else self._source())
            for each in model.graph.input
        ]
        for output in self._graph(model.graph, ChainMap(self.weight_inputs), {}, inputs):
            output.edges.append(Edge(Role.OPERAND, "an output"))
        for function in self._functions.values():
            if id(function) not in self._called:
                self._function(function, {}, [self._source() for _ in function.input])

        for value in _downstream(self._sources, set(Role) - {Role.IGNORED}):
            value.follows_inputs = True
        for value in _downstream(self._products, {Role.MOVED}):
            value.is_integer_product = True

    def _source(self) -> Value:
        self._sources.append(Value())
        return self._sources[-1]

    def _store(self, name: str, message: Any) -> Value:
        if isinstance(message, AttributeProto) and message.type == AttributeProto.TENSOR:
            message = message.t
        elif isinstance(message, AttributeProto) and message.type == AttributeProto.SPARSE_TENSOR:
            message = message.sparse_tensor
        stored = self.stored.setdefault(id(message), Stored(name, message))
        stored.values.append(Value())
        return stored.values[-1]

    def _graph(
        self, graph: GraphProto, outer: _Scope, attributes: _Attributes, inputs: Sequence[Value]
    ) -> list[Value]:
        scope = outer.new_child({e.name: v for e, v in zip(graph.input, inputs, strict=False)})
        for tensor in graph.initializer:
            scope[tensor.name] = self._store(tensor.name, tensor)
        for sparse in graph.sparse_initializer:
            scope[sparse.values.name] = self._store(sparse.values.name, sparse)
        self._nodes(graph.node, scope, attributes)
        return [scope.get(each.name) or Value() for each in graph.output]

    def _function(
        self, function: FunctionProto, given: _Attributes, inputs: Sequence[Value]
    ) -> list[Value]:
        if any(function is caller for caller in self._calls):
            raise PackError(f"The function {function.name!r} calls itself, which ONNX forbids.")
        self._calls.append(function)
        self._called.add(id(function))
        defaults = {each.name: each for each in function.attribute_proto}
        for attribute in (*defaults.values(), *given.values()):
            if attribute.type in (AttributeProto.FLOAT, AttributeProto.FLOATS):
                self._store(f"{function.name}.{attribute.name}", attribute)
        scope = ChainMap(dict(zip(function.input, inputs, strict=False)))
        self._nodes(function.node, scope, defaults | given)
        self._calls.pop()
        return [scope.get(name) or Value() for name in function.output]

    def _nodes(self, nodes: Sequence[NodeProto], scope: _Scope, outer: _Attributes) -> None:
        # Naming every output first makes the order of the nodes irrelevant.
        scope.update({name: Value() for node in nodes for name in node.output if name})
        for node in nodes:
            inputs = [scope.get(name) or Value() for name in node.input]
            outputs = [scope.get(name) or Value() for name in node.output]
            attributes = {
                each.name: outer[each.ref_attr_name] if each.ref_attr_name else each
                for each in node.attribute
                if not each.ref_attr_name or each.ref_attr_name in outer
            }
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                _move(self._function(function, attributes, inputs), outputs)
                continue
            known = _is_known(node)
            if known and node.op_type == "Constant":
                for attribute in attributes.values():
                    _move([self._store("".join(node.output), attribute)], outputs)
                continue
            for name, attribute in attributes.items():
                self._attribute(node, name, attribute, known)
            graphs = [graph for each in attributes.values() for graph in _graphs(each)]
            if known and graphs and node.op_type in ("If", "Loop", "Scan", "SequenceMap"):
                for graph in graphs:
                    arguments = [Value() for _ in graph.input]
                    results = self._graph(graph, scope, outer, arguments)
                    _join_body(node.op_type, attributes, inputs, outputs, arguments, results)
                continue
            for graph in graphs:
                self._graph(graph, scope, outer, [self._source() for _ in graph.input])
            _join_operator(node.op_type, known, attributes, inputs, outputs)
            if node.op_type in operators.INTEGER_PRODUCTS:
                self._products += outputs

    def _attribute(self, node: NodeProto, name: str, message: AttributeProto, known: bool) -> None:
        holds_tensor = message.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR)
        is_classical = node.domain == "ai.onnx.ml" or node.op_type == "TfIdfVectorizer"
        is_listed = message.type in _LISTS and (is_classical or not known)
        if is_classical and name.removesuffix("_as_tensor") in operators.LEARNED_ATTRIBUTES:
            edge = Edge(Role.WEIGHT, node.op_type)
        elif not known and (holds_tensor or message.type in _DATA):
            edge = Edge(Role.UNKNOWN, node.op_type)
        elif holds_tensor and not name.startswith(("keys", "membership", "nodes_modes")):
            edge = Edge(Role.SETTING, node.op_type)
        elif holds_tensor or id(message) in self.stored or is_listed:
            edge = Edge(Role.STRUCTURE, f"attribute of {node.op_type}")
        else:
            return
        owner = node.name or next(iter(node.output), node.op_type)
        self._store(f"{owner}.{name}", message).edges.append(edge)


def _is_known(node: NodeProto) -> bool:
    if node.domain in operators.FOREIGN_OPERATORS:
        return node.op_type in operators.FOREIGN_OPERATORS[node.domain]
    return onnx.defs.has(node.op_type, "" if node.domain == "ai.onnx" else node.domain)


def _graphs(attribute: AttributeProto) -> Sequence[GraphProto]:
    return [attribute.g] if attribute.HasField("g") else attribute.graphs


def _move(sources: Sequence[Value], targets: Sequence[Value]) -> None:
    for source, target in zip(sources, targets, strict=False):
        source.edges.append(Edge(Role.MOVED, "", [target]))


def _join_operator(
    operator: str, known: bool, attributes: _Attributes, inputs: list[Value], outputs: list[Value]
) -> None:
    roles = [
        operators.role_of(operator, i) if known else (Role.UNKNOWN, operator)
        for i in range(len(inputs))
    ]
    by_role = defaultdict(list)
    for value, (role, _) in zip(inputs, roles, strict=True):
        by_role[role].append(value)
    cast_to = attributes["to"].i if operator == "Cast" and "to" in attributes else None
    for value, (role, label) in zip(inputs, roles, strict=True):
        beside = [other for other in by_role[role] if other is not value]
        value.edges.append(Edge(role, label, outputs, beside, cast_to))


def _join_body(
    operator: str,
    attributes: _Attributes,
    inputs: list[Value],
    outputs: list[Value],
    arguments: list[Value],
    results: list[Value],
) -> None:
    conditions, carried = [], 0
    if operator == "If":
        conditions = inputs
    elif operator == "Loop":
        conditions = inputs[:2] + results[:1]
        inputs, arguments, results = inputs[2:], arguments[2:], results[1:]
        carried = len(inputs)
    elif operator == "Scan" and "num_scan_inputs" in attributes:
        inputs = inputs[-len(arguments) :]  # opset 8 puts the sequence lengths first
        carried = len(inputs) - attributes["num_scan_inputs"].i
    for value in conditions:
        value.edges.append(Edge(Role.CONDITION, f"condition of {operator}"))
    _move(inputs, arguments)
    _move(inputs[:carried], outputs)
    _move(results[:carried], arguments)
    _move(results, outputs)


def _downstream(starts: Iterable[Value], through: set[Role]) -> set[Value]:
    reached, waiting = set(starts), list(starts)
    while waiting:
        for edge in waiting.pop().edges:
            if edge.role in through:
                waiting += [value for value in edge.outputs if value not in reached]
                reached.update(edge.outputs)
    return reached
