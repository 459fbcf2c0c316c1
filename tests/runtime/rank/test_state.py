"""What a rank starts each job with, and what the caller is left with."""

import logging
import os
import random
import signal
import sys

import crypten
import crypten.communicator as comm
import numpy as np
import pytest
import torch
from crypten.config import cfg

import mpcpack
from mpcpack._system import usable_cores
from mpcpack.runtime.environment import shows_progress

VARIABLES = [
    "RANK",
    "WORLD_SIZE",
    "RENDEZVOUS",
    "MASTER_ADDR",
    "MASTER_PORT",
    "DISTRIBUTED_BACKEND",
]


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


def share_of_a_product():
    x = crypten.cryptensor(torch.ones(2))
    return (x * x).share.tolist(), crypten.rand(2).share.tolist(), draws()


def test_ranks_have_their_variables_and_the_caller_does_not():
    before = dict(os.environ)
    first, second = mpcpack.launch(lambda: [os.environ[name] for name in VARIABLES])
    assert first[:4] == ["0", "2", "env://", "127.0.0.1"]
    assert second == ["1", *first[1:5], "gloo"]
    assert dict(os.environ) == before


def test_a_rank_is_a_multiprocess_process_under_crypten_init(warm):
    def look():
        import multiprocess

        name = multiprocess.current_process().name
        return name, crypten.is_initialized(), torch.distributed.get_rank()

    assert warm().run(look) == [("rank 0", True, 0), ("rank 1", True, 1)]


def test_warm_ranks_follow_the_callers_environment_and_folder(warm, monkeypatch, tmp_path):
    def look():
        return os.environ.get("FLAVOUR"), os.getcwd()

    with monkeypatch.context() as patch:
        patch.setenv("FLAVOUR", "mint")
        patch.chdir(tmp_path)
        assert warm().run(look) == [("mint", str(tmp_path))] * 2
    assert warm().run(look) == [(None, os.getcwd())] * 2


def test_the_callers_config_reaches_the_ranks_under_the_jobs_own(warm):
    def look():
        return cfg.encoder.precision_bits, cfg.functions.exp_iterations

    with cfg.temp_override({"encoder.precision_bits": 12, "functions.exp_iterations": 5}):
        assert warm().run(look) == [(12, 5)] * 2
        assert mpcpack.launch(look, config={"encoder": {"precision_bits": 20}}) == [(20, 5)] * 2
    assert warm().run(look) == [(16, 8)] * 2


def test_what_the_caller_registered_with_crypten_holds_in_the_ranks(warm, monkeypatch):
    class Doubling(crypten.gradients.AutogradFunction):
        name = "doubling"  # as register_function sets it

        @staticmethod
        def forward(ctx, x):
            return x * 2

    def double():
        return crypten.cryptensor(torch.ones(1)).doubling().get_plain_text().item()

    with monkeypatch.context() as patch:
        patch.setitem(crypten.gradients.FUNCTION_REGISTRY, "doubling", Doubling)
        assert warm().run(double) == [2, 2]
    with pytest.raises(mpcpack.PartyError, match="AttributeError"):
        warm().run(double)


def test_the_callers_log_handlers_work_in_the_ranks(warm, monkeypatch, tmp_path):
    handler = logging.FileHandler(tmp_path / "job.log")
    handler.setFormatter(logging.Formatter("{name}: {message}", style="{"))
    monkeypatch.setattr(logging.getLogger(), "handlers", [handler])
    warm().run(lambda: logging.getLogger("app").warning("hello"))
    handler.close()
    assert (tmp_path / "job.log").read_text() == "app: hello\n" * 2


def test_the_callers_provider_brings_a_dealer():
    with mpcpack.Parties(engine="crypten") as parties:
        with cfg.temp_override({"mpc.provider": "TTP"}):
            parties.run(share_of_a_product)
        assert parties.cost.dealer_requests > 0
        parties.run(share_of_a_product)
        assert parties.cost.dealer_requests == 0


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, ("TTP", "native")), ({"provider": "TTP", "engine": "crypten"}, ("TTP", "crypten"))],
)
def test_a_scripts_own_config_file_keeps_the_jobs_provider_and_engine(
    warm, tmp_path, options, kept
):
    def load():
        crypten.init(tmp_path / "own.yaml")
        cfg.load_config(tmp_path / "own.yaml")
        return cfg.encoder.precision_bits, cfg.mpc.provider, cfg.mpc.engine

    (tmp_path / "own.yaml").write_text("encoder: {precision_bits: 18}")
    assert warm(**options).run(load) == [(18, *kept)] * 2


def test_torchs_collectives_do_not_wait_for_the_dealer(warm):
    def job():
        dist, x, ranks = torch.distributed, torch.ones(1), [None, None]
        dist.all_reduce(x)
        dist.barrier()
        dist.all_gather_object(ranks, dist.get_rank(), dist.new_group([0, 1]))
        sizes = dist.get_world_size(), crypten.comm.get().get_world_size()
        return x.item(), ranks, *sizes, os.environ["WORLD_SIZE"]

    assert warm().run(job) == [(2, [0, 1], 2, 2, "2")] * 2


