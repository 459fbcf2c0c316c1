import numpy as np
import pytest

from mpcpack.numerics import DualArray, Quantizer, compile_circuit

DRAWS = np.random.RandomState(3)
X, Y = DRAWS.uniform(1, 3, (2, 4)), DRAWS.uniform(-20, 5, (2, 4))
WEIGHT, BIAS = DRAWS.randn(4, 3), DRAWS.randn(3)

OPERATIONS = {
    "add": (lambda x, y: x.add(y, "k"), X + Y),
    "add a number": (lambda x, y: x.add(0.25, "k"), X + 0.25),
    "sub": (lambda x, y: x.sub(y, "k"), X - Y),
    "add to a product": (lambda x, y: x.mul(x, "m").add(y, "k"), X * X + Y),
    "sub on one scale": (lambda x, y: x.sub(x.max("m"), "k", requant=False), X - X.max()),
    "mul": (lambda x, y: x.mul(y, "k"), X * Y),
    "matmul": (lambda x, y: x.matmul(y.transpose((1, 0), "t"), "k"), X @ Y.T),
    "linear": (lambda x, y: y.linear(DualArray(WEIGHT), DualArray(BIAS), "k"), Y @ WEIGHT + BIAS),
    "linear without bias": (lambda x, y: y.linear(WEIGHT, None, "k"), Y @ WEIGHT),
    "requant": (lambda x, y: x.mul(y, "m").requant("k"), X * Y),
    "truediv": (lambda x, y: y.truediv(-3, "k"), Y / -3),
    "truediv by a secret": (lambda x, y: y.truediv(x, "k"), Y / X),
    "rtruediv": (lambda x, y: x.rtruediv(2, "k"), 2 / X),
    "exp": (lambda x, y: x.exp("k"), np.exp(X)),
    "sqrt": (lambda x, y: x.sqrt("k"), np.sqrt(X)),
    "sum": (lambda x, y: y.sum("k", axis=1, keepdims=True), Y.sum(1, keepdims=True)),
    "max": (lambda x, y: y.max("k", axis=0), Y.max(0)),
    "reshape": (lambda x, y: y.reshape((4, 2), "k"), Y.reshape(4, 2)),
    "expand_dims": (lambda x, y: y.expand_dims("k", axis=1), Y[:, None]),
    "slice_array": (lambda x, y: y.slice_array([[3], [0]], "k", axis=1), Y[:, [3, 0]]),
    "enc_split": (lambda x, y: y.enc_split(2, 1, "k")[1], Y[:, 2:]),
}


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_follow_numpy_and_repeat_on_integers_alone(name, is_symmetric):
    operation, expected = OPERATIONS[name]
    quantizer = Quantizer(8)
    x = DualArray(X, quantizer=quantizer).quantize("x", is_symmetric)
    y = DualArray(Y, quantizer=quantizer).quantize("y", is_symmetric)
    result = operation(x, y).quantize("out")
    for floats in (result.float_array, result.dequantize("out").float_array):
        assert floats.shape == expected.shape
        np.testing.assert_allclose(floats, expected, atol=0.02 * np.abs(expected).max())

    def on_integers(*integers):
        arrays = [DualArray(int_array=array, quantizer=quantizer) for array in integers]
        return operation(*arrays).quantize("out").int_array

    integers = x.int_array, y.int_array
    np.testing.assert_equal(on_integers(*integers), result.int_array)
    circuit = compile_circuit(on_integers, [integers])
    np.testing.assert_equal(circuit.simulate(*integers), result.int_array)


def test_reference_function_meets_its_figures(reference):
    case = reference(8)
    assert case.quantizer.scale_dict["input"] == (0.012434746578798358, 0)
    for x, limit in ((case.x, 0.0051), (case.unseen, 0.0028)):
        result = case.fn(case.quantizer.quantize(x, key="input"))
        floats = case.quantizer.dequantize(result.int_array, key="output")
        assert round(np.abs(floats - (np.exp(x) + x) / 3).mean(), 4) <= limit


def test_a_loaded_quantizer_needs_no_floats(reference, tmp_path):
    case = reference(8)
    case.quantizer.save(tmp_path / "scales")
    x = DualArray(int_array=case.q_x, quantizer=Quantizer.load(tmp_path / "scales"))
    result = x.add(x.exp("exp"), "add").truediv(3, "third").quantize("output")
    np.testing.assert_equal(result.int_array, case.fn(case.q_x).int_array)


def test_a_result_can_be_dequantized_under_its_key():
    quantizer = Quantizer(4)
    x = DualArray([7.0, -2.0], quantizer=quantizer)
    assert quantizer.dequantize(x.mul([1, 3.5], "m").int_array, key="m").tolist() == [7.0, -7.0]


def test_only_computed_floats_of_one_sign_get_a_zero_point():
    quantizer = Quantizer(4)
    x = DualArray([0.0, 7.0], quantizer=quantizer).quantize("given")
    assert x.int_array.tolist() == [0, 7]
    assert x.sqrt("root").quantize("computed").int_array.tolist() == [-8, 7]
    assert x.sqrt("root").quantize("forced", is_symmetric=True).int_array.tolist() == [0, 7]
    assert x.mul(x, "square").requant("narrow").int_array.tolist() == [0, 7]


def test_a_sum_stays_narrow_whatever_the_operands_scales():
    small, large = DualArray([1e-6]).quantize("x"), DualArray([1e6]).quantize("x")
    assert small.add(large, "add").int_array.tolist() == [127]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: DualArray(), ValueError, "needs a float_array"),
        (lambda x: DualArray(X, quantizer=Quantizer(4), n_bits=8), ValueError, "quantizer has 4"),
        (lambda x: DualArray(int_array=X), TypeError, "must hold integers"),
        (lambda x: DualArray(int_array=[1]).exp("e"), ValueError, "'e' is not calibrated"),
        (lambda x: x.sqrt("root"), ValueError, "sqrt under the key 'root'"),
        (lambda x: x.truediv(0, "k"), ValueError, "infinity or NaN"),
        (lambda x: x.add(x.mul(x, "m"), "k", requant=False), ValueError, "have the scales"),
        (lambda x: x.mul(x, "k").requant("k"), ValueError, "key of its own"),
        (lambda x: x.enc_split(3, 1, "k"), ValueError, "length 4 into 3"),
        (lambda x: DualArray(X, n_bits=32).mul(X, "k"), OverflowError, "requant"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(DualArray(Y).quantize("y"))
