"""The structure of a model built from `crypten.nn`'s own classes, as plain values.

It is a list of records, children before parents. A record names one of CrypTen's classes and gives
its settings, so rebuilding it runs no code that the bytes choose.
"""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import crypten
import torch
from crypten.nn import distances, loss
from crypten.nn import module as layers

from mpcpack.errors import PackError
from mpcpack.models.graph import ConvertedModel
from mpcpack.models.storage import graphs
from mpcpack.packing.nested import leaves
from mpcpack.secret.values import Value, is_secret

_CLASSES: dict[str, Any] = {
    name: value
    for home in (layers, loss, distances)
    for name, value in vars(home).items()
    if isinstance(value, type) and issubclass(value, crypten.nn.Module)
}
_MOST_VISITS_EACH = 1000
_TABLES = ("_parameters", "_buffers", "_modules")
_NOT_SETTINGS = {*_TABLES, "encrypted", "pytorch_model", "inv_var"}  # inv_var tells the variance


def _is_plain(value: Any) -> bool:
    kinds = bool | int | float | str | bytes | torch.dtype | None
    return all(isinstance(leaf, kinds) for leaf in leaves(value))


def _could_be_weights(constant: torch.Tensor) -> bool:
    """CrypTen's Constant holds shapes and indices as floats too, and those must stay public."""
    return constant.numel() > 1 and bool(constant.frac().any())


class Inventory:
    """Walks a model once, and parts its structure from its weights."""

    def __init__(self, model: crypten.nn.Module) -> None:
        self.records: list[dict[str, Any]] = []
        self.weights: dict[str, Value] = {}
        self.declared: dict[str, dict[str, Any]] = {}  # what is public about each weight
        self._places: dict[int, int] = {}
        self._names: dict[int, str] = {}
        self._add(model, "")

    def _weight(self, name: str, tensor: Value, trainable: bool) -> str:
        if name == (first := self._names.setdefault(id(tensor), name)):
            self.weights[name] = tensor
            dtype = "float32" if is_secret(tensor) else str(tensor.dtype).removeprefix("torch.")
            self.declared[name] = {"shape": list(tensor.shape), "dtype": dtype, "trainable": False}
        self.declared[first]["trainable"] |= trainable
        return first

    def _add(self, module: crypten.nn.Module, prefix: str) -> int:
        if id(module) not in self._places:
            record = self._record(module, prefix)
            self._places[id(module)] = len(self.records)
            self.records.append(record)
        return self._places[id(module)]

    def _record(self, module: crypten.nn.Module, prefix: str) -> dict[str, Any]:
        cls: Any = type(module)
        if cls is ConvertedModel:
            names = {
                name: self._weight(prefix + name, weight.data, bool(weight._parameters))
                for name, weight in module.weights().items()
            }
            return graphs.describe(module) | {"names": names}
        kind, where = cls.__name__, prefix.rstrip(".") or "the model"
        if _CLASSES.get(kind) is not cls:
            raise PackError(
                f"Cannot pack {where}: {kind} is not one of crypten.nn's own classes, and its code "
                "cannot travel. Build it with crypten.nn.Sequential or Graph, or write it in torch "
                "and convert it. To send only its weights, use pack_values()."
            )
        settings = {key: value for key, value in vars(module).items() if key not in _NOT_SETTINGS}
        buffers = dict(module._buffers)
        if kind == "Constant" and _could_be_weights(module.value):
            kind, buffers["data"] = "Parameter", settings.pop("value")
        for key, value in settings.items():
            if not (_is_plain(value) or (key == "value" and kind.startswith("Constant"))):
                raise PackError(
                    f"Cannot pack {where}: its attribute {key!r} is a {type(value).__name__}. "
                    "Register a tensor as a parameter or a buffer, and delete anything else."
                )

        def names_of(tensors: Mapping[str, Value], trainable: bool) -> dict[str, str]:
            for key, tensor in tensors.items():
                if not torch.is_tensor(tensor) and not is_secret(tensor):
                    raise PackError(f"Cannot pack {where}: its {key!r} is not a tensor.")
            return {key: self._weight(prefix + key, t, trainable) for key, t in tensors.items()}

        children = {key: child for key, child in module._modules.items() if child is not None}
        return {
            "form": "module",
            "class": kind,
            "settings": settings,
            "parameters": names_of(module._parameters, True),
            "buffers": names_of(buffers, False),
            "children": {
                key: self._add(child, f"{prefix}{key}.") for key, child in children.items()
            },
        }


def _rebuild_one(
    record: Mapping[str, Any], weights: Mapping[str, torch.Tensor], built: list[crypten.nn.Module]
) -> crypten.nn.Module:
    cls, settings = _CLASSES[record["class"]], record["settings"]
    for name in [*settings, *record["parameters"], *record["buffers"]]:
        if hasattr(cls, name) or name in _NOT_SETTINGS:
            raise ValueError(f"{name!r} is not a setting of {cls.__name__}")
    # CrypTen calls the tensor method of this name, which could be get_plain_text.
    if settings.get("reduction_fn", "sum") not in ("sum", "mean"):
        raise ValueError("a reduction is neither a sum nor a mean")
    module = cls.__new__(cls)
    crypten.nn.Module.__init__(module)
    vars(module).update(settings)
    for key, name in record["parameters"].items():
        module.register_parameter(key, weights[name], requires_grad=bool(module.training))
    for key, name in record["buffers"].items():
        module.register_buffer(key, weights[name])
    module._modules = OrderedDict((key, built[place]) for key, place in record["children"].items())
    if isinstance(module, layers._BatchNorm):
        module.train(module.training)  # derives inv_var
    return module


def rebuild(
    records: list[Mapping[str, Any]],
    weights: Mapping[str, torch.Tensor],
    trainable: Collection[str],
) -> crypten.nn.Module:
    built: list[crypten.nn.Module] = []
    visits: list[int] = []  # CrypTen walks a module once for each path that leads to it
    for record in records:
        children = set(record.get("children", {}).values())
        visits.append(1 + sum(visits[place] for place in children))
        if visits[-1] > _MOST_VISITS_EACH * len(records):
            raise ValueError("its modules repeat each other without bound")
        if record["form"] == "onnx":
            names = record["names"]
            own = {key: weights[name] for key, name in names.items()}
            learned = {key for key, name in names.items() if name in trainable}
            built.append(graphs.rebuild(record, own, learned))
        else:
            built.append(_rebuild_one(record, weights, built))
    return built[-1]
