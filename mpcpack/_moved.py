"""Where to find what earlier releases pickled under another module path.

Every unpickler imports the module that a pickle names, so an import finder serves them all.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Below mpcpack: an old module, or one name of it, and the new one.
_MOVED = {
    "models.documents": "models.storage.documents",
    "numerics.agreement": "numerics.comparison.agreement",
    "numerics.comparison:Comparison": "numerics.comparison.comparing:Comparison",
    "numerics.comparison:Gradient": "numerics.comparison.comparing:Gradient",
    "numerics.comparison:compare": "numerics.comparison.comparing:compare",
    "numerics.monitor": "numerics.ranges.monitor",
    "numerics.program": "numerics.comparison.program",
    "numerics.quantized": "circuits",
    "numerics.quantized.circuit": "circuits.circuit",
    "numerics.quantized.dual": "circuits.dual",
    "numerics.quantized.fhe": "circuits.fhe",
    "numerics.quantized.graph": "circuits.graph",
    "numerics.quantized.graph:Step": "circuits.graph:Instruction",
    "numerics.quantized.mpc": "circuits.mpc",
    "numerics.quantized.quantizer": "circuits.quantizer",
    "numerics.recommendation": "numerics.comparison.recommendation",
    "numerics.records": "numerics.ranges.records",
    "numerics.records:Place": "numerics.ranges.records:CallSite",
    "numerics.simulation:simulate": "numerics.simulation.running:simulate",
    "runtime.shipping:_PerRank": "runtime.shipping.calls:PerRank",
    "runtime.shipping:per_rank": "runtime.shipping.calls:per_rank",
    "weights.pipeline:decode": "weights.chain:decode",
}


def _moved(module: str, name: str) -> tuple[str, str] | None:
    old = module.removeprefix("mpcpack.")
    new = _MOVED.get(f"{old}:{name}") or _MOVED.get(old)
    if new is None or old == module or name.startswith("__"):
        return None
    new_module, _, new_name = new.partition(":")
    return f"mpcpack.{new_module}", new_name or name


def current_name(dotted: str) -> str:
    module, _, name = dotted.rpartition(".")
    return ".".join(moved) if (moved := _moved(module, name)) else dotted


def moved_names(module: str) -> Callable[[str], Any]:
    """Makes the `__getattr__` of a module that names have left."""

    def find(name: str) -> Any:
        if (moved := _moved(module, name)) is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(import_module(moved[0]), moved[1])

    return find


class _OldModules:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        is_old = name.startswith("mpcpack.") and name.removeprefix("mpcpack.") in _MOVED
        return ModuleSpec(name, loader, is_package=True) if is_old else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = moved_names(module.__name__)


sys.meta_path.append(_OldModules())
