import numpy as np
import psutil
import pytest

from mpcpack.numerics import compile_circuit


@pytest.mark.parametrize("world_size", [2, 3])
def test_reference_function_is_identical_three_ways_on_every_input(reference, warm, world_size):
    case = reference(8)
    circuit = compile_circuit(case.fn, case.q_x, backend="mpc", parties=warm(world_size))
    every = np.arange(case.q_x.min(), case.q_x.max() + 1)
    clear = [case.fn(value).int_array for value in every]
    np.testing.assert_equal(circuit.simulate(every), clear)
    np.testing.assert_equal(circuit.encrypt_run_decrypt(every), clear)


@pytest.mark.parametrize("options", [{}, {"world_size": 3}, {"provider": "2PC"}], ids=str)
def test_parties_equal_numpy(program, warm, options):
    circuit = compile_circuit(program.fn, program.inputset, parties=warm(**options))
    program.check(circuit.encrypt_run_decrypt)


def test_attention_is_exact(attention, warm):
    circuit = compile_circuit(attention.fn, attention.q_x, parties=warm())
    q_x = attention.q_x[20]
    np.testing.assert_equal(circuit.encrypt_run_decrypt(q_x), attention.fn(q_x).int_array)


@pytest.mark.parametrize("world_size", [2, 3])
def test_products_stay_exact_where_truncation_would_fail(warm, world_size):
    x, y = np.random.RandomState(0).randint(-(2**25), 2**25, (2, 2000))
    circuit = compile_circuit(lambda x, y: np.maximum(x * y, x), [(x, y)], parties=warm(world_size))
    np.testing.assert_equal(circuit.encrypt_run_decrypt(x, y), np.maximum(x * y, x))


def test_a_look_up_larger_than_one_chunk_is_exact(warm):
    x = np.random.RandomState(0).randint(0, 2**17, 4200)
    circuit = compile_circuit(lambda x: x % 1009, [0, 2**17 - 1], parties=warm())
    np.testing.assert_equal(circuit.encrypt_run_decrypt(x), x % 1009)


def test_what_parties_see_of_a_look_up_is_noise_of_a_fixed_shape(warm):
    parties = warm(record=True)
    circuit = compile_circuit(lambda x: x**2 % 11, [0, 255], parties=parties)
    patterns = []
    for secret in (0, 255):
        assert circuit.encrypt_run_decrypt(np.full(400, secret))[0] == secret**2 % 11
        events = [event for rank in (0, 1) for event in parties.transcript[rank]]
        patterns.append([(event.kind, event.op, event.value.shape) for event in events])
        opened = [event.value.numpy() for event in events if event.kind == "opened"]
        assert opened
        # The 400 secrets are equal and small, so anything unmasked would have few ones or many.
        for value in opened:
            assert abs(np.unpackbits(value.copy().view(np.uint8)).mean() - 0.5) < 0.1
    assert patterns[0] == patterns[1]


def test_a_circuit_starts_the_parties_that_it_is_told_to_and_ends_them(warm):
    def processes():
        children = psutil.Process().children(recursive=True)
        return {child for child in children if child.status() != psutil.STATUS_ZOMBIE}

    warm().run(lambda: None)  # starts the fork server, which stays
    before = processes()
    with compile_circuit(lambda x: abs(x) * x, [-5, 5], world_size=3, provider="TTP") as circuit:
        assert circuit.encrypt_run_decrypt(-4) == -16
        assert len(processes() - before) == 4  # three parties and the dealer
    assert processes() == before
    assert circuit.encrypt_run_decrypt(9, clip=True) == 25
    del circuit
    assert processes() == before


def test_a_bad_launch_option_is_refused_when_compiling():
    with pytest.raises(TypeError, match="Did you mean 'world_size'"):
        compile_circuit(abs, [1], worldsize=3)


def test_closing_leaves_borrowed_parties_running(warm):
    with compile_circuit(abs, [-5, 5], parties=warm()) as circuit:
        assert circuit.encrypt_run_decrypt(-4) == 4
    assert warm().run(lambda: 1) == [1, 1]


def test_borrowed_parties_take_no_options(warm):
    with pytest.raises(TypeError, match="leave out world_size"):
        compile_circuit(abs, [1], parties=warm(), world_size=3)
