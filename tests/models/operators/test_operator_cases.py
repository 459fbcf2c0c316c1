"""The single-operator cases that the onnx package ships, for every operator that is claimed."""

import re
import warnings
from collections import defaultdict
from pathlib import Path

import crypten
import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases

from mpcpack import ConversionError, convert
from mpcpack.models.operators.registry import OPERATORS

CLAIMED = sorted({name for name in OPERATORS if "::" not in name} | {"Constant"})
# Cases in types that docs/operators.md says are refused.
OTHER_TYPES = re.compile(r"FLOAT8|FLOAT4|INT4|INT2|string|identity_(opt|sequence)")
# A secret is never infinite, and does not know that it is a boolean.
PLAINTEXT_ONLY = {"test_reduce_max_empty_set_bool"}


def to_tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in to_tensors(item)]
    is_proto = isinstance(value, onnx.TensorProto)
    array = onnx.numpy_helper.to_array(value) if is_proto else np.array(value)
    if array.dtype.name in ("uint16", "uint32", "uint64"):
        array = array.astype(np.int64)
    if array.dtype.name == "bfloat16":
        return [torch.tensor(array.astype(np.float32)).bfloat16()]
    return [torch.tensor(array)]


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # their reference code divides by zero on purpose
        shipped = collect_testcases(None)
    if onnx.__version__.startswith("1.19."):  # onnx has since changed what these cases expect
        changed = "pad_is_1_ceil_mode_is_True", "test_l2normalization_axis_0"
        changed += tuple(f"downsample_scales_{way}_align_corners" for way in ("linear", "cubic"))
        shipped = [case for case in shipped if not case.name.endswith(changed)]
    by_operator = defaultdict(list)
    for case in shipped:
        operators = {node.op_type for node in case.model.graph.node}
        if "_expanded" not in case.name and operators <= set(CLAIMED) and "if_opt" not in case.name:
            for name in operators:
                by_operator[name].append(case)
    return by_operator


def supported(cases):
    return [case for case in cases if not OTHER_TYPES.search(case.name)]


def assert_matches(outputs, case, rtol, atol):
    for actual, expected in zip(outputs, to_tensors(case.data_sets[0][1]), strict=True):
        own = torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
        torch.testing.assert_close(
            actual.double(),
            expected.double(),
            rtol=max(rtol, own),
            atol=atol,
            equal_nan=True,
            msg=lambda text: f"{case.name}: {text}",
        )


def test_the_docs_list_exactly_the_claimed_operators(cases):
    page = (Path(__file__).parents[3] / "docs" / "operators.md").read_text()
    table = page.split("## Supported operators")[1].split("\n## ")[0]
    assert sorted(re.findall(r"`([A-Z]\w*)`", table)) == CLAIMED
    untested = {"ConcatFromSequence", "SequenceAt", "SequenceConstruct"}  # onnx ships none alone
    assert {name for name in CLAIMED if not supported(cases[name])} == untested


def test_sequences_are_built_read_and_joined(encrypted):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        m (float[2] a, float[2] b) => (float[2] last, float[2,2] both) <int64 end = {-1}> {
            items = SequenceConstruct(a, b)
            last = SequenceAt(items, end)
            both = ConcatFromSequence <axis = 1, new_axis = 1> (items)
        }""")
    last, both = encrypted(convert(model), torch.tensor([1, 2]), torch.tensor([3, 4]))
    assert (last.tolist(), both.tolist()) == ([3, 4], [[1, 3], [2, 4]])


def test_every_case_passes_in_plaintext_or_is_refused_for_its_type(cases, flatten):
    for case in {case.name: case for name in CLAIMED for case in cases[name]}.values():
        if OTHER_TYPES.search(case.name):
            with pytest.raises(ConversionError):
                convert(case.model)
        else:
            outputs = convert(case.model)(*to_tensors(case.data_sets[0][0]))
            assert_matches(flatten(outputs), case, case.rtol, atol=1e-5)


def finite(cases):
    def is_finite(case):
        return all(tensor.isfinite().all() for tensor in to_tensors(case.data_sets[0]))

    return [c for c in supported(cases) if is_finite(c) and c.name not in PLAINTEXT_ONLY]


def check_encrypted(parties, case, flatten):
    def run(model, inputs):
        public = {
            name
            for step in model.program.steps
            for position, name in enumerate(step.inputs)
            if OPERATORS[step.op].public_input(position)
        }
        named = zip(model.input_names, inputs, strict=True)
        shared = [x if name in public else crypten.cryptensor(x.double()) for name, x in named]
        return [output.get_plain_text() for output in flatten(model.encrypt()(*shared))]

    outputs = parties.run(run, convert(case.model), to_tensors(case.data_sets[0][0]))[0]
    assert_matches(outputs, case, rtol=5e-3, atol=5e-3)


def test_one_case_of_each_operator_passes_encrypted(cases, parties2, flatten):
    for name in CLAIMED:
        for case in sorted(finite(cases[name]), key=lambda case: len(case.name))[:1]:
            check_encrypted(parties2, case, flatten)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "world_size"), [("native", 2), ("crypten", 3)])
def test_every_finite_case_passes_encrypted(cases, warm, flatten, world_size, engine):
    for case in {case.name: case for name in CLAIMED for case in finite(cases[name])}.values():
        parties = warm(world_size, seed=0, transport="shm", engine=engine)
        check_encrypted(parties, case, flatten)
