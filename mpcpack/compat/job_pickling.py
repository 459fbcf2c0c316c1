"""The pickler under both launchers: cloudpickle, and what torch and transformers need besides."""

import copyreg
import pickle
import sys
import sysconfig
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from mpcpack.compat.tensor_pickling import reduce_torch

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MODELS, _TABLE = "transformers.modeling_utils", "_CAN_RECORD_REGISTRY"


class JobPickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        for reduce in (reduce_torch, _reduce_pretrained):
            if (reduced := reduce(obj)) is not NotImplemented:
                return reduced
        reduced = super().reducer_override(obj)
        is_copied = type(obj) is FunctionType and reduced is not NotImplemented
        if is_copied and (library := _library_of(obj)) is not None:
            # A library's closure, such as a model's hook, needs that library's state and no copy.
            make, (code, _, *parts), (attributes, slots), *rest = reduced
            state = attributes, {**slots, "__globals__": {}}
            return make, (code, _Globals(library), *parts), state, *rest
        return reduced


@dataclass(frozen=True)
class _Globals:
    module: ModuleType

    def __reduce__(self) -> Any:
        return vars, (self.module,)


def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or "-packages/" in file


def _library_of(function: FunctionType) -> ModuleType | None:
    """The installed module whose globals a function uses, if that is where it was made."""
    scope = function.__globals__
    name, file = str(scope.get("__name__")), scope.get("__file__")
    if name.partition(".")[0] in ("mpcpack", "__main__") or not (file and is_installed(file)):
        return None
    module = sys.modules.get(name)
    return module if getattr(module, "__dict__", None) is scope else None


def _reduce_pretrained(obj: Any) -> Any:
    """A transformers model enters its class in a table when it is made, which unpickling skips.

    Without that entry, the model gives None for its hidden states and attentions.
    """
    library: Any = sys.modules.get(_MODELS)
    if not (hasattr(library, _TABLE) and issubclass(type(obj), library.PreTrainedModel)):
        return NotImplemented
    make, *rest = obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    return (_new if make is copyreg.__newobj__ else make), *rest  # type: ignore[attr-defined]


def _new(kind: Any) -> Any:
    getattr(sys.modules[_MODELS], _TABLE).setdefault(str(kind), kind._can_record_outputs)
    return kind.__new__(kind)
