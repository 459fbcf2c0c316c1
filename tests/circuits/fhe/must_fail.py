"""concrete's exit handler can turn a failing run's status into 0. .ci/fhe runs this to see a 1."""

from mpcpack.numerics import compile_circuit


def test_a_wrong_expectation_after_using_concrete():
    # Left open on purpose, so that concrete is still loaded when pytest exits.
    global circuit
    circuit = compile_circuit(abs, [-3, 3], backend="fhe")
    result = circuit.encrypt_run_decrypt(-2)
    assert result == 3, f"deliberate failure: concrete decrypted {result}"
