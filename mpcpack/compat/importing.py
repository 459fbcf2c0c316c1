"""Lets `import crypten` get past the parts of torch's ONNX exporter that it names.

Only CrypTen's own converter uses them, and mpcpack replaces that. So whichever of them this torch
lacks gets a stand-in for as long as the import takes.
"""

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from mpcpack.compat.patching import repair_error

_REASON = "It imports parts of torch's TorchScript exporter that torch has moved or removed."

# Each module that CrypTen imports, with the names that it reads from it during the import.
_NEEDED: dict[str, dict[str, Any]] = {
    "torch.onnx": {"OperatorExportTypes": None},
    "torch.onnx.symbolic_helper": {"parse_args": lambda *_: lambda function: function},
    "torch.onnx.utils": {},
    "torch.onnx._internal.registration": {"registry": None},
}


def _lend(table: dict[str, Any], name: str, value: Any, loans: ExitStack) -> None:
    if name in table:
        loans.callback(table.__setitem__, name, table[name])
    else:
        loans.callback(table.pop, name, None)
    table[name] = value


def _provide(name: str, attributes: dict[str, Any], loans: ExitStack) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's notices of deprecation are meant for CrypTen
        try:
            module = importlib.import_module(name)
        except ImportError:
            module = ModuleType(name)
            _lend(sys.modules, name, module, loans)
            parent, _, child = name.rpartition(".")
            if sys.modules.get(parent):
                _lend(vars(sys.modules[parent]), child, module, loans)
        for attribute, value in attributes.items():
            if not hasattr(module, attribute):
                _lend(vars(module), attribute, value, loans)


@contextmanager
def missing_torch_modules() -> Iterator[None]:
    import torch  # noqa: F401  (if this fails, torch's own error says why)

    with ExitStack() as loans:
        try:
            for name, attributes in _NEEDED.items():
                _provide(name, attributes, loans)
            yield
        except Exception as error:
            if isinstance(error, ImportError) and (error.name or "").split(".")[0] != "torch":
                raise
            raise repair_error("import", _REASON, error) from error


@contextmanager
def old_escapes_allowed() -> Iterator[None]:
    """CrypTen's docstrings have invalid escapes. Uncompiled, and under -W error, they are fatal."""
    # catch_warnings would also undo the filters that torch and others set as they are imported.
    warnings.filterwarnings("ignore", ".*invalid escape sequence")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        if ours in warnings.filters:
            warnings.filters.remove(ours)  # type: ignore[attr-defined]
