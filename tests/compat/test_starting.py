"""CrypTen's own decorator, and a plain crypten.init()."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from functools import partial
from unittest import mock

import crypten
import crypten.communicator as comm
import pytest
import torch
from crypten.mpc import run_multiprocess

import mpcpack
from mpcpack.compat import starting


@pytest.fixture(autouse=True)
def no_hang_and_no_trace():
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("It hangs."))
    signal.alarm(120)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)
    assert multiprocessing.active_children() == []


def rank():
    return comm.get().get_rank()


@pytest.mark.parametrize("provider", ["TFP", "TTP"])
def test_tensors_and_large_results_come_back(provider):
    @run_multiprocess(world_size=2)
    def square(values, *, zeros):
        x = crypten.cryptensor(values)
        return rank(), (x * x).get_plain_text(), [0] * zeros

    with crypten.cfg.temp_override({"mpc.provider": provider}):
        results = square(torch.tensor([3.0]), zeros=500_000)
    assert [(own, round(x.item()), len(zeros)) for own, x, zeros in results] == [
        (0, 9, 500_000),
        (1, 9, 500_000),
    ]


@pytest.mark.parametrize("provider", ["TFP", "TTP"])
def test_cryptens_own_launcher_runs_the_engine_of_the_config(provider):
    @run_multiprocess(world_size=3)
    def quotient():
        return (crypten.cryptensor([150.0]) / crypten.cryptensor([300.0])).get_plain_text().item()

    with crypten.cfg.temp_override({"mpc.provider": provider}):
        assert quotient() == pytest.approx([0.5] * 3, abs=1e-4)
        with crypten.cfg.temp_override({"mpc.engine": "crypten"}):
            assert abs(quotient()[0]) > 1000


@pytest.mark.parametrize(("world_size", "provider"), [(2, "TFP"), (3, "TTP"), (2, "2PC")])
def test_a_module_trains_and_sorts_under_cryptens_own_launcher(world_size, provider):
    def trained(net, x):
        net(x).square().sum().backward()
        torch.optim.SGD(net.parameters(), lr=0.01).step()
        return torch.sort(net(x).detach().t() @ x.flatten(1) * 0.3)[0]

    @run_multiprocess(world_size=world_size)
    def in_secret():
        return trained(mpcpack.encrypt_module(net), crypten.cryptensor(x)).get_plain_text()

    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(4, 1, 6)
    net = nn.Sequential(nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(8, 40))
    with crypten.cfg.temp_override({"mpc.provider": provider}):
        got = in_secret()
    torch.testing.assert_close(got, [trained(net, x)] * world_size, atol=2e-3, rtol=0)


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_plain_init_says_that_links_to_other_hosts_are_unprotected(caplog, is_elsewhere):
    @run_multiprocess(world_size=2)
    def joined_again():
        crypten.uninit()
        os.environ["RENDEZVOUS"] += "-again"
        starting.supervised = False
        with mock.patch("socket.gethostname", lambda: f"host{os.environ['RANK'] * is_elsewhere}"):
            crypten.init()
        return caplog.text

    assert ["`mpcpack party`" in said for said in joined_again()] == [is_elsewhere] * 2


@pytest.mark.parametrize("has_openmp_5", [True, False])
def test_ranks_use_threads_after_the_caller_has(monkeypatch, request, has_openmp_5):
    def large_product():
        return (torch.ones(500, 500) @ torch.ones(500, 500) + 1).min().item()

    if not has_openmp_5:
        monkeypatch.setattr("ctypes.CDLL", lambda _: None)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    assert large_product() == 501
    results = run_multiprocess(2)(lambda: (large_product(), torch.get_num_threads()))()
    assert results == [(501, 2 if has_openmp_5 else 1)] * 2
    assert large_product() == 501


def test_ranks_are_forks_with_keys_of_their_own_whatever_the_start_method(request):
    method = multiprocessing.get_start_method(allow_none=True)
    request.addfinalizer(lambda: multiprocessing.set_start_method(method, force=True))
    multiprocessing.set_start_method("spawn", force=True)
    crypten.init()
    request.addfinalizer(crypten.uninit)
    outside, lock = crypten.cryptensor(torch.tensor([1.5])), threading.Lock()

    @run_multiprocess(world_size=2)
    def inherit():
        with lock:
            mask = crypten.cryptensor(torch.zeros(1)).share.item()
            return torch.rand(1).item(), outside.share.item(), mask

    torch.manual_seed(3)
    results = inherit() + inherit()
    assert {result[:2] for result in results} == {(torch.rand(1).item(), outside.share.item())}
    assert len({result[2] for result in results}) == 4
    assert (comm.get().get_world_size(), outside.get_plain_text().item()) == (1, 1.5)


def test_a_caller_that_had_no_dealer_waits_for_none_afterwards(request):
    crypten.init()
    request.addfinalizer(crypten.uninit)
    with crypten.cfg.temp_override({"mpc.provider": "TTP"}):
        assert run_multiprocess(2)(rank)() == [0, 1]


@pytest.mark.parametrize(
    ("mishap", "logged"),
    [
        (lambda: 1 / 0, ["rank 1 raised", "lambda: 1 / 0", "ZeroDivisionError"]),
        (lambda: sys.exit(3), ["rank 1 raised", "SystemExit: 3"]),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ["rank 1 was killed by signal 9"]),
    ],
)
def test_a_failure_gives_none_and_logs_its_cause(caplog, mishap, logged):
    @run_multiprocess(world_size=3)
    def fail():
        comm.get().barrier()
        [comm.get().barrier, mishap, lambda: time.sleep(600)][rank()]()

    assert fail() is None
    assert [part for part in logged if part not in caplog.text] == []


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_death_is_noticed_while_the_ranks_own_child_lives(caplog):
    reader, writer = os.pipe()

    def die():
        if os.fork() == 0:
            os.close(writer)
            os.read(reader, 1)
        os._exit(3)

    with open(reader), open(writer, "w"):
        assert run_multiprocess(1)(die)() is None
    assert "rank 0 exited with code 3" in caplog.text


def test_a_model_that_was_converted_before_the_call_runs_and_a_local_class_comes_back():
    class Net(torch.nn.Linear):
        pass

    model, x = Net(300, 300), torch.ones(300, 300)
    converted = crypten.nn.from_pytorch(model, x)

    @run_multiprocess(world_size=2)
    def predict():
        return converted.encrypt()(crypten.cryptensor(x[:1])).get_plain_text(), model

    for scores, returned in predict():
        torch.testing.assert_close(scores, model(x[:1]), atol=0.01, rtol=0)
        assert torch.equal(returned(x), model(x))


@pytest.mark.slow
def test_a_caller_that_has_used_cuda_keeps_the_start_method_that_it_chose(monkeypatch, request):
    method = multiprocessing.get_start_method(allow_none=True)
    request.addfinalizer(lambda: multiprocessing.set_start_method(method, force=True))
    multiprocessing.set_start_method("spawn", force=True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    inherited = run_multiprocess(1)(eval)("__import__('torch').cuda.is_initialized()")
    assert inherited == [False]


def test_a_result_that_cannot_be_pickled_is_a_failure(caplog):
    assert run_multiprocess(1)(threading.Lock)() is None
    assert "cannot pickle" in caplog.text


def test_plain_send_obj_sends_a_view_alone():
    @run_multiprocess(world_size=2)
    def send_row():
        return comm.get().broadcast_obj(torch.ones(100, 2)[0], 0).untyped_storage().nbytes()

    assert send_row() == [800, 8]


@pytest.mark.parametrize(
    ("variables", "provider", "said"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, "TFP", ["the other parties", "RENDEZVOUS is not set"]),
        ({}, "TTP", ["the dealer of the TTP provider", "mpcpack party --dealer"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_plain_init_says_whom_it_waits_for(tmp_path, wait_until, variables, provider, said):
    def wait_alone():
        starting._PATIENCE_SECONDS = 0
        starting.logging.basicConfig(filename=log, force=True)
        os.environ.update(variables)
        crypten.cfg.mpc.provider = provider
        crypten.init()

    (log := tmp_path / "log").touch()
    process = multiprocessing.get_context("fork").Process(target=wait_alone)
    process.start()
    wait_until(lambda: "one machine" in log.read_text())
    process.kill()
    process.join()
    assert [part for part in [*said, "mpcpack party"] if part not in log.read_text()] == []
