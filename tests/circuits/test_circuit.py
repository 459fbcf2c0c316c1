import importlib.metadata
import itertools

import numpy as np
import pytest

from mpcpack.numerics import DualArray, Quantizer, compile_circuit


def rounded(values):
    return np.rint(values).astype(np.int64)


def test_simulation_equals_numpy_beyond_what_the_inputset_reached(program):
    program.check(compile_circuit(program.fn, program.inputset).simulate)


def test_the_graph_shows_widths_ranges_and_lines():
    def fn(x, y):
        return abs(x * y + 1)

    line = f"test_circuit.py:{fn.__code__.co_firstlineno + 1}"
    circuit = compile_circuit(fn, [([-4, 0], 0), ([3, 1], 5)])
    assert str(circuit).splitlines() == [
        "%0 = x            int3[2]   [-4, 3]",
        "%1 = y            uint3     [0, 5]",
        f"%2 = mul(%0, %1)  int6[2]   [-20, 15]  {line}",
        f"%3 = constant     uint1     [1, 1]     {line}",
        f"%4 = add(%2, %3)  int6[2]   [-19, 16]  {line}",
        f"%5 = lookup(%4)   uint5[2]  [0, 19]    {line}",
        "return %5",
    ]


def test_a_step_that_a_look_up_adds_has_the_users_line():
    circuit = compile_circuit(lambda x, y: rounded(x / np.array([1, 2])) + y, [(0, 0), (3, 3)])
    (line,) = (line for line in str(circuit).splitlines() if "broadcast" in line)
    assert "test_circuit.py" in line


def test_work_on_one_value_becomes_one_table(reference):
    case = reference(8)
    lines = str(compile_circuit(case.fn, case.q_x)).splitlines()
    assert len(lines) == 3
    assert "[-38, 127]" in lines[0]
    assert "lookup(%0)" in lines[1]


def test_a_repeated_look_up_is_done_once():
    circuit = compile_circuit(lambda x, y: abs(x) * y + abs(x) + x // 2, [(-3, 0), (3, 2)])
    assert str(circuit).count("lookup") == 2
    assert circuit.simulate(-3, 2) == 7


def test_compiling_calibrates_new_keys_on_the_whole_inputset(attention):
    circuit = compile_circuit(attention.fn, attention.q_x)
    floats = attention.quantizer.dequantize(circuit.simulate(attention.q_x), key="output")
    expected = np.array([attention.on_floats(x) for x in attention.x])
    assert np.abs(floats - expected).mean() < 0.02 * np.abs(expected).mean()


def test_compiling_finds_the_input_scale_from_the_calibration_floats():
    x, quantizer = np.linspace(-1, 1, 9), Quantizer(6)

    def fn(q_x):
        return DualArray(x, q_x, quantizer).exp("exp").quantize("output")

    q_x = quantizer.quantize(x, "input")
    floats = quantizer.dequantize(compile_circuit(fn, q_x).simulate(q_x), key="output")
    np.testing.assert_allclose(floats, np.exp(x), atol=0.06)


def test_an_input_outside_the_range_is_refused_or_clipped():
    circuit = compile_circuit(lambda x: x * 2, [-3, 5])
    for run, value in itertools.product((circuit.simulate, circuit.encrypt_run_decrypt), (-4, 6)):
        with pytest.raises(ValueError, match=rf"x holds {value}, .* range \[-3, 5\].*clip=True"):
            run(value)
    assert circuit.simulate([-4, 0, 6], clip=True).tolist() == [-6, 0, 10]
    clipping = compile_circuit(lambda x: x * 2, [-3, 5], clip=True)
    assert clipping.simulate(100) == 10
    with pytest.raises(ValueError, match="calibrated range"):
        clipping.simulate(100, clip=False)


def test_an_input_without_a_result_is_refused():
    circuit = compile_circuit(lambda x: rounded(12 / x), [-3, 4])
    assert circuit.simulate([-2, 3]).tolist() == [-6, 4]
    with pytest.raises(ValueError, match="look up 0, whose result is undefined"):
        circuit.encrypt_run_decrypt(0)


def test_a_range_too_wide_to_tabulate_is_narrowed_and_guarded():
    circuit = compile_circuit(lambda x, y: (x * y) // 7, [(10**5, 1), (-1, 10**5)])
    assert "[-100000, 524287] narrowed" in str(circuit)
    assert circuit.simulate(700, 700) == 70000
    with pytest.raises(ValueError, match=r"mul at test_circuit.py:\d+\) to 1000000, outside"):
        circuit.encrypt_run_decrypt(1000, 1000)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: (x > 0) @ (y > 0),
        lambda x, y: (x > 0)[::-1] + (y > 0)[::-1],
        lambda x, y: np.maximum(x > 0, y > 0) + (x == y).min(),
        lambda x, y: ~np.concatenate([x > 0, y > 0]).max(keepdims=True),
        lambda x, y: ~np.where(x == y, x > 0, y < 0),
        lambda x, y: ((x > 0) & (y > 0)) | ((x < 0) ^ (y < 0)),
        lambda x, y: np.logical_or(x, y) * (x > y),
        lambda x, y: (x * 100).astype(np.uint8)[::-1] << 1,
    ],
)
def test_booleans_and_narrow_integers_mean_what_they_do_in_numpy(fn):
    circuit = compile_circuit(fn, [([1, -1], [0, 0]), ([0, 0], [-1, 1])])
    for x, y in np.reshape(list(itertools.product([-1, 0, 1], repeat=4)), (-1, 2, 2)):
        np.testing.assert_equal(circuit.simulate(x, y), fn(x, y))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x.astype(np.int8) + y.astype(np.int8),
        lambda x, y: x.astype(np.uint8) @ y.astype(np.uint8),
        lambda x, y: (100 - x).astype(np.uint8) - y.astype(np.uint8),
    ],
)
def test_an_input_on_which_numpy_would_wrap_around_is_refused(fn):
    circuit = compile_circuit(fn, [([100], [0]), ([0], [100])])
    assert circuit.simulate([7], [9]) == fn(np.array([7]), np.array([9]))
    with pytest.raises(ValueError, match="outside its calibrated range"):
        circuit.simulate([100], [100])
    with pytest.raises(OverflowError, match=r"wraps around in u?int8"):
        compile_circuit(fn, [([0], [0])] * 9 + [([100], [100])])


