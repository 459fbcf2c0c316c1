"""The walk over nested lists, tuples and dicts.

With `records`, dataclasses and namespaces are containers too. With `plain`, any mapping is one, a
torch.Size is not, and copies are of the few types that pack without a pickle.
"""

import dataclasses
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from types import SimpleNamespace
from typing import Any

from mpcpack.packing.container import MAX_DEPTH, too_deep


def _children(node: Any, records: bool, plain: bool) -> dict[Any, Any] | None:
    if isinstance(node, Mapping if plain else dict):
        return dict(node.items())
    if isinstance(node, list | tuple):
        is_leaf = plain and type(node) is getattr(sys.modules.get("torch"), "Size", None)
        return None if is_leaf else dict(enumerate(node))
    if records and isinstance(node, SimpleNamespace):
        return vars(node)
    if records and dataclasses.is_dataclass(node) and not callable(node):  # a model is a leaf
        names = [field.name for field in dataclasses.fields(node)]
        return {name: getattr(node, name) for name in names if hasattr(node, name)}
    return None


def _rebuilt(node: Any, children: dict[Any, Any], plain: bool) -> Any:
    if isinstance(node, list):
        return list(children.values())
    if isinstance(node, tuple):
        return (tuple if plain else getattr(node, "_make", tuple))(children.values())
    if plain and isinstance(node, OrderedDict):
        ordered = OrderedDict(children)
        vars(ordered).update(vars(node))  # a state dict's versions
        return ordered
    is_dict = isinstance(node, dict)
    if plain or (is_dict and not isinstance(node, OrderedDict | defaultdict)):
        return children
    duplicate = copy(node)
    store: Any = type(node).__setitem__ if is_dict else object.__setattr__  # it may be frozen
    for key, child in children.items():
        store(duplicate, key, child)
    return duplicate


def map_located(
    fn: Callable[[Any, Any], Any],
    tree: Any,
    root: Any,
    inside: Callable[[Any, Any, Any], Any],
    *,
    records: bool = False,
    plain: bool = False,
) -> Any:
    """A copy with `fn(leaf, location)` for each leaf. `inside(location, container, key)` steps."""

    def visit(node: Any, location: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise too_deep()
        if (children := _children(node, records, plain)) is None:
            return fn(node, location)
        mapped = {
            key: visit(child, inside(location, node, key), depth + 1)
            for key, child in children.items()
        }
        return _rebuilt(node, mapped, plain)

    return visit(tree, root, 0)


def map_leaves(fn: Callable[[Any], Any], tree: Any, **kinds: bool) -> Any:
    return map_located(lambda leaf, _: fn(leaf), tree, None, lambda *_: None, **kinds)


def leaves(tree: Any, depth: int = MAX_DEPTH) -> Iterator[Any]:
    """A container that lies deeper than `depth` counts as a leaf."""
    if not depth or (children := _children(tree, records=False, plain=False)) is None:
        yield tree
    else:
        for child in children.values():
            yield from leaves(child, depth - 1)
