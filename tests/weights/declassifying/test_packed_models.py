import crypten
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save

from mpcpack import pack_model, pack_values, unpack_model
from mpcpack.cli import main
from mpcpack.packing.values import pack_document
from mpcpack.weights import Ckks, Zstd, declassify

INPUT = torch.linspace(-1, 1, 24).reshape(2, 3, 4)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(3)
        self.head = torch.nn.Linear(4, 2)
        self.gain = torch.nn.Parameter(torch.tensor(0.5))
        self.register_buffer("mask", torch.ones(3, 4).tril())

    def forward(self, x):
        return (self.head(self.norm(x) * self.mask) * self.gain * 0.7312).reshape(-1, 6)


@pytest.fixture
def through(tmp_path):
    def run(packed, **options):
        (tmp_path / "in").write_bytes(packed)
        report = declassify(tmp_path / "in", tmp_path / "out", **options)
        stored = (tmp_path / "out").read_bytes()
        return report, stored, unpack_model(stored)

    return run


@pytest.mark.parametrize("codec", [None, Zstd()])
def test_a_converted_model_keeps_only_its_mask_and_shape(through, codec):
    network = Network().eval()
    report, stored, model = through(pack_model(network, INPUT, codec=codec))
    assert sorted(each.reason for each in report.kept) == ["mask", "shape of Reshape"]
    assert torch.tensor(0.7312).numpy().tobytes() not in stored
    for name, weight in model.weights().items():
        assert weight.data.equal(network.state_dict()[name]) == (name == "mask"), name
    output = model(INPUT)
    assert output.shape == (2, 6)
    assert output.isfinite().all()


class Masked(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mask", torch.full((3, 4), -1e9).triu(1))

    def forward(self, x):
        return (super().forward(x) + self.mask).softmax(-1)


@pytest.mark.parametrize("codec", [None, Zstd()])
def test_an_attention_mask_is_kept_though_it_lies_outside_the_codec(through, codec):
    report, _, model = through(pack_model(Masked(), INPUT, codec=codec))
    assert [(each.name, each.reason) for each in report.kept] == [("mask", "mask")]
    assert model(INPUT).triu(1).count_nonzero() == 0


def test_cryptens_own_layers_and_a_converted_one_among_them(through):
    converted = unpack_model(pack_model(torch.nn.Linear(4, 4), INPUT))
    original = crypten.nn.Sequential(crypten.nn.BatchNorm1d(3), converted, crypten.nn.Linear(4, 1))
    _, _, model = through(pack_model(original))
    before, after = original.state_dict(), model.state_dict()
    assert list(before) == list(after)
    assert not any(after[name].isclose(before[name]).all() for name in before)
    assert (after["0.running_var"] > 0).all()


def test_a_crypten_constant_stays_only_if_it_could_be_a_shape(through):
    constants = [crypten.nn.Constant(value) for value in ([2, -1], 0.7312, [0.3, 0.4])]
    report, _, _ = through(pack_model(crypten.nn.ModuleList(constants)))
    assert [each.shape for each in report.kept] == [(2,)]
    assert len(report.randomised) == 2


def test_an_encrypted_model_needs_its_key(through):
    codec = Ckks()
    packed = pack_model(crypten.nn.Linear(2, 2), codec=codec)
    with pytest.raises(ValueError, match="key"):
        through(packed)
    assert through(packed, key=codec.secret_key)[0].randomised == ("weight", "bias")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pack_model(crypten.nn.Linear(2, 2))[:-3], "truncated"),
        (lambda: pack_values(torch.ones(2)), "not a model"),
        (lambda: save({"w": torch.ones(2)}), "not packed by mpcpack"),
        (lambda: pack_document("model", {"version": 1}), "malformed"),
        (lambda: pack_document("model", {"version": 2}), "Upgrade"),
    ],
)
def test_other_packed_files_get_one_line(tmp_path, make, message):
    (tmp_path / "in").write_bytes(make())
    result = CliRunner().invoke(main, ["declassify", f"{tmp_path}/in", "-o", f"{tmp_path}/out"])
    (error,) = result.output.splitlines()
    assert result.exit_code == 1
    assert message in error
    assert not (tmp_path / "out").exists()
