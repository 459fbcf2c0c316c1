"""The peer in the benchmarks: CrypTen as released, with only its import repaired.

    import plain_crypten
    seconds = plain_crypten.call(measure, 512)   # measure(512), in a new interpreter

The function must be at the top level of a script. The new interpreter loads that script, so the
script must import mpcpack only inside the functions that need it: importing mpcpack installs the
hook that repairs and speeds up CrypTen. Arguments and results are JSON.
"""

import inspect
import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any


def environment() -> dict[str, str]:
    """The environment of an interpreter that starts without mpcpack's hook."""
    return {**os.environ, "MPCPACK_NO_HOOK": "1", "GLOO_SOCKET_IFNAME": "lo"}


def import_crypten() -> ModuleType:
    """Imports CrypTen, giving it a stand-in for the registry that torch has moved."""
    import torch.onnx  # noqa: F401

    registration = ModuleType("torch.onnx._internal.registration")
    vars(registration)["registry"] = None
    sys.modules.setdefault(registration.__name__, registration)
    import crypten

    return crypten


def call(function: Callable[..., Any], *args: Any, timeout: float = 900) -> Any:
    """Returns `function(*args)` from a new interpreter that has imported plain CrypTen."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        request = [inspect.getfile(function), function.__name__, json.dumps(args), str(result)]
        command = [sys.executable, __file__, *request]
        subprocess.run(command, env=environment(), timeout=timeout, check=True)
        return json.loads(result.read_text())


def _serve(script: str, name: str, args: str, result: str) -> None:
    import_crypten()
    value = runpy.run_path(script)[name](*json.loads(args))
    if "mpcpack.compat" in sys.modules:
        raise RuntimeError(f"{script} loaded mpcpack's patches, so this was not plain CrypTen")
    Path(result).write_text(json.dumps(value))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
