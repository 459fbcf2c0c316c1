"""Installs mpcpack as a user would, in a new environment outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SCRIPT = """
import crypten, torch
crypten.init()
model = crypten.nn.from_pytorch(torch.nn.Tanh(), torch.zeros(1)).encrypt()
print(round(model(crypten.cryptensor(torch.ones(1))).get_plain_text().item(), 2))
"""
TEST = """
import crypten, pytest, torch

@pytest.mark.mpc(world_size=[2, 3])
def test_sum(party):
    mine = torch.tensor(float(party.rank))
    total = sum(crypten.cryptensor(mine, src=rank) for rank in range(party.world_size))
    assert total.get_plain_text() == sum(range(party.world_size))
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_works_away_from_the_checkout(tmp_path, source):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1200)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "env")
    programs = tmp_path / "env/bin"
    package = f"git+file://{ROOT}"
    if source == "wheel":
        run(programs / "pip", "wheel", "--no-deps", "--wheel-dir", "wheels", ROOT)
        (package,) = (tmp_path / "wheels").iterdir()
    run(programs / "pip", "install", "--constraint", ROOT / "constraints.txt", package)
    run(programs / "pip", "check")
    installed = run(programs / "pip", "show", "--files", "mpcpack")
    assert all(name in installed for name in ("py.typed", "LICENSE", "mpcpack_hook.pth"))

    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "test_own.py").write_text(TEST)
    assert "6 x 7 = 42" in run(programs / "mpcpack", "doctor")
    assert run(programs / "python", "script.py") == "0.76\n"
    assert "[rank 1] 0.76" in run(programs / "mpcpack", "run", "script.py")
    assert "2 passed" in run(programs / "pytest", "-n", "2")
