import subprocess
import sys
import threading
from pathlib import Path

import crypten
import pytest
import torch
from crypten.mpc import MPCTensor

import mpcpack
from mpcpack.compat.stubs import Protocols, observing


def test_observers_run_in_their_declared_order_whichever_came_first():
    seen = []

    def noting(name):
        def hook(run, *args):
            seen.append(name)
            return run(*args)

        return observing(name, [(Protocols, "run", hook)])

    for names in ("leaks", "fingerprints"), ("fingerprints", "leaks"):
        with noting(names[0]), noting(names[1]):
            assert Protocols.run("abs", abs, -1) == 1
    Protocols.run("abs", abs, -1)
    assert seen == ["leaks", "fingerprints"] * 2


def test_a_method_without_a_stub_cannot_be_observed():
    with pytest.raises(LookupError, match="cuda"), observing("leaks", [(MPCTensor, "cuda", id)]):
        pass


def test_a_simulation_that_overlaps_another_is_refused_and_leaves_nothing():
    inside, refused = threading.Event(), threading.Event()

    def slow(x):
        inside.set()
        refused.wait(60)
        return x

    before = dict(vars(MPCTensor)), crypten.is_initialized()
    thread = threading.Thread(target=mpcpack.simulate, args=(slow, torch.ones(1)))
    thread.start()
    inside.wait(60)
    try:
        with pytest.raises(mpcpack.MpcpackError, match="Another thread"):
            mpcpack.simulate(lambda x: x, torch.ones(1))
    finally:
        refused.set()
        thread.join()
    assert (dict(vars(MPCTensor)), crypten.is_initialized()) == before


@pytest.mark.parametrize(
    "source",
    [
        "import crypten\ncrypten.init = None",
        "from torch import Tensor as T\nsetattr(T, 'abs', None)",
        "from mpcpack.compat.patching import replacing",
    ],
)
def test_lint_fails_on_a_patch_outside_compat(tmp_path, source):
    lint = [sys.executable, Path(__file__).parents[2] / ".ci/lint_patches.py", tmp_path]
    (tmp_path / "compat").mkdir()
    (tmp_path / "compat/repair.py").write_text(source)
    assert subprocess.run(lint, capture_output=True).returncode == 0
    (tmp_path / "other.py").write_text(source)
    assert b"other.py:" in subprocess.run(lint, capture_output=True).stdout
