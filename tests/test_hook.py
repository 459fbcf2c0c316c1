"""The start-up hook, in interpreters of their own."""

import os
import subprocess
import sys

import pytest

LOADED = "import sys; print(*sorted(n for n in sys.modules if 'mpcpack' in n or n == 'torch'))"


def run(code, **environment):
    command, environment = [sys.executable, "-c", code], {**os.environ, **environment}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(("switch", "loaded"), [("0", "_mpcpack_hook"), ("1", "")])
def test_start_up_loads_only_the_hook_and_a_variable_turns_that_off(switch, loaded):
    assert run(LOADED, MPCPACK_NO_HOOK=switch) == loaded


def test_crypten_converts_a_model_without_an_import_of_mpcpack_and_starts_no_process():
    code = (
        "import crypten, psutil, torch\n"
        "model = crypten.nn.from_pytorch(torch.nn.ReLU(), torch.zeros(2))\n"
        "print(model(torch.tensor([-1.0, 2.0])).tolist(), psutil.Process().children())"
    )
    assert run(code) == "[0.0, 2.0] []"


def test_a_script_that_will_launch_has_its_fork_server_early():
    code = (
        "import crypten, psutil\n"
        "print(len(psutil.Process().children()))\n"
        "def later():\n    import mpcpack\n    mpcpack.launch(print)"
    )
    assert run(code) == "1"
