"""The golden files were pickled by the first release, whose modules had other paths."""

import pkgutil
from pathlib import Path

import crypten
import pytest
import torch

import mpcpack
from mpcpack._moved import _MOVED
from mpcpack.compat.files.unpickling import full_name, registered_classes
from mpcpack.numerics import DualArray, Quantizer

GOLDEN = Path(__file__).parent / "golden"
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


def test_a_moved_class_loads_once_it_is_registered_or_pickles_are_allowed(monkeypatch):
    def load(**options):
        return mpcpack.simulate(lambda: crypten.load(GOLDEN / "quantizer-v1.pt", **options))

    assert load(allow_pickle=True)["quantizer"].n_bits == 4
    monkeypatch.setitem(registered_classes(), full_name(Quantizer), Quantizer)
    assert load()["quantizer"].n_bits == 4


@pytest.mark.parametrize(("old", "new"), _MOVED.items())
def test_an_old_name_leads_to_the_new_one(old, new):
    before, now = (pkgutil.resolve_name(f"mpcpack.{name}") for name in (old, new))
    if ":" in old:
        assert before is now
    else:
        name = next(name for name in vars(now) if not name.startswith("_"))
        assert getattr(before, name) is getattr(now, name)
