import os

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

from mpcpack.cli import main
from mpcpack.errors import PackError
from mpcpack.weights.declassifying import declassify


@pytest.fixture
def model(build, normal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return build(
        """g (float[1,20] x) => (float[20] y) {
            a = MatMul(x, first)
            b = MatMul(a, second)
            y = Reshape(b, shape)
        }""",
        first=normal(20, 20),
        second=normal(20, 20),
        shape=[20],
    )


def save_external(model, path="in.onnx", *, one_file=True, location="in.data"):
    onnx.save(
        model, path, save_as_external_data=True, all_tensors_to_one_file=one_file, location=location
    )


def files(folder="."):
    return {entry.name: entry.stat().st_mtime_ns for entry in os.scandir(folder)}


def test_doc_strings_metadata_and_training_info_are_gone_at_every_depth(build, declassified):
    model = build(
        """g (float[1] x) => (float[1] y) <bool yes = {1}> {
            y = If(yes) <then_branch = a () => (float[1] t) { t = local.Same(x) },
                         else_branch = b () => (float[1] e) { e = Identity(x) }>
        }
        <domain: "local", opset_import: ["": 21]>
        Same (a) => (b) { b = Identity(a) }"""
    )
    graph, function = model.graph, model.functions[0]
    branch = graph.node[0].attribute[0].g
    for part in (model, graph, graph.input[0], graph.initializer[0], branch, branch.node[0]):
        part.doc_string = "SECRET"
        part.metadata_props.add(key="path", value="SECRET")
    function.doc_string = function.node[0].doc_string = "SECRET"
    graph.node[0].attribute[0].doc_string = model.producer_name = model.domain = "SECRET"
    model.training_info.add().algorithm.name = "SECRET"
    model.MergeFromString(b"\xfa\x3e\x06SECRET")  # a field that this onnx does not know
    assert b"SECRET" not in declassified(model)[1].SerializeToString()


@pytest.mark.parametrize(
    ("given", "asked", "written"),
    [
        ("one-file", None, ["out.onnx.data"]),
        ("per-tensor", None, ["out.onnx.0.data", "out.onnx.1.data"]),
        ("per-tensor", "one-file", ["out.onnx.data"]),
        ("inline", "per-tensor", ["out.onnx.0.data", "out.onnx.1.data"]),
        ("one-file", "inline", []),
    ],
)
def test_external_data_is_written_beside_the_output(
    model, assert_runs_alike, given, asked, written
):
    secrets = [tensor.raw_data[:16] for tensor in model.graph.initializer[:2]]
    if given == "inline":
        onnx.save(model, "in.onnx")
    else:
        save_external(model, one_file=given == "one-file")
    before = files()
    declassify("in.onnx", "out.onnx", external_data=asked)
    assert files().items() >= before.items()
    assert sorted(files().keys() - before.keys()) == ["out.onnx", *written]
    assert_runs_alike("in.onnx", "out.onnx")
    stored = onnx.load("out.onnx").SerializeToString()
    assert not any(secret in stored for secret in secrets)


def test_links_as_in_a_hub_snapshot_are_followed(model):
    save_external(model)
    os.mkdir("snapshot")
    for name in ("in.onnx", "in.data"):
        os.symlink(f"../{name}", f"snapshot/{name}")
    declassify("snapshot/in.onnx", "out.onnx")
    assert numpy_helper.to_array(onnx.load("out.onnx").graph.initializer[0]).shape == (20, 20)


@pytest.mark.parametrize("out", ["in.onnx", "link", "old.data", "old"])
def test_not_even_force_writes_over_the_model_or_its_data(model, out):
    save_external(model, location="old.data")
    os.symlink("in.onnx", "link")
    before = files()
    with pytest.raises(FileExistsError, match="would replace the input"):
        declassify("in.onnx", out, overwrite=True)
    assert files() == before


@pytest.mark.parametrize("existing", ["out.onnx", "out.onnx.data"])
def test_outputs_are_replaced_only_on_request(model, tmp_path, assert_runs_alike, existing):
    save_external(model)
    (tmp_path / existing).write_text("precious")
    before = files()
    with pytest.raises(FileExistsError, match="--force"):
        declassify("in.onnx", "out.onnx")
    assert files() == before
    declassify("in.onnx", "out.onnx", overwrite=True)
    assert_runs_alike("in.onnx", "out.onnx")


@pytest.mark.parametrize("location", ["../in.data", "{tmp}/in.data"])
def test_data_outside_the_models_folder_is_not_read(model, tmp_path, location):
    save_external(model)
    model.graph.initializer[0].external_data[0].value = location.format(tmp=tmp_path)
    os.mkdir("inner")
    (tmp_path / "inner/in.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(PackError, match="outside the model's folder"):
        declassify("inner/in.onnx", "out.onnx")


def test_every_truncation_of_a_model_is_refused(build, tmp_path):
    model = build("g (float[1] x) => (float[1] y) { y = Add(x, b) }", b=np.float32([0.3]))
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for size in range(len(whole)):
        (tmp_path / "in").write_bytes(whole[:size])
        with pytest.raises(PackError, match="truncated"):
            declassify(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate("in.data", 2000), "in.data is truncated"),
        (lambda: os.remove("in.data"), "in.data is missing"),
        (lambda: os.replace("in.data", "in.onnx"), "neither an ONNX nor a packed model"),
        (lambda: os.remove("in.onnx"), "no file"),
    ],
)
def test_the_command_fails_with_one_line_and_writes_nothing(model, damage, message):
    save_external(model)
    damage()
    before = files()
    result = CliRunner().invoke(main, ["declassify", "in.onnx", "-o", "out.onnx"])
    assert result.exit_code == 1
    (error,) = result.output.splitlines()
    assert message in error
    assert files() == before


def test_the_command_lists_what_it_kept_and_repeats_under_a_seed(model, tmp_path):
    onnx.save(model, "in.onnx")
    for out in "ab":
        result = CliRunner().invoke(main, ["declassify", "in.onnx", "-o", out, "--seed", "3"])
        assert "shape  int64[1]  shape of Reshape" in result.output
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
