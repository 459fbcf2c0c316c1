"""A user's function as bytes, for another process of the same launcher."""

import io
import marshal
import pickle
import sys
from collections.abc import Callable
from contextlib import closing
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from mpcpack.compat.job_pickling import JobPickler
from mpcpack.packing.encrypted import refuse_encrypted


class ByValuePickler(JobPickler):
    _namesakes: tuple[ModuleType, ...] = ()

    def take_along(self, module: str) -> None:
        """Until `close`. cloudpickle's list is by name, and in a rank a test has no real module."""
        if module not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(namesake := ModuleType(module))
            self._namesakes += (namesake,)

    def close(self) -> None:
        for namesake in self._namesakes:
            cloudpickle.unregister_pickle_by_value(namesake)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is CodeType:  # cloudpickle would drop the file name that errors point to
            return marshal.loads, (marshal.dumps(obj),)
        refuse_encrypted(obj)
        return super().reducer_override(obj)


class Pickled:
    """Stands for `value`, and is unpickled only when called. `module` goes along by value.

    That is the user's script or test, which the other process must not import.
    """

    def __init__(self, value: Callable[..., Any], module: str | None) -> None:
        file = io.BytesIO()
        with closing(ByValuePickler(file)) as pickler:
            if module is not None and module in sys.modules:
                pickler.take_along(module)
            pickler.dump(value)
        self.data = file.getvalue()

    def __call__(self, *args: Any) -> Any:
        return pickle.loads(self.data)(*args)
