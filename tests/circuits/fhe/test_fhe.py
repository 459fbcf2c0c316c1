import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from mpcpack import MpcpackError
from mpcpack.numerics import compile_circuit


def children(pid):
    return {int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_reference_function_is_identical_three_ways(reference):
    case = reference(4)
    before = children(os.getpid())
    with compile_circuit(case.fn, case.q_x, backend="fhe") as circuit:
        for value in case.q_x:
            clear = case.fn(value).int_array
            assert circuit.simulate(value) == clear
            assert circuit.encrypt_run_decrypt(value) == clear
        with pytest.raises(ValueError, match="outside the calibrated range"):
            circuit.encrypt_run_decrypt(-3)
        assert circuit.encrypt_run_decrypt(-3, clip=True) == case.fn(-2).int_array
    assert children(os.getpid()) == before
    assert "concrete.fhe" not in sys.modules


def test_concrete_equals_numpy_beyond_what_the_inputset_reached(program):
    with compile_circuit(program.fn, program.inputset, backend="fhe") as circuit:
        program.check(circuit.encrypt_run_decrypt, count=3)


def test_unsigned_factors_with_a_signed_range_for_their_product():
    # Interval arithmetic puts the lower end of this product below zero.
    inputset = [np.array([[0], [3]])]
    with compile_circuit(lambda x: x @ x.T, inputset, backend="fhe") as circuit:
        assert circuit.encrypt_run_decrypt([[1], [3]]).tolist() == [[1, 3], [3, 9]]


def test_an_argument_that_is_never_read_may_take_any_calibrated_value():
    with compile_circuit(lambda x, y: y + 1, [(0, 0), (9, 3)], backend="fhe") as circuit:
        assert circuit.encrypt_run_decrypt(9, 2) == 3


def test_a_table_too_wide_for_practical_keys_is_refused():
    with pytest.raises(ValueError, match=r"table of 10 bits .* max_table_bits is 8"):
        compile_circuit(lambda x: x // 3, [0, 1000], backend="fhe")


def test_options_of_the_other_back_end_are_refused():
    with pytest.raises(TypeError, match="not world_size"):
        compile_circuit(abs, [1], backend="fhe", world_size=2)


def test_an_error_inside_concrete_is_raised():
    circuit = compile_circuit(lambda x: x // 3, [0, 2**17], backend="fhe", max_table_bits=18)
    with pytest.raises(MpcpackError, match="concrete failed while compiling"):
        circuit.encrypt_run_decrypt(1)


def test_a_timeout_ends_the_child():
    before = children(os.getpid())
    circuit = compile_circuit(abs, [-3, 3], backend="fhe", timeout=0.01)
    with pytest.raises(MpcpackError, match="still compiling"):
        circuit.encrypt_run_decrypt(1)
    assert children(os.getpid()) == before


def test_a_killed_child_is_reported_and_replaced():
    before = children(os.getpid())
    with compile_circuit(lambda x: x + 1, [0, 3], backend="fhe") as circuit:
        assert circuit.encrypt_run_decrypt(1) == 2
        (child,) = children(os.getpid()) - before
        os.kill(child, signal.SIGKILL)
        with pytest.raises(MpcpackError, match="It was killed"):
            circuit.encrypt_run_decrypt(1)
        np.testing.assert_equal(circuit.encrypt_run_decrypt([2, 3]), [3, 4])


def test_the_child_dies_with_its_caller(tmp_path):
    script = (
        "from mpcpack.numerics import compile_circuit\n"
        "circuit = compile_circuit(lambda x: x + 1, [0, 3], backend='fhe')\n"
        "print(circuit.encrypt_run_decrypt(1), flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as caller:
        assert caller.stdout.readline() == b"2\n"
        (child,) = children(caller.pid)
        caller.kill()
    deadline = time.monotonic() + 30
    while is_running(child):
        assert time.monotonic() < deadline
        time.sleep(0.05)
