import crypten
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import mpcpack
from mpcpack.cli import main
from mpcpack.weights import Int8, Pipeline, Zstd, create_delta


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that what the command adds is undone

    def run(*arguments, fails=False):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == int(fails), result.output
        return " ".join(result.output.split())

    return run


def test_convert_checks_or_packs_an_onnx_file(command, export, tmp_path):
    model, x = nn.Linear(3, 2), torch.ones(1, 3)
    export(model, (x,), tmp_path / "m.onnx")
    assert "m.onnx converts" in command("convert", "m.onnx")
    command("convert", "m.onnx", "-o", "m.mpcpack")
    torch.testing.assert_close(
        mpcpack.unpack_model((tmp_path / "m.mpcpack").read_bytes())(x), model(x)
    )
    assert "--force" in command("convert", "m.onnx", "-o", "m.mpcpack", fails=True)
    command("convert", "m.onnx", "-o", "m.mpcpack", "--force")
    assert "replace the input" in command(
        "convert", "m.onnx", "-o", "m.onnx", "--force", fails=True
    )


def test_convert_lists_what_is_unsupported_and_writes_nothing(command, export, model_of, tmp_path):
    model = nn.Sequential(model_of(lambda _, x: x.atan()), model_of(lambda _, x: x.acos()))
    export(model, (torch.ones(2),), tmp_path / "m.onnx")
    output = command("convert", "m.onnx", "-o", "out", fails=True)
    assert (
        "Atan: the operator is not supported (in 0) Acos: the operator is not supported (in 1)"
        in output
    )
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_convert_builds_a_torch_model_from_a_file(command, tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef make(): return torch.nn.Embedding(5, 2)")
    model, ids = nn.Embedding(5, 2), torch.tensor([[4, 0]])
    torch.save(model.state_dict(), tmp_path / "w.pt")
    command("convert", "net.py:make", "--input", "1,3:int64", "--weights", "w.pt", "-o", "out")
    torch.testing.assert_close(
        mpcpack.unpack_model((tmp_path / "out").read_bytes())(ids), model(ids)
    )
    for arguments, message in [
        (["net.py"], "net.py:Net"),
        (["net.py:make"], "--input 1,784"),
        (["net.py:make", "--input", "1;3"], "Write it like"),
        (["net.py:other", "--input", "1"], "called 'other'"),
        (["net.py:make", "--input", "1", "--weights", "net.py"], "as the model's state dict"),
        (["missing.onnx"], "missing.onnx"),
    ]:
        assert message in command("convert", *arguments, fails=True)


class Unpicklable:
    def __reduce__(self):
        return pytest.fail, ("inspect unpickled it",)


@pytest.mark.parametrize(
    ("pack", "phrases"),
    [
        (
            lambda: mpcpack.pack_values({"x": torch.ones(2, 3), "n": [7, b"ab"]}),
            ["values", "x float32[2, 3]", "n[0] int 7", "n[1] 2 bytes"],
        ),
        (lambda: mpcpack.pack_values([Unpicklable()]), ["pickled Unpicklable", "allow_pickle"]),
        (lambda: mpcpack.pack_values(crypten.nn.Linear(3, 2)), ["weights.bias float32[2]"]),
        (lambda: mpcpack.pack_values({"\x1b[2J": 1}), ["\\x1b[2J"]),
        (
            lambda: mpcpack.pack_model(nn.Linear(3, 2), torch.ones(1, 3), codec=Int8()),
            ["model", "input [1, 3]", "Gemm x1", "8 numbers in 2 tensors", "codecs int8"],
        ),
        (lambda: mpcpack.pack_model(crypten.nn.Sequential(crypten.nn.ReLU())), ["ReLU x1"]),
        (lambda: Pipeline(Int8(), Zstd()).encode({"w": torch.ones(9)}), ["codecs int8, zstd"]),
        (lambda: mpcpack.pack_values(list(range(50))), ["and 10 more"]),
    ],
)
def test_inspect_describes_packed_bytes(command, tmp_path, pack, phrases):
    (tmp_path / "file").write_bytes(pack())
    output = command("inspect", "file")
    assert [phrase for phrase in phrases if phrase not in output] == []


def test_inspect_describes_shares_without_their_numbers(command, tmp_path, parties2):
    def save():
        x = crypten.cryptensor(torch.ones(2, 3))
        mpcpack.save_shares({"x": x, "note": "private"}, tmp_path / "saved")
        return x.share[0, 0].item()

    share = parties2.run(save)[1]
    output = command("inspect", str(max((tmp_path / "saved").iterdir())))
    assert "rank 1 of 2" in output
    assert "arithmetic [2, 3]" in output
    assert str(share) not in output
    assert "private" not in output


def test_inspect_describes_a_delta_and_notices_damage(command, tmp_path):
    (tmp_path / "base").write_bytes(b"a" * 1000)
    (tmp_path / "tuned").write_bytes(b"b" * 1200)
    create_delta(tmp_path / "base", tmp_path / "tuned", tmp_path / "delta")
    assert "1,200 bytes, of which 200 have no base" in command("inspect", "delta")
    for packed in ((tmp_path / "delta").read_bytes(), mpcpack.pack_values(torch.ones(9))):
        (tmp_path / "damaged").write_bytes(packed[:-1] + bytes([packed[-1] ^ 1]))
        assert "checksum" in command("inspect", "damaged", fails=True)
    assert "not packed by mpcpack" in command("inspect", "base", fails=True)
