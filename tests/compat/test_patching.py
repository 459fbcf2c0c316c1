import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import crypten  # noqa: F401  (importing it applies the patches)
import pytest
import torch

from mpcpack import MpcpackError, compat
from mpcpack.compat import importing, patching


def test_only_the_compiled_loops_may_be_missing_here():
    assert {patch.name for patch, _ in compat.skipped_patches()} <= {"compiled-loops"}
    assert all(patch.reason for patch in compat.active_patches())


def test_the_docs_list_exactly_the_patches():
    page = (Path(__file__).parents[2] / "docs" / "crypten.md").read_text()
    tables = "".join(re.findall(r"^\| Name \|.*?\n\n", page, re.MULTILINE | re.DOTALL))
    first_cells = "".join(re.findall(r"^\|[^|]+", tables, re.MULTILINE))
    listed = set(re.findall(r"`([a-z-]+)`", first_cells))
    assert listed == {"import", *(patch.name for patch in patching._registered)}


@pytest.fixture
def no_patches(monkeypatch):
    monkeypatch.delenv("MPCPACK_NO_SPEEDUPS", raising=False)
    for name in ("_registered", "_active", "_skipped"):
        monkeypatch.setattr(patching, name, [])


def test_a_speed_up_that_fails_half_way_steps_aside(no_patches):
    library = SimpleNamespace(draw=abs)

    patching.Patch("quick-draws", "It is slow.", "speed-up").instead(library, "draw", "gone")(round)
    patching.apply_patches()
    [(patch, cause)] = compat.skipped_patches()
    assert (patch.name, cause) == ("quick-draws", "AttributeError: gone")
    assert library.draw is abs
    assert compat.active_patches() == ()


def test_a_repair_that_fails_is_named_with_the_tested_versions(no_patches):
    patching.Patch("moved-function", "It moved.").instead("torch", "no_such_function")(round)
    with pytest.raises(ImportError) as caught:
        patching.apply_patches()
    assert isinstance(caught.value, MpcpackError)
    for part in "'moved-function'", torch.__version__, "no_such_function", *patching.TESTED_TORCH:
        assert part in str(caught.value)


def test_only_an_import_that_torch_breaks_is_blamed_on_torch():
    with pytest.raises(MpcpackError, match="repair 'import'"), importing.missing_torch_modules():
        __import__("torch.no_such_module")
    with pytest.raises(ModuleNotFoundError), importing.missing_torch_modules():
        __import__("no_such_dependency")


def test_replacing_restores_static_and_inherited_methods():
    class Base:
        @staticmethod
        def one():
            return 1

    class Child(Base):
        pass

    with patching.replacing(Child, one=lambda: 2):
        assert (Child().one(), Base.one()) == (2, 1)
    assert "one" not in vars(Child)


WITHOUT_THE_EXPORTER = """
import sys
import mpcpack.compat
assert "torch" not in sys.modules

import torch.onnx
for name in ("symbolic_helper", "utils"):
    vars(torch.onnx).pop(name, None)
    sys.modules[f"torch.onnx.{name}"] = None
del torch.onnx.OperatorExportTypes

import crypten
assert sys.modules["torch.onnx.utils"] is None
assert not hasattr(torch.onnx, "symbolic_helper")
assert not hasattr(torch.onnx, "OperatorExportTypes")
crypten.init()
print(crypten.cryptensor([-1.0, 2.0]).relu().get_plain_text().tolist())
crypten.uninit()
"""


def test_crypten_imports_and_runs_without_the_torchscript_exporter():
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_EXPORTER],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert run.stdout.splitlines()[-1:] == ["[0.0, 2.0]"], run.stderr
