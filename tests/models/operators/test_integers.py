"""Operators on integers, against onnxruntime where it has the type, or else Python's integers."""

import crypten
import numpy as np
import onnx.parser
import onnxruntime
import pytest
import torch

from mpcpack import convert, pack_model, unpack_model

ROWS = [[1, 2, 2], [-1, -2, -2], [3, 4, 0], [7, 7, 7], [-9, 4, 1], [300, 400, 1200]]
POSITIVE = [[1, 2, 2], [5, 0, 0], [30, 1, 9]]
BASES = [2, -2, 1, -1, -1, 0, 0, 3, -7, 5, -1, 0]
EXPONENTS = [-1, -1, -3, -3, -2, 0, 5, 13, 5, 0, 65, 64]
ROW_WISE = "<axes=[1], keepdims=0> (a)"

# The graph's body, then its inputs.
CASES = [
    *((f"y = Reduce{kind} {ROW_WISE}", ROWS) for kind in ("Mean", "L1", "L2", "SumSquare")),
    *((f"y = Reduce{kind} {ROW_WISE}", POSITIVE) for kind in ("LogSum", "LogSumExp", "Prod")),
    ("y = Pow(a, b)", BASES, EXPONENTS),
    (f"e = Constant <value_ints={EXPONENTS}> () y = Pow(a, e)", BASES),
    ("x = Constant <value=int32[2] {2, -3}> () y = Pow(x, a)", [[-1], [0], [9]]),
    ("e = Constant <value_int=3> () y = Pow(a, e)", [-1000, 7]),
    ("e = Constant <value_float=0.5> () y = Pow(a, e)", [0, 2, 4, 8, 9, 99, 100]),
    ("p = MatMul(a, b) y = Div(p, b)", [[2, 0], [0, 3]], [[7, -3], [5, 11]]),
    (
        's = Constant <value_floats=[1.0, 2.0]> () y = Resize <mode="linear"> (a, "", s)',
        [[0, 3, 10, 5]],
    ),
]


def parse(body, count=1, given="int32", result="int32"):
    inputs = ", ".join(f"{given}[] {name}" for name in "ab"[:count])
    header = '<ir_version: 8, opset_import: ["": 17]>'
    return onnx.parser.parse_model(f"{header} m ({inputs}) => ({result}[] y) {{ {body} }}")


@pytest.fixture(scope="module")
def cases():
    found = []
    for body, *values in CASES:
        model, inputs = parse(body, len(values)), [np.int32(each) for each in values]
        session = onnxruntime.InferenceSession(model.SerializeToString())
        (expected,) = session.run(None, dict(zip("ab", inputs, strict=False)))
        found.append((body, pack_model(model), list(map(torch.tensor, inputs)), expected.tolist()))
    return found


def test_public_integers_agree_with_onnxruntime(cases):
    for body, packed, inputs, expected in cases:
        assert unpack_model(packed)(*inputs).tolist() == expected, body


@pytest.mark.parametrize("world_size", [2, 3])
def test_secret_integers_agree_with_onnxruntime(cases, warm, world_size):
    def run():
        for body, packed, inputs, expected in cases:
            output = unpack_model(packed).encrypt()(*map(crypten.cryptensor, inputs))
            assert output.get_plain_text().tolist() == expected, body

    warm(world_size, seed=0, transport="shm").run(run)


@pytest.mark.parametrize(
    ("body", "result", "values", "expected"),
    [
        ("y = Cast <to=4> (a)", "uint16", [-1, 65536 + 7], [65535, 7]),
        ("y = Cast <to=12> (a)", "uint32", [-1], [2**32 - 1]),
        ("u = Cast <to=4> (a) y = Mul(u, u)", "uint16", [300], [90000 % 2**16]),
        ("u = Cast <to=12> (a) t = Add(u, u) y = Sub(u, t)", "uint32", [1], [2**32 - 1]),
        ("y = ArgMin(a)", "int64", [2**60 + 1, 2**60], [1]),
        ("y = ArgMin(a)", "int64", [0, -(2**63)], [1]),
        ("y = ReduceMean(a)", "int64", [2**40 + 1, 2**40 + 4], [2**40 + 2]),
        ("y = ReduceL2(a)", "int64", [2**25 + 1, 0], [2**25 + 1]),
    ],
)
def test_public_integers_keep_every_bit_and_wrap_at_their_width(body, result, values, expected):
    model = convert(parse(body, given="int64", result=result))
    assert model(torch.tensor(values)).tolist() == expected


def test_the_upper_half_of_uint64_is_refused():
    model = convert(parse("y = Cast <to=13> (a)", given="int64", result="uint64"))
    with pytest.raises(ValueError, match="uint64"):
        model(torch.tensor([-1]))
    with pytest.raises(ValueError, match="uint64"):
        model(torch.tensor([2**63], dtype=torch.uint64))


@pytest.mark.parametrize("kind", ["uint16", "uint32", "uint64"])
def test_inputs_may_have_the_unsigned_types_that_torch_cannot_compute_in(kind):
    model = convert(parse("s = Add(a, b) y = Div(s, b)", 2, kind, kind))
    a, b = (torch.from_numpy(np.array(values, kind)) for values in ([7, 65535], [2, 1]))
    assert model(a, b).tolist() == [4, 0 if kind == "uint16" else 65536]
