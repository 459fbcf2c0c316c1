"""Lets `import crypten` get past the torch internals that it names."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_REGISTRATION = "torch.onnx._internal.registration"


@contextmanager
def missing_torch_modules() -> Iterator[None]:
    """CrypTen imports a registry that torch has moved, and never uses it."""
    import torch.onnx  # noqa: F401  (an older torch brings the real module with it)

    if _REGISTRATION in sys.modules:
        yield
        return
    stand_in = sys.modules[_REGISTRATION] = ModuleType(_REGISTRATION)
    vars(stand_in)["registry"] = None
    try:
        yield
    finally:
        del sys.modules[_REGISTRATION]
