from pathlib import Path

import crypten
import pytest
import torch
from torch import nn

import mpcpack
from mpcpack import PackError, convert, pack_model, unpack_model
from mpcpack.packing.values import pack_document, unpack_document
from mpcpack.weights import Int8, Pipeline, Zstd

GOLDEN = Path(__file__).parent / "golden"


def test_every_model_unpacks_to_the_same_function_and_bytes(case, flatten):
    packed, inputs = pack_model(case.model.eval(), case.inputs(1)), case.inputs(3)
    model = unpack_model(packed)
    torch.testing.assert_close(flatten(model(*inputs)), case.expected(inputs), rtol=0, atol=1e-5)
    assert pack_model(model) == packed


def test_a_model_is_unpacked_trained_packed_again_and_sent_on(parties2):
    original, x = nn.Linear(3, 1), torch.randn(8, 3)

    def train_one_step(packed):
        model = unpack_model(packed).encrypt()
        model(crypten.cryptensor(x)).mean().backward()
        model.update_parameters(0.5)
        return pack_model(model.decrypt())

    packed = pack_model(original, x)
    for _ in range(2):
        packed = parties2.run(train_one_step, packed)[0]
    trained = unpack_model(packed).to_pytorch(nn.Linear(3, 1))
    torch.testing.assert_close(trained.weight, original.weight - x.mean(0), rtol=0, atol=1e-3)


def native_model():
    shared = crypten.nn.Linear(4, 4)
    graph = crypten.nn.Graph("x", "sum")
    graph.add_module("body", crypten.nn.Sequential(shared, crypten.nn.ReLU6(), shared), ["x"])
    graph.add_module("sum", crypten.nn.Add(), ["body", "x"])
    return crypten.nn.Sequential(
        *(
            crypten.nn.Conv2d(1, 4, 3, padding=1),
            crypten.nn.BatchNorm2d(4),
            crypten.nn.MaxPool2d(2),
        ),
        *(crypten.nn.Flatten(), graph, convert(nn.LayerNorm(4), torch.ones(1, 4))),
    ).eval()


def test_cryptens_own_containers_travel(encrypted):
    model, x = native_model(), torch.randn(3, 1, 2, 2)
    unpacked = unpack_model(pack_model(model))
    assert [type(m) for m in unpacked.modules()] == [type(m) for m in model.modules()]
    torch.testing.assert_close(unpacked.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(encrypted(unpacked, x), encrypted(model, x), rtol=0, atol=0.01)


def test_module_lists_and_dicts_travel():
    model = crypten.nn.ModuleDict({"layers": crypten.nn.ModuleList([crypten.nn.Linear(2, 3)])})
    assert unpack_model(pack_model(model))["layers"][0].weight.equal(model["layers"][0].weight)


def test_a_class_of_ones_own_is_refused_by_name():
    class Mine(crypten.nn.Linear):
        pass

    with pytest.raises(PackError, match="Cannot pack 1: Mine is not one of"):
        pack_model(crypten.nn.Sequential(crypten.nn.ReLU(), Mine(2, 2)))


def test_an_encrypted_model_is_refused(parties2):
    def pack_shares():
        with pytest.raises(TypeError, match="save_shares"):
            pack_model(crypten.nn.Linear(2, 2).encrypt())

    parties2.run(pack_shares)


def test_a_codec_shrinks_the_weights_and_spares_masks(model_of):
    model = model_of(lambda m, x: (m.fc(x) + m.mask).softmax(-1), fc=nn.Linear(200, 200))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]).repeat(100))
    x = torch.randn(2, 200)
    packed = pack_model(model, x, codec=Pipeline(Int8(), Zstd()))
    assert len(packed) < len(pack_model(model, x)) / 3
    torch.testing.assert_close(unpack_model(packed)(x), model(x), rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=2), "Upgrade mpcpack"),
        (lambda d: d["weights"].popitem(), "do not match"),
        (lambda d: d.pop("structure"), "malformed"),
        (lambda d: d["structure"]["modules"][0].update({"class": "os.system"}), "malformed"),
        (lambda d: d["structure"]["modules"][0]["settings"].update(encrypt=1), "not a setting"),
        (
            lambda d: d["structure"]["modules"][0]["settings"].update(reduction_fn="reveal"),
            "reduction",
        ),
        (lambda d: d["structure"]["modules"][0]["children"].update(loop=0), "malformed"),
        (lambda d: d["structure"]["modules"][-2].update(graph=b"\xff\xff"), "malformed"),
    ],
)
def test_a_malformed_document_is_a_pack_error(change, message):
    document = unpack_document(pack_model(native_model()), "model")
    change(document)
    with pytest.raises(PackError, match=message):
        unpack_model(pack_document("model", document))


def test_other_bytes_are_a_pack_error():
    packed = pack_model(crypten.nn.Linear(2, 2))
    for wrong in (packed[:-1], mpcpack.pack_values([1]), b"nothing"):
        with pytest.raises(PackError):
            unpack_model(wrong)


@pytest.mark.parametrize("name", ["converted-v1.mpcpack", "modules-v1.mpcpack"])
def test_version_1_files_stay_readable(name, encrypted):
    """Each is relu(x @ [[1, 3], [2, -4]] + [0.5, 0])."""
    model = unpack_model((GOLDEN / name).read_bytes())
    assert encrypted(model, torch.tensor([[1.0, 1.0]]))[0].tolist() == [[3.5, 0]]


def test_modules_that_repeat_each_other_without_bound_are_refused():
    document = unpack_document(pack_model(crypten.nn.Sequential(crypten.nn.ReLU())), "model")
    records = document["structure"]["modules"]
    for place in range(2, 80):
        records.append(records[1] | {"children": {"a": place - 1, "b": place - 2}})
    with pytest.raises(PackError, match="without bound"):
        unpack_model(pack_document("model", document))