def test_a_job_that_needs_no_masks_does_not_reach_the_dealer(warm):
    parties = warm()
    parties.run(share_of_a_product)
    dealer = parties._pool.supervisor.workers[-1].pid
    os.kill(dealer, signal.SIGSTOP)
    try:
        assert parties.run(lambda: crypten.cryptensor([1.0]).get_plain_text().item()) == [1, 1]
    finally:
        os.kill(dealer, signal.SIGCONT)
    parties.run(share_of_a_product)
    assert (parties.cost.dealer_requests > 0, parties._pool.supervisor.workers[-1].pid) == (
        True,
        dealer,
    )


def test_switching_to_ttp_without_a_dealer_says_what_to_pass(warm):
    def switch():
        cfg.mpc.provider = "TTP"
        share_of_a_product()

    with pytest.raises(mpcpack.PartyError, match='Pass provider="TTP"'):
        warm(provider="TFP").run(switch)


def test_nothing_carries_over_between_jobs(warm):
    def disturb():
        cfg.encoder.precision_bits = 8
        torch.set_grad_enabled(False)
        crypten.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        cfg.mpc.engine = "crypten"
        crypten.trace()
        os.environ["LEFT_OVER"] = "1"
        torch.manual_seed(comm.get().get_rank())
        crypten.uninit()
        return os.getpid()

    def look():
        return (
            os.getpid(),
            cfg.encoder.precision_bits,
            torch.is_grad_enabled() and crypten.CrypTensor.AUTOGRAD_ENABLED,
            torch.get_default_dtype() is torch.float32,
            crypten.mpc.get_default_provider().tracing or "LEFT_OVER" in os.environ,
            crypten.is_initialized(),
        )

    pids = warm().run(disturb)
    assert warm().run(look) == [(pid, 16, True, True, False, True) for pid in pids]


def test_a_job_that_destroys_the_process_group_does_not_spoil_the_next(warm):
    warm().run(lambda: torch.distributed.destroy_process_group())
    assert len(warm().run(share_of_a_product)) == 2


def test_global_generators_agree_and_private_ones_differ(warm):
    def look():
        return draws(), crypten.generators["local"][torch.device("cpu")].initial_seed()

    first, again = warm(3).run(look), warm(3).run(look)
    assert len({public for public, _ in first}) == 1
    assert len({private for _, private in first + again}) == 6
    assert all(a != b for a, b in zip(first[0][0], again[0][0], strict=True))


@pytest.mark.parametrize("provider", ["TFP", "TTP"])
def test_a_seed_repeats_shares_on_any_transport(provider):
    def run(seed, **options):
        return mpcpack.launch(
            share_of_a_product, world_size=3, seed=seed, provider=provider, **options
        )

    first = run(7)
    assert run(7, transport="shm", checks=False) == first
    assert run(8)[0][0] != first[0][0]


def test_threads_are_shared_out(warm):
    threads = min(torch.get_num_threads(), usable_cores())
    assert warm(1).run(torch.get_num_threads) == [threads]
    assert warm(2).run(torch.get_num_threads) == [max(1, threads // 2)] * 2


def test_a_script_may_init_and_uninit_for_itself(warm):
    def standalone():
        import warnings

        warnings.simplefilter("error")
        crypten.init()
        crypten.uninit()
        was_initialized = crypten.is_initialized()
        crypten.init(party_name="alice")
        value = crypten.cryptensor(torch.ones(1)).get_plain_text().item()
        warnings.resetwarnings()
        return was_initialized, comm.get().get_name(), value

    assert warm().run(standalone) == [(False, "alice", 1)] * 2


def test_cryptens_own_launcher_is_refused_inside_a_rank(warm):
    with pytest.raises(mpcpack.PartyError, match="already running as a party"):
        warm().run(lambda: crypten.mpc.run_multiprocess(world_size=2)(print)())


def test_current_party_outside_a_party_says_where_it_works():
    with pytest.raises(RuntimeError, match="only inside a party"):
        mpcpack.current_party()


def test_a_module_that_the_caller_blocks_is_blocked_in_the_ranks(warm, monkeypatch):
    def load():
        return __import__("this").__name__

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "this", None)
        with pytest.raises(mpcpack.PartyError, match="import of this halted"):
            warm().run(load)
        warm().run(os.getpid)
    assert warm().run(load) == ["this"] * 2


def test_one_rank_shows_progress_if_the_caller_has_a_terminal(warm, monkeypatch):
    for has_terminal in (True, False):
        monkeypatch.setattr(sys.stderr, "isatty", lambda answer=has_terminal: answer)
        assert warm().run(shows_progress) == [has_terminal, False]