def test_only_a_values_own_maximum_bounds_a_difference():
    inputset = [np.array([[0, 0], [9, 9]]), np.zeros((2, 2), int)]
    own = compile_circuit(lambda x: x - x.max(axis=1, keepdims=True), inputset)
    assert "[-9, 0]" in str(own)
    crossed = compile_circuit(lambda x: x - x.max(axis=1), inputset)
    assert crossed.simulate(inputset[0]).tolist() == [[0, -9], [9, 0]]


def test_constants_are_captured_when_they_are_used():
    def fn(x):
        factors = np.array([1.0, 2.0])
        scaled = x * factors
        factors[:] = 0
        return rounded(scaled)

    assert compile_circuit(fn, [0, 5]).simulate(3).tolist() == [3, 6]


def test_a_long_chain_of_reused_values_compiles():
    def fn(x):
        value = x / 1
        for _ in range(1000):
            value = (value + value) / 2
        return rounded(value)

    assert compile_circuit(fn, [0, 5]).simulate(3) == 3


def test_batches_broadcast_and_scalars_come_back_as_ints():
    circuit = compile_circuit(lambda x, y: x - y, [(0, 0), (9, 9)])
    assert circuit.simulate([[1], [2]], [0, 5]).tolist() == [[1, -4], [2, -3]]
    assert type(circuit.simulate(1, np.int8(2))) is int


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (([1, 2],), TypeError, r"takes \(x, y\)"),
        (([1.0, 2.0], 1), TypeError, "x must hold integers"),
        (([1, 2, 3], 1), ValueError, r"x has shape \(3,\)"),
        ((1, 1), ValueError, r"x has shape \(\)"),
        (([[1, 2]] * 2, [1] * 3), ValueError, "do not agree"),
        (([1, 2], np.zeros(0, int)), ValueError, "batch is empty"),
    ],
)
def test_bad_arguments_are_named(args, error, message):
    with pytest.raises(error, match=message):
        compile_circuit(lambda x, y: x + y, [([0, 5], 0), ([0, 5], 5)]).simulate(*args)


@pytest.mark.parametrize(
    ("fn", "inputset", "error", "message"),
    [
        (lambda x: x, [], ValueError, "inputset is empty"),
        (lambda x: x, [0.5], TypeError, "Quantizer.quantize"),
        (lambda x: x, DualArray([0.5]), TypeError, "not DualArray"),
        (lambda x: x, [[1], [1, 2]], ValueError, "Member 1"),
        (lambda x, y: x, [1], TypeError, "a tuple with one for each"),
        (lambda x: 3, [1], TypeError, "does not depend on its arguments"),
        (lambda x: x / 2, [1], TypeError, "returned floats"),
        (lambda x: x if x > 0 else -x, [1], TypeError, r"branch .*test_circuit.py:\d+"),
        (lambda x: int(x), [1], TypeError, "plain number"),
        (lambda x: np.sort(x), [[1, 2]], TypeError, "cannot run np.sort"),
        (lambda x, y: x // y, [(1, 2)], TypeError, "two different secrets"),
        (lambda x, y: x / 2 + y, [(1, 2)], TypeError, "Round it first"),
        (lambda x: rounded(1 / x), [0, 1], ValueError, "division by zero"),
        (lambda x: np.take([1, 2], x), [0, 1], TypeError, "array or index"),
        (lambda x: x * x, [2**32], OverflowError, "more than 53 bits"),
        (lambda x: x // 3, [0, 2**30], ValueError, "needs 1,073,741,825 entries"),
        (lambda x: x + isinstance(x, np.integer), [1], ValueError, "but its circuit gives"),
    ],
)
def test_what_cannot_be_compiled_is_named(fn, inputset, error, message):
    with pytest.raises(error, match=message):
        compile_circuit(fn, inputset)


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="Choose 'mpc' or 'fhe'"):
        compile_circuit(abs, [1], backend="tfhe")


def test_fhe_without_concrete_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **query: [])
    with pytest.raises(ImportError, match="'fhe' extra"):
        compile_circuit(abs, [1], backend="fhe")
