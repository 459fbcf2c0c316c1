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


def test_crypten_compiles_when_warnings_are_errors():
    code = (
        "import importlib.machinery as machinery, warnings, torch\n"
        "cached = machinery.SourceFileLoader.get_code\n"
        "def get_code(loader, name):\n"
        "    if name != 'crypten.nn.module': return cached(loader, name)\n"
        "    return loader.source_to_code(loader.get_data(loader.path), loader.path)\n"
        "machinery.SourceFileLoader.get_code = get_code\n"
        "warnings.filterwarnings('error', '.*invalid escape')\n"
        "import crypten\n"
        "print(crypten.__version__)"
    )
    assert run(code) == "0.4.1"


def test_every_public_name_loads_from_a_bare_import_which_loads_no_torch():
    code = (
        "import mpcpack, sys\n"
        "print('torch' in sys.modules)\n"
        "for name in ('numerics', 'testing', 'utils', 'weights'):\n"
        "    module = getattr(mpcpack, name)\n"
        "    print(all(getattr(module, n) for n in module.__all__), name in mpcpack.__all__)\n"
        "print(all(getattr(mpcpack, each) for each in mpcpack.__all__))"
    )
    assert run(code).split() == ["False", *["True", "False"] * 4, "True"]
