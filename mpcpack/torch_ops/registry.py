"""What each operator of torch's dispatcher does to a secret.

- A *guard* refuses the calls whose result would have a shape that depends on a secret.
- A *rule* rewrites an operator in terms of others. It runs while tracing, on dummies, and may
  return NotImplemented to leave the call to a primitive or to torch's own decomposition.
- A *primitive* is a step of a plan. It runs on every call, on values. A keyword-only `results`
  receives the shape and dtype of each result, or None for one that nothing uses.

Each has the operator's parameters, so an argument that it does not declare is refused. Torch has
checked the arguments before, and a result is given the shape that torch's has.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
Table = dict[str, Callable[..., Any]]

GUARDS: Table = {}
RULES: Table = {}
PRIMITIVES: Table = {}
# Traced in the place of a function that looks at values before it reaches the dispatcher.
STAND_INS: dict[Any, Callable[..., Any]] = {}


def _registering(table: Table, names: tuple[str, ...]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def rule(*names: str) -> Callable[[Function], Function]:
    """A name is that of all overloads, as `max`, or of one, as `max.dim`."""
    return _registering(RULES, names)


def guard(*names: str) -> Callable[[Function], Function]:
    return _registering(GUARDS, names)


def primitive(*names: str) -> Callable[[Function], Function]:
    return _registering(PRIMITIVES, names)


def name_of(op: Any) -> str:
    return op.overloadpacket.__name__


def look_up(table: Table, op: Any) -> Callable[..., Any] | None:
    return (table.get(op.__name__) or table.get(name_of(op))) if op.namespace == "aten" else None


def axes_of(x: Any, dim: Any) -> list[int]:
    """The axes that a reduction's `dim` names. None and an empty list name all."""
    named = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return sorted(axis % x.dim() for axis in named) if x.dim() else []


def last(x: torch.Tensor, dim: int) -> torch.Tensor:
    """For a rule: `dim` as the last axis, which a scalar gains."""
    return torch.atleast_1d(x).movedim(dim, -1)
