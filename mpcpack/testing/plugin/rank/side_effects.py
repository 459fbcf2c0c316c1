"""What a shared fixture changed in its rank that the next job would reset."""

import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import crypten
import torch
from crypten.config import cfg

from mpcpack.compat.parties import config_snapshot
from mpcpack.compat.settings import flatten


def _set_path(path: list[str]) -> None:
    sys.path[:] = path


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        del os.environ[name]
    else:
        os.environ[name] = value


def _settings() -> dict[tuple[Any, ...], Any]:
    """Each value under the function that sets it, and that function's other arguments."""
    return {
        (os.chdir,): os.getcwd(),
        (_set_path,): list(sys.path),
        (torch.set_default_dtype,): torch.get_default_dtype(),
        (torch.set_grad_enabled,): torch.is_grad_enabled(),
        (crypten.set_grad_enabled,): crypten.CrypTensor.AUTOGRAD_ENABLED,
        **{(_set_variable, name): value for name, value in os.environ.items()},
        **{(cfg.__setattr__, name): value for name, value in flatten(config_snapshot())},
    }


def _rebound(before: dict[str, Any], after: Any) -> dict[str, Any]:
    return {name: one for name, one in after.items() if before.get(name, before) is not one}


def with_side_effects(
    set_up: Callable[[], Any], namespace: dict[str, Any], cls: type | None
) -> Callable[[], Any]:
    """Runs `set_up`. The result gives its value, and first repeats what it changed."""
    attributes = vars(cls) if cls else {}
    before, old_globals, old_attributes = _settings(), dict(namespace), dict(attributes)
    value, after = set_up(), _settings()
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    new_globals = _rebound(old_globals, namespace)
    new_attributes = _rebound(old_attributes, attributes)

    def repeat() -> Any:
        present = _settings() if changed else {}
        for key in changed:
            if present.get(key) == before.get(key):  # or else a narrower fixture had the last word
                setter, *which = key
                setter(*which, after.get(key))
        module = sys.modules.get(namespace.get("__name__", ""))
        if module is not None and not inspect.ismodule(module):  # this job's copy of it
            vars(module).update(new_globals)
        for name, attribute in new_attributes.items():
            setattr(cls, name, attribute)
        return value

    return repeat
