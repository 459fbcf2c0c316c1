"""A change that a fixture made with MonkeyPatch or mock, to be made again in each rank."""

from types import ModuleType
from typing import Any, NamedTuple

import pytest

Step = str | tuple[Any]  # an attribute, or a key in a tuple


class Patch(NamedTuple):
    tool: str
    module: ModuleType
    path: tuple[Step, ...]
    value: tuple[Any, ...]  # empty for a deletion

    def __str__(self) -> str:
        spelt = (f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" for step in self.path)
        return self.module.__name__ + "".join(spelt)

    def apply(self, monkeypatch: pytest.MonkeyPatch) -> None:
        target: Any = self.module
        try:
            for step in self.path[:-1]:
                target = getattr(target, step) if isinstance(step, str) else target[step[0]]
        except (AttributeError, LookupError):
            raise LookupError(
                f"A fixture patched {self}, but a new import of {self.module.__name__} has no such "
                "object. Give that fixture a `party` argument, and it runs in each rank."
            ) from None
        if isinstance(last := self.path[-1], str):
            change: Any = monkeypatch.setattr if self.value else monkeypatch.delattr
            change(target, last, *self.value, raising=False)
        elif self.value:
            monkeypatch.setitem(target, *last, *self.value)
        else:
            monkeypatch.delitem(target, *last, raising=False)
