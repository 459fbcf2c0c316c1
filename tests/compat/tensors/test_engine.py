import crypten
import pytest
import torch
from crypten.mpc.primitives import ArithmeticSharedTensor

X = torch.tensor([52000.0, -0.5])


def test_what_only_cryptens_engine_has_names_the_setting(warm):
    def party():
        x = crypten.cryptensor(X)
        for setting in {"mpc.protocol": "replicated"}, {"mpc.active_security": True}:
            for call in (x.square, lambda: torch.exp(x)):
                with crypten.cfg.temp_override(setting), pytest.raises(ValueError, match=advice):
                    call()
        on_gpu = x.cuda, lambda: x.to("cuda"), lambda: crypten.cryptensor(X, device="cuda")
        for call in (crypten.trace, crypten.trace_once, crypten.fill_cache, *on_gpu):
            with pytest.raises(ValueError, match=advice):
                call()

    advice = 'engine="crypten"'
    warm(2).run(party)


def test_the_engine_follows_the_config(warm):
    def party():
        x, rounds = crypten.cryptensor(X), []
        for engine in ("native", "crypten"):
            crypten.cfg.mpc.engine = engine
            crypten.reset_communication_stats()
            x.relu()
            rounds.append(crypten.communicator.get().get_communication_stats()["rounds"])
        return rounds

    native, cryptens = warm(2, provider="TFP").run(party)[1]
    assert 0 < native < cryptens == 9


def test_cryptens_primitives_run_on_the_native_engine(warm):
    def party():
        x = ArithmeticSharedTensor(X)
        bits = crypten.cryptensor(torch.tensor([6, 3]), ptype=crypten.mpc.binary)
        masked = bits._tensor & bits._tensor.flip(0)
        results = x * x, x.square(), x / 3, x.matmul(torch.eye(2) / 2), masked
        return [each.get_plain_text() for each in results]

    expected = [X * X, X * X, X / 3, X / 2, torch.tensor([2, 2])]
    torch.testing.assert_close(warm(2).run(party)[0], expected, atol=1e-4, rtol=1e-6)
