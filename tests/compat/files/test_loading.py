import io
import os
import pickle
import sys
from pathlib import Path
from types import ModuleType

import crypten
import numpy as np
import pytest
import torch
from crypten.common import serial
from torch import nn

from mpcpack import per_rank

X = torch.tensor([[1.5, -2.0], [0.25, 4.0]])
SECRET = 1234.5


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    crypten.save(value, file)
    file.seek(0)
    return crypten.load(file, **options)


def test_saved_tensors_load_with_their_precision_and_kind(warm):
    def party():
        x = crypten.cryptensor(X, precision=20, requires_grad=True)
        values = {"x": x, "doubled": x * 2, "binary": x.detach().to(crypten.mpc.binary)}
        return {name: value.get_plain_text() for name, value in saved_and_loaded(values).items()}

    expected = {"x": X, "doubled": X * 2, "binary": X}
    torch.testing.assert_close(warm(2).run(party), [expected] * 2)


def test_a_saved_encrypted_model_and_its_state_dict_load(warm):
    def party():
        def new_model():
            layers = crypten.nn.Linear(2, 3), crypten.nn.BatchNorm1d(3)
            return crypten.nn.Sequential(*layers).encrypt()

        model, restored = new_model(), new_model()
        model(crypten.cryptensor(X))  # moves the running statistics
        restored.load_state_dict(saved_and_loaded(model.state_dict()))
        models = model, saved_and_loaded(model), restored
        return [each.eval()(crypten.cryptensor(X)).get_plain_text() for each in models]

    before, *after = warm(2).run(party)[0]
    torch.testing.assert_close(after, [before] * 2, atol=5e-3, rtol=0)


def test_a_decrypted_batchnorm_is_all_plaintext(warm):
    def party():
        model = crypten.nn.BatchNorm1d(2).encrypt()
        model(crypten.cryptensor(X))
        return model.eval().decrypt()

    model = warm(2).run(party)[0]
    expected = (X - model.running_mean) / model.running_var.sqrt()
    torch.testing.assert_close(model(X), expected, atol=1e-3, rtol=0)


def test_a_converted_model_goes_from_one_party_to_saved_shares_and_back(warm):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 3)).eval()
    model[1].running_mean.fill_(-0.5)

    def party(given):
        model = crypten.load_from_party(preloaded=given, src=1)
        loaded = saved_and_loaded(crypten.nn.from_pytorch(model, X).encrypt(src=1))
        return loaded(crypten.cryptensor(X)).get_plain_text()

    results = warm(2).run(party, per_rank(None, model))
    torch.testing.assert_close(results, [model(X).detach()] * 2, atol=1e-2, rtol=0)


@pytest.fixture
def users_module(monkeypatch):
    module = ModuleType("users_models")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    source = """
import crypten, torch
constructed = []
class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        constructed.append(self)
        self.layer = torch.nn.Linear(2, 1)
class Secure(crypten.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.twin = crypten.nn.Linear(2, 1), Plain()
"""
    exec(source, vars(module))
    return module


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def test_a_programs_own_model_classes_load_without_running_their_code(users_module, tmp_path):
    model = users_module.Secure()
    torch.save([model, Calls(users_module.Plain)], tmp_path / "model.pt")
    loaded, _ = crypten.load(tmp_path / "model.pt")
    assert (type(loaded), type(loaded.twin)) == (users_module.Secure, users_module.Plain)
    assert torch.equal(loaded.twin.layer.weight, model.twin.layer.weight)
    assert users_module.constructed == [model.twin]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_that_calls_a_function_is_refused_unless_pickle_is_allowed(tmp_path, zipped):
    file, trace = tmp_path / "model.pt", tmp_path / "trace"
    torch.save(Calls(os.mkdir, str(trace)), file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(pickle.UnpicklingError, match=r"posix\.mkdir"):
        crypten.load(file)
    assert not trace.exists()
    crypten.load(file, allow_pickle=True)
    assert trace.exists()


def test_loading_leaves_torchs_allow_list_as_it_was(tmp_path):
    torch.save(nn.Linear(1, 1), tmp_path / "layer.pt")
    crypten.load(tmp_path / "layer.pt")
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "layer.pt", weights_only=True)


def model_full_of_secrets():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2), nn.Tanh())
    model[2].weight = model[0].weight
    for tensor in model.state_dict().values():
        tensor.fill_(SECRET)
    model[0].weight.grad = torch.full((2, 2), SECRET)
    model[0].bias.note = torch.tensor(SECRET)
    model.statistics = {"means": [torch.tensor(SECRET), np.full(3, SECRET, dtype=np.float32)]}
    model.derived = model[0].bias * 1
    return model


