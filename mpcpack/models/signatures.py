"""How a model nests its inputs and outputs, as plain values that can be packed.

A nesting is ["tensor", name], ["constant", value], ["tuple" or "list", [nestings]], or
["dict" or "record", {key: nesting}].
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from mpcpack.errors import ConversionError
from mpcpack.models.operators.caches import Blocks
from mpcpack.secret.values import Value, is_secret

Nesting = list[Any]


class Record(dict[str, Value]):
    """Stands for a dataclass or a transformers output: `out.logits`, `out["logits"]`, `out[0]`."""

    def __getattr__(self, name: str) -> Value:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Value:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def is_tensor(value: object) -> bool:
    return torch.is_tensor(value) or is_secret(value) or isinstance(value, Blocks)


def describe(value: Any, name: str, tensors: dict[str, Value]) -> Nesting:
    """The nesting of a value. Its tensors are added to `tensors`, under names made from `name`."""
    if is_tensor(value):
        tensors[name] = value
        return ["tensor", name]
    if value is None or isinstance(value, bool | int | float | str):
        return ["constant", value]
    if isinstance(value, tuple | list):
        items = [describe(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
        return ["list" if isinstance(value, list) else "tuple", items]
    is_record = dataclasses.is_dataclass(value) or isinstance(value, Record)
    if is_record or isinstance(value, Mapping):
        fields = value if isinstance(value, Mapping) else vars(value)
        entries = {key: describe(item, f"{name}.{key}", tensors) for key, item in fields.items()}
        return ["record" if is_record else "dict", entries]
    hint = " Turn the cache off, with use_cache=False." if "Cache" in type(value).__name__ else ""
    raise ConversionError(
        f"The model's {name} is a {type(value).__name__}, but a converted model takes and returns "
        f"only tensors, numbers, and tuples, lists or dicts of them.{hint}"
    )


def assemble(nesting: Nesting, tensors: Mapping[str, Value]) -> Any:
    kind, content = nesting
    if kind in ("tensor", "constant"):
        return tensors[content] if kind == "tensor" else content
    if kind in ("tuple", "list"):
        items = [assemble(item, tensors) for item in content]
        return items if kind == "list" else tuple(items)
    entries = {key: assemble(item, tensors) for key, item in content.items()}
    return Record(entries) if kind == "record" else entries


def renamed(nesting: Nesting, names: Mapping[str, str]) -> Nesting:
    kind, content = nesting
    if kind in ("tuple", "list"):
        return [kind, [renamed(item, names) for item in content]]
    if kind in ("dict", "record"):
        return [kind, {key: renamed(item, names) for key, item in content.items()}]
    return [kind, names[content] if kind == "tensor" else content]


def _match(nesting: Nesting, value: Any, name: str, tensors: dict[str, Value]) -> None:
    kind, content = nesting
    if kind == "tensor" and is_tensor(value):
        tensors[content] = value
    elif (
        kind in ("tuple", "list") and isinstance(value, tuple | list) and len(value) == len(content)
    ):
        for index, (inner, item) in enumerate(zip(content, value, strict=True)):
            _match(inner, item, f"{name}[{index}]", tensors)
    elif kind in ("dict", "record") and isinstance(value, Mapping) and set(value) == set(content):
        for key, inner in content.items():
            _match(inner, value[key], f"{name}[{key!r}]", tensors)
    elif kind != "constant":
        raise TypeError(f"{name} must be a {kind} like the one that the model was converted with.")
    elif is_tensor(value) or value != content:
        raise TypeError(f"{name} was fixed as {content!r} when the model was converted.")


def bind(
    arguments: dict[str, Nesting], names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Value]:
    """A call's tensors by name. It may nest them as the torch model did, or list them flat."""
    if not kwargs and len(args) == len(names) and all(map(is_tensor, args)):
        return dict(zip(names, args, strict=True))
    given = dict(zip(arguments, args, strict=False)) | kwargs
    needed = {name for name, nesting in arguments.items() if nesting[0] != "constant"}
    if len(given) != len(args) + len(kwargs) or not needed <= set(given) <= set(arguments):
        named = f" and {', '.join(kwargs)}" if kwargs else ""
        raise TypeError(
            f"The model takes ({', '.join(arguments)}), but got {len(args)} by position{named}."
        )
    tensors: dict[str, Value] = {}
    for name, value in given.items():
        _match(arguments[name], value, name, tensors)
    return tensors
