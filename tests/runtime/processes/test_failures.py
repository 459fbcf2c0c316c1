import ctypes
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from types import SimpleNamespace

import crypten
import psutil
import pytest
import torch

import mpcpack
from mpcpack import PartyError, PartyTimeout, current_party
from mpcpack.runtime.processes import supervisor

MISHAPS = {
    "raised ZeroDivisionError": lambda: 1 / 0,
    "raised RecursionError": lambda: (lambda again: again(again))(lambda again: again(again)),
    r"called sys.exit\(0\)": lambda: sys.exit(0),
    "exited with code 3": lambda: os._exit(3),
    "was killed by SIGSEGV": lambda: ctypes.string_at(0),
    "was killed by SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


def decrypt_unless_last(mishap):
    x = crypten.cryptensor(torch.ones(2))
    if current_party().rank == current_party().world_size - 1:
        mishap()
    return x.get_plain_text().tolist()


@pytest.mark.parametrize("transport", ["gloo", "shm"])
@pytest.mark.parametrize("summary", MISHAPS)
def test_the_rank_that_failed_is_named_and_the_next_job_works(warm, summary, transport):
    parties = warm(3, transport=transport)
    pids = parties.run(os.getpid)
    with pytest.raises(PartyError, match=f"^rank 2 {summary}") as caught:
        parties.run(decrypt_unless_last, MISHAPS[summary])
    assert type(caught.value) is PartyError
    assert caught.value.rank == 2
    assert not any(map(psutil.pid_exists, pids))
    assert parties.run(decrypt_unless_last, lambda: None) == [[1, 1]] * 3


def test_a_death_is_named_although_word_of_it_comes_late(warm):
    def disconnect_and_die():
        for connection in psutil.Process().net_connections("tcp"):
            if connection.raddr:
                socket.socket(fileno=os.dup(connection.fd)).shutdown(socket.SHUT_RDWR)
        time.sleep(1)
        os._exit(3)

    with pytest.raises(PartyError, match=r"^rank 1 exited with code 3"):
        warm().run(decrypt_unless_last, disconnect_and_die)


def test_the_cause_is_the_ranks_own_exception_with_its_traceback(warm):
    class Refusal(Exception):
        def __init__(self, code, reason):
            super().__init__(f"{code}: {reason}")
            self.code = code

    def refuse():
        raise Refusal(7, "no") from KeyError("root")

    with pytest.raises(PartyError, match="raise Refusal") as caught:
        warm().run(decrypt_unless_last, refuse)
    cause = caught.value.__cause__
    assert (type(cause), cause.code, str(cause)) == (Refusal, 7, "7: no")
    assert isinstance(cause.__cause__, KeyError)
    names = [frame.name for frame in traceback.extract_tb(cause.__traceback__)]
    assert names == ["decrypt_unless_last", "refuse"]


@pytest.mark.parametrize("fail", [lambda: b"\xff".decode(), lambda: compile("a b", "f", "exec")])
def test_a_built_in_exception_keeps_its_fields(warm, fail):
    with pytest.raises((UnicodeDecodeError, SyntaxError)) as here:
        fail()
    with pytest.raises(PartyError) as there:
        warm().run(fail)
    assert str(there.value.__cause__) == str(here.value)


def test_an_exception_that_cannot_be_pickled_keeps_its_type_and_text(warm):
    def fail():
        error = ValueError("held")
        error.lock = threading.Lock()
        raise error

    with pytest.raises(PartyError) as caught:
        warm().run(fail)
    assert repr(caught.value.__cause__) == "ValueError('held')"


def test_a_segfault_shows_the_users_line(warm):
    with pytest.raises(PartyError, match=r"ctypes\.string_at\(0\)"):
        warm().run(decrypt_unless_last, MISHAPS["was killed by SIGSEGV"])


def test_the_first_failure_comes_before_a_lower_ranks_later_one(warm, tmp_path):
    class Reported:
        def __repr__(self):
            (tmp_path / "failing").touch()  # by now the rank has noted the time
            return "first"

    def fail_in_turn():
        if current_party().rank == 1:
            raise KeyError(Reported())
        while not (tmp_path / "failing").exists():
            time.sleep(0.01)
        time.sleep(0.2)
        raise ValueError("second")

    with pytest.raises(PartyError, match=r"^rank 1 raised KeyError"):
        warm().run(fail_in_turn)


def test_a_dead_dealer_is_named():
    def kill_the_dealer():
        if current_party().rank == 0:
            os.kill(dealer_pid, signal.SIGKILL)
        x = crypten.cryptensor(torch.ones(1))
        return (x * x).get_plain_text()

    with mpcpack.Parties(provider="TTP", timeout=60) as parties:
        dealer_pid = parties._pool.supervisor.workers[2].pid
        with pytest.raises(PartyError, match=r"^the dealer was killed") as caught:
            parties.run(kill_the_dealer)
    assert caught.value.rank == 2


def test_shapes_that_the_dealer_cannot_multiply_raise_in_the_rank(warm):
    def misfit():
        x = crypten.cryptensor(torch.ones(2, 3))
        with pytest.raises(RuntimeError):
            x.matmul(x)
        return (x * x).get_plain_text().sum().item()

    assert warm(provider="TTP").run(misfit) == pytest.approx([6, 6], abs=0.01)


def test_a_timeout_shows_every_ranks_stack(time_is_up, tmp_path):
    time_is_up((there := tmp_path / "there").exists)
    with pytest.raises(PartyTimeout) as caught:
        mpcpack.launch(decrypt_unless_last, lambda: there.touch() or time.sleep(600), timeout=120)
    assert caught.value.rank == 1
    waiting, running = str(caught.value).split("rank 1 was running")
    assert "x.get_plain_text()" in waiting
    assert "time.sleep(600)" in running


def test_a_rank_that_holds_the_gil_or_floods_its_output_still_times_out(
    capsys, time_is_up, tmp_path
):
    time_is_up((there := tmp_path / "there").exists, rank_0_waits=False)

    def misbehave():
        if current_party().rank:
            there.touch() or ctypes.PyDLL(None).pause()
            ctypes.PyDLL(None).pause()
        while True:
            print("x" * 1000)

    with pytest.raises(PartyTimeout, match=r"pause\(\)"):
        mpcpack.launch(misbehave, timeout=120)


def test_a_function_that_does_not_load_in_the_rank_says_so(warm):
    class Fragile:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(PartyError, match="could not load the function or its arguments"):
        warm().run(print, Fragile())


def test_a_rank_that_died_while_idle_is_replaced(warm):
    first, _ = warm().run(os.getpid)
    os.kill(first, signal.SIGKILL)
    assert select.select([warm()._pool.supervisor.workers[0].status], [], [], 60)[
        0
    ]  # word of it has come
    assert warm().run(lambda: 1) == [1, 1]


def test_a_breakpoint_prompts_in_the_caller_and_stops_the_clock(monkeypatch, capsys):
    commands = iter(["p answer * 2", "continue"])
    prompts = []

    def typing(prompt):
        prompts.append(prompt)
        return next(commands)

    def paused():
        answer = 21
        if current_party().rank == 1:
            breakpoint()
        return crypten.cryptensor(torch.tensor(float(answer))).get_plain_text().item()

    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 1000 * len(prompts))
    monkeypatch.setattr(supervisor, "time", clock)  # on which each answer takes long to type
    monkeypatch.setattr("builtins.input", typing)
    assert mpcpack.launch(paused, timeout=120) == [21, 21]
    assert prompts == ["(Pdb rank 1) "] * 2
    assert "42" in capsys.readouterr().out


@pytest.mark.parametrize(("stopped", "name"), [(1, "rank 1"), (2, "the dealer")])
def test_a_stopped_process_is_named_however_large_the_arguments(stopped, name):
    def square(ballast):
        x = crypten.cryptensor(torch.ones(1))
        return (x * x).get_plain_text()

    with mpcpack.Parties(provider="TTP", timeout=1) as parties:
        os.kill(parties._pool.supervisor.workers[stopped].pid, signal.SIGSTOP)
        with pytest.raises(PartyTimeout, match=f"{name} does not answer") as caught:
            parties.run(square, bytes(20 << 20))
    assert caught.value.rank == stopped