def test_other_parties_get_a_models_structure_and_none_of_its_tensors(warm):
    def party():
        is_source = crypten.communicator.get().get_rank() == 1
        given = model_full_of_secrets() if is_source else None
        model = crypten.load_from_party(preloaded=given, src=1)
        tensors = [*model.state_dict().values(), *model.statistics["means"], model.derived]
        values = {value for tensor in tensors for value in tensor.flatten().tolist()}
        return repr(model), model.src, model[2].weight is model[0].weight, values

    parties = warm(2, record=True)
    description = repr(model_full_of_secrets())
    assert parties.run(party) == [
        (description, 1, True, {0}),
        (description, 1, True, {SECRET, int(SECRET)}),
    ]
    values = [event.value for event in parties.transcript[0]]
    received = b"".join(v if isinstance(v, bytes) else v.numpy().tobytes() for v in values)
    assert b"BatchNorm1d" in received
    assert np.float32(SECRET).tobytes() not in received


def test_a_tensor_and_a_model_class_load_from_one_partys_files(warm, tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu")

    def party():
        tensor = crypten.load_from_party(tmp_path / "tensor.pt", src=1).get_plain_text()
        stock = crypten.load_from_party(tmp_path / "stock.pt", src=1)
        own = crypten.load_from_party(preloaded=Net(), model_class=Net)
        return tensor.tolist(), repr(stock), type(own) is Net, own.block(torch.ones(3, 4)).shape

    stock = nn.Sequential(nn.Embedding(3, 2), nn.Dropout(), nn.LSTM(2, 2), nn.LayerNorm(2))
    torch.save(X, tmp_path / "tensor.pt")
    torch.save(stock, tmp_path / "stock.pt")
    assert warm(2).run(party) == [(X.tolist(), repr(stock), True, (3, 4))] * 2


def test_every_party_is_told_when_the_source_loads_something_else(warm):
    def party():
        with pytest.raises(TypeError) as caught:
            crypten.load_from_party(preloaded={"weight": X})
        return str(caught.value)

    at_source, elsewhere = warm(2).run(party)
    assert "not <class 'dict'>" in at_source
    assert "Rank 0 loaded something" in elsewhere


@pytest.mark.parametrize(
    "value",
    [
        torch.float16,
        torch.device("cpu"),
        torch.tensor([1.5], dtype=torch.bfloat16),
        nn.Parameter(X),
        nn.Sequential(nn.GELU(), nn.Dropout(), nn.ModuleList([nn.LayerNorm(2)])),
        (range(3), slice(1, 2), 1j, frozenset({1})),
    ],
    ids=lambda value: type(value).__name__,
)
def test_ordinary_values_pass_between_parties(warm, value):
    packed = pickle.dumps(value)

    def party():
        return repr(crypten.communicator.get().broadcast_obj(pickle.loads(packed), 0))

    assert warm(2).run(party) == [repr(value)] * 2


def test_a_peer_cannot_name_a_function_or_an_unregistered_class(users_module):
    for value in Calls(os.getcwd), users_module.Plain(), Path("."), Calls(torch.load, "x.pt"):
        with pytest.raises(ValueError, match=r"restricted.*register_safe_class"):
            serial.restricted_loads(pickle.dumps(value))


LAYER = b"ctorch.nn.modules.linear\nIdentity\n"


@pytest.mark.parametrize(
    "body",
    [
        LAYER + b")RK\x01\x85R",
        LAYER + b"N}X\x04\x00\x00\x00markK\x01s\x86b",
        LAYER + b")RK\x01K\x01s",
        LAYER + b")R}X\x0c\x00\x00\x00__setstate__" + LAYER + b")Rsb}b",
        b"(" + LAYER + b"o",
    ],
    ids=["calls a layer", "alters a class", "sets an item", "plants a method", "old opcode"],
)
def test_a_file_and_a_peer_are_refused_the_same_calls(body):
    header, tail = torch.serialization.MAGIC_NUMBER, pickle.dumps([], 2)
    header = b"".join(pickle.dumps(part, 2) for part in (header, 1001, {}))
    pickled = b"\x80\x02" + body + b"."
    with pytest.raises(pickle.UnpicklingError, match="The pickle"):
        serial.restricted_loads(pickled)
    with pytest.raises(pickle.UnpicklingError, match="The pickle"):
        crypten.load(io.BytesIO(header + pickled + tail))
    assert not hasattr(nn.Identity, "mark")


@pytest.mark.parametrize(
    "weights",
    [[SECRET, 2.0], {"age": [(SECRET,)]}, [np.float32(SECRET)], list(range(100))],
    ids=["list", "nested", "numpy", "quantized"],
)
def test_weights_in_python_containers_are_refused_before_anything_is_sent(warm, weights):
    def party(weights):
        model = nn.Sequential(nn.Upsample(scale_factor=(2.0, 1.5)), nn.Dropout(0.25))
        model.sizes = [784, 10]
        assert crypten.load_from_party(preloaded=model).sizes == [784, 10]
        model[1].weights = weights
        with pytest.raises(TypeError) as caught:
            crypten.load_from_party(preloaded=model)
        return str(caught.value)

    parties = warm(2, record=True)
    at_source, elsewhere = parties.run(party, per_rank(weights, None))
    assert "Dropout.weights" in at_source and "Keep them in a tensor" in at_source
    assert "Rank 0 loaded something" in elsewhere
    values = [event.value for event in parties.transcript[1]]
    assert b"weights" not in b"".join(
        v.numpy().tobytes() if torch.is_tensor(v) else v for v in values
    )
