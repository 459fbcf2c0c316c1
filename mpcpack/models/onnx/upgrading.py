"""Brings an old ONNX model up to date, and mends what onnx's version converter gets wrong."""

import re
from functools import cache

import onnx
import onnx.inliner
from onnx import ModelProto, NodeProto, helper

from mpcpack.errors import ConversionError
from mpcpack.models.onnx.files import nodes_in
from mpcpack.models.operators.registry import OPERATORS
from mpcpack.models.program import refusal

ONNX_DOMAINS = ("", "ai.onnx")
ONNX_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
    IndexError,
    RuntimeError,
    ValueError,
)
_OLDEST_OPSET = 13
_MOST_NODES = 200_000
_EXPORT_AGAIN = f"Export it again at opset {_OLDEST_OPSET} or later."
_REWRITTEN = ("Constant", "If", "Scatter", "Upsample")  # they become other steps, or none
_ASSERTION = re.compile(r".*Assertion `.*?` failed\W*", re.DOTALL)


def opset_of(model: ModelProto) -> int:
    return max((e.version for e in model.opset_import if e.domain in ONNX_DOMAINS), default=0)


def _nodes(model: ModelProto) -> list[NodeProto]:
    return [node for node in nodes_in(model.graph, *model.functions) if node.domain in ONNX_DOMAINS]


def upgraded(model: ModelProto) -> ModelProto:
    """The model with no local functions, at an opset that the operators implement."""
    if model.ir_version in (1, 2):
        raise ConversionError(
            f"This ONNX file is too old: it has IR version {model.ir_version}, from before ONNX "
            f"1.0 gave operators versions. {_EXPORT_AGAIN}"
        )
    opset = opset_of(model)
    if model.functions:
        _refuse_endless_inlining(model)
    try:
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
            opset = opset_of(model)
        if 0 < opset < _OLDEST_OPSET:
            model = _converted(model, opset)
    except ONNX_ERRORS as error:
        if problems := [
            (f"{node.op_type}: the operator is not supported at opset {opset}", node.name)
            for node in _nodes(model)
            if not _is_supported(node.op_type, opset)
        ]:
            raise refusal(problems) from error
        reason = _ASSERTION.sub("", str(error)).strip()
        raise ConversionError(
            f"Cannot bring this opset {opset} model up to date: {reason}\n{_EXPORT_AGAIN}"
        ) from error
    if opset <= 0 and _nodes(model):
        raise ConversionError(
            "The ONNX model does not say which opset it uses, so it may be cut short. "
            "Fetch or export it again."
        )
    return model


def _refuse_endless_inlining(model: ModelProto) -> None:
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    @cache
    def size_of(call: tuple[str, str, str] | None) -> int:
        nodes = nodes_in(functions[call] if call else model.graph)
        calls = [(node.domain, node.op_type, node.overload) for node in nodes]
        return len(calls) + sum(size_of(each) for each in calls if each in functions)

    try:
        is_endless = size_of(None) > _MOST_NODES
    except RecursionError:
        is_endless = True
    if is_endless:
        raise ConversionError(
            f"The model's local functions call themselves, or unfold to over {_MOST_NODES:,} nodes."
        )


def _is_supported(op: str, opset: int) -> bool:
    if (op not in OPERATORS and op not in _REWRITTEN) or not onnx.defs.has(op, opset):
        return False
    return not onnx.defs.get_schema(op, opset).deprecated


def _converted(original: ModelProto, opset: int) -> ModelProto:
    model = ModelProto()
    model.CopyFrom(original)
    model.ir_version = max(model.ir_version, 4)  # from then on an initializer need not be an input
    if opset < 7:
        model = _with_trailing_broadcasts(model)
    for node in _nodes(model):
        for attribute in node.attribute:
            if attribute.s == b"bilinear" and node.op_type == "Upsample":
                attribute.s = b"linear"
            elif attribute.s == b"tf_half_pixel_for_nn":  # the converter stops at this name
                attribute.s = b"half_pixel_for_nn"
    model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    for node in _nodes(model):
        if node.op_type == "Resize" and opset < 11:
            _set(node, coordinate_transformation_mode="asymmetric", nearest_mode="by_direction")
    return model


def _set(node: NodeProto, **settings: str | None) -> None:
    """None removes an attribute."""
    for attribute in [entry for entry in node.attribute if entry.name in settings]:
        node.attribute.remove(attribute)
    node.attribute.extend(helper.make_attribute(*pair) for pair in settings.items() if pair[1])


def _with_trailing_broadcasts(model: ModelProto) -> ModelProto:
    """Before opset 7, a second operand lined up with an `axis`, and PRelu's slope with axis 1."""
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer} | {
        entry.name: len(entry.type.tensor_type.shape.dim)
        for entry in [*graph.input, *graph.value_info, *graph.output]
        if entry.type.tensor_type.HasField("shape")
    }
    for position, node in reversed(list(enumerate(graph.node))):
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type == "PRelu" and ranks.get(node.input[1]) == 1:
            settings = {"broadcast": 1, "axis": 1}
        if not (settings.get("broadcast") and "axis" in settings):
            continue
        if not ranks.keys() >= set(node.input):
            raise ValueError(f"{node.op_type} broadcasts along an axis of an unknown shape.")
        first, second = (ranks[name] for name in node.input)
        _set(node, axis=None)
        if axes := list(range(second, first - settings["axis"] % max(first, 1))):
            operand, node.input[1] = node.input[1], f"{node.output[0]}:lined_up"
            lining_up = helper.make_node("Unsqueeze", [operand], node.input[1:], axes=axes)
            graph.node.insert(position, lining_up)
    return model
