"""Follows a stored tensor through the network to find what it is used as."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnx import TensorProto

from mpcpack.weights.declassifying.flow import Edge, Value
from mpcpack.weights.declassifying.operators import CHOICES, LOOKUPS, Role

STRUCTURAL = (Role.STRUCTURE, Role.CONDITION)
_WEIGHT_ROLES = (Role.WEIGHT, Role.VARIANCE, Role.ZERO_POINT)


class Use(NamedTuple):
    role: Role
    label: str
    direct: bool = True  # whether the tensor's own numbers arrive there


class _Trace(NamedTuple):
    value: Value
    is_float: bool
    direct: bool = True
    compared: bool = False


def find_uses(values: Iterable[Value], *, is_float: bool, codes: bool = True) -> list[Use]:
    """The uses, nearest first.

    A float is followed until it meets the model's inputs: a bias does not become an index because
    an ArgMax comes later. An integer is followed further, as in `ids + offset`.
    """
    traces = [_Trace(value, is_float) for value in values]
    seen = set(traces)
    uses: dict[Use, None] = {}
    for trace in traces:
        for edge in trace.value.edges:
            for found in _follow(trace, edge, codes):
                if isinstance(found, Use):
                    uses[found] = None
                elif found not in seen:
                    seen.add(found)
                    traces.append(found)
    return list(uses)


def _role_in_context(edge: Edge, *, float_meets_inputs: bool) -> Role:
    if edge.cast_to == TensorProto.BOOL:
        return Role.COMPARED
    if edge.label == "Add" and any(value.is_integer_product for value in edge.beside):
        return Role.WEIGHT  # a quantized bias
    if edge.role is Role.MOVED:
        if edge.label == "Where" or any(value.follows_inputs for value in edge.beside):
            return Role.OPERAND
        if edge.label in LOOKUPS and float_meets_inputs:
            return Role.WEIGHT  # an embedding
    return edge.role


def _chooses_a_weight(edge: Edge) -> bool:
    roles = {use.role for use in find_uses(edge.outputs, is_float=True, codes=False)}
    return bool(roles & {Role.WEIGHT, Role.INGREDIENT} and not roles & set(STRUCTURAL))


def _follow(trace: _Trace, edge: Edge, codes: bool) -> Iterator[Use | _Trace]:
    meets_inputs = any(value.follows_inputs for value in edge.outputs)
    role = _role_in_context(edge, float_meets_inputs=trace.is_float and meets_inputs)

    def onwards(**changes: bool) -> Iterator[_Trace]:
        return (trace._replace(value=value, **changes) for value in edge.outputs)

    if role is Role.IGNORED:
        return
    is_table = edge.label in LOOKUPS and meets_inputs
    is_layer = role is Role.WEIGHT or is_table or edge.label == "DequantizeLinear"
    if is_layer and not trace.value.follows_inputs:
        yield Use(Role.INGREDIENT, edge.label, direct=False)
    if trace.compared:
        # Only the outcome of a comparison is left, and any outcome will do, except in a loop.
        if role is Role.CONDITION:
            yield Use(role, edge.label, direct=False)
        elif not meets_inputs:
            yield from onwards()
    elif codes and edge.label in CHOICES and not meets_inputs and _chooses_a_weight(edge):
        yield Use(Role.CODE, edge.label, trace.direct)
    elif role in (*STRUCTURAL, Role.UNKNOWN):
        yield Use(role, edge.label, trace.direct)
    elif role in _WEIGHT_ROLES:
        yield Use(role if trace.direct else Role.OPERAND, edge.label, trace.direct)
    elif role is Role.MOVED:
        if edge.label == "DequantizeLinear":
            yield Use(Role.WEIGHT if trace.direct else Role.OPERAND, edge.label, trace.direct)
        elif edge.cast_to is not None:
            yield from onwards(is_float="INT" not in TensorProto.DataType.Name(edge.cast_to))
        else:
            yield from onwards()
    else:
        is_setting = role in (Role.SETTING, Role.COMPARED)
        if trace.direct:
            yield Use(Role.SETTING if is_setting else Role.OPERAND, edge.label)
        if not (meets_inputs and (trace.is_float or role is Role.COMPARED)):
            yield from onwards(direct=False, compared=role is Role.COMPARED)
