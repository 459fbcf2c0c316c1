"""The golden files were pickled by releases whose modules had other paths."""

import pkgutil
from pathlib import Path

import crypten
import pytest
import torch

import mpcpack
from mpcpack.compat.files.moved import _MOVED
from mpcpack.compat.files.unpickling import registered_classes
from mpcpack.numerics import DualArray, Quantizer

GOLDEN = Path(__file__).parents[2] / "golden"
INPUT = torch.tensor([[1.0, -2.0, 0.5]])
OUTPUT = torch.tensor([[-0.263770, 0.765723]])  # torch's, for the model that was converted


def test_a_converted_model_from_crypten_save_computes_plain_and_encrypted(warm):
    def job(golden, x):
        plain = crypten.load(golden / "converted-v1.pt")
        shared = crypten.load(golden / f"encrypted-v1-rank-{mpcpack.current_party().rank}.pt")
        outputs, secret = [plain(x)], crypten.cryptensor(x)
        return outputs + [model(secret).get_plain_text() for model in (plain.encrypt(), shared)]

    for output in warm().run(job, GOLDEN, INPUT)[0]:
        torch.testing.assert_close(output, OUTPUT, rtol=0, atol=2e-3)


def test_packed_objects_come_back_whole():
    found = mpcpack.unpack_values((GOLDEN / "objects-v1.mpcpack").read_bytes(), allow_pickle=True)
    inputs = found["quantizer"].quantize([-1.0, 0.0, 0.5, 1.0], key="input")
    assert inputs.tolist() == [-7, 0, 4, 7]
    assert isinstance(found["dual"], DualArray)
    assert found["circuit"].simulate(inputs).tolist() == found["dual"].int_array.tolist()
    assert found["fault"] == mpcpack.Fault("kill", rank=1)
    assert found["network"] == mpcpack.Network(0.01, 1e6)
    assert str(found["cost"]).startswith("1 rounds, 16 bytes")
    assert [event.kind for event in found["transcript"][0]] == ["received", "opened"]
    assert found["party"].rank == 1
    assert found["per_rank"].values == (1, 2)
    assert found["comparison"].findings[0].operation == "sqrt"
    assert "1 of 2 values are outside" in str(found["comparison"])
    assert mpcpack.weights.decode(found["codec"].encode(INPUT)).shape == INPUT.shape


def test_packed_objects_of_the_second_release_still_work():
    found = mpcpack.unpack_values((GOLDEN / "objects-v2.mpcpack").read_bytes(), allow_pickle=True)
    assert found["comparison"].findings[0].operation == "sqrt"
    assert "[0.03407, 169.6]" in str(found["comparison"])
    assert "rounds" in str(found["cost"])
    assert found["transcript"][0][-1].kind == "opened"
    assert "kill" in repr(found["fault"]) and found["network"] == mpcpack.Network(0.01, 1e6)
    assert type(found["adam"]) is crypten.optim.Adam
    for codec in found["codecs"]:
        assert mpcpack.weights.decode(codec.encode(INPUT)).shape == INPUT.shape


def test_a_moved_class_loads_once_it_is_registered_or_pickles_are_allowed(monkeypatch):
    def load(**options):
        return mpcpack.simulate(lambda: crypten.load(GOLDEN / "quantizer-v1.pt", **options))

    assert load(allow_pickle=True)["quantizer"].n_bits == 4
    monkeypatch.setitem(registered_classes(), f"{Quantizer.__module__}.Quantizer", Quantizer)
    assert load()["quantizer"].n_bits == 4


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_a_model_with_running_statistics_and_other_secrets_load(warm, release):
    def job(golden, x):
        saved = crypten.load(golden / f"secrets-{release}-rank-{mpcpack.current_party().rank}.pt")
        results = saved["model"](crypten.cryptensor(x)), saved["mask"] * 2, saved["max"][0]
        return [result.get_plain_text().flatten().tolist() for result in results]

    output, doubled, largest = warm().run(job, GOLDEN, INPUT)[0]
    assert output == pytest.approx([-0.4899, 0.4554], abs=2e-3)
    assert (doubled, largest) == ([2, 0, 2], [1])


def test_adam_and_its_state_take_another_step(warm):
    def job(golden, x):
        rank = mpcpack.current_party().rank
        whole = crypten.load(golden / f"adam-v2-rank-{rank}.pt", allow_pickle=True)
        weights = [crypten.cryptensor(torch.zeros(shape)) for shape in ((1, 3), (1,))]
        restored = crypten.optim.Adam(weights)
        restored.load_state_dict(crypten.load(golden / f"secrets-v2-rank-{rank}.pt")["adam_state"])
        moves = []
        for optimizer in whole, restored:
            weight, bias = optimizer.param_groups[0]["params"]
            before = weight.get_plain_text()
            weight.grad, bias.grad = crypten.cryptensor(-x), crypten.cryptensor([1.0])
            optimizer.step()
            moves.append(weight.get_plain_text() - before)
        return moves

    expected = torch.zeros(1, 3)  # the saved step had the opposite gradient
    reference = torch.optim.Adam([expected], lr=0.1)
    for expected.grad in INPUT, -INPUT:
        expected.zero_()
        reference.step()
    torch.testing.assert_close(warm().run(job, GOLDEN, INPUT)[0], [expected] * 2, rtol=0, atol=5e-4)


def test_every_new_name_exists():
    for name in _MOVED.values():
        assert pkgutil.resolve_name(f"mpcpack.{name}")
