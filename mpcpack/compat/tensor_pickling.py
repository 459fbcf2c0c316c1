"""How every pickler of ours writes a tensor: whole, and with nothing but its own elements.

torch pickles the entire storage behind a view, so sending `x[0]` would send all of `x`. It also
turns a subclass of Parameter into a Parameter, and a leaf of another subclass into no leaf. Of an
optimizer it keeps three attributes, so LBFGS and most subclasses would fail at their next step.
It refuses a module with a parametrization, and a loader whose workers are running.
"""

import copyreg
import io
import pickle
import sys
from types import SimpleNamespace
from typing import Any

from mpcpack.compat.patching import Patch

_sending = Patch("sending-tensors", "send_obj sent all of a tensor for a view of it.")


class TensorPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        return reduce_torch(obj)


def dumps(obj: object) -> bytes:
    file = io.BytesIO()
    TensorPickler(file).dump(obj)
    return file.getvalue()


def reduce_torch(obj: Any) -> Any:
    """What a pickler's `reducer_override` should give: NotImplemented if its own way is right."""
    if (torch := sys.modules.get("torch")) is None:
        return NotImplemented
    kind, optimizer = type(obj), torch.optim.Optimizer
    if issubclass(kind, torch.Tensor):
        return _reduce_tensor(obj)
    if issubclass(kind, optimizer) and kind.__getstate__ is optimizer.__getstate__:
        # A scheduler's wrapper around `step` would go on stepping the original.
        return _with_state(kind, {key: value for key, value in vars(obj).items() if key != "step"})
    if kind is torch.utils.data.DataLoader:
        return _with_state(kind, {**vars(obj), "_iterator": None})
    base: Any = kind.__base__
    is_generated = (
        issubclass(kind, torch.nn.Module) and kind.__name__ == "Parametrized" + base.__name__
    )
    if is_generated and torch.nn.utils.parametrize.is_parametrized(obj):
        return _new_parametrized, (base, list(obj.parametrizations)), base.__getstate__(obj)
    return NotImplemented


def _with_state(kind: type, state: dict[str, Any]) -> Any:
    return copyreg.__newobj__, (kind,), state  # type: ignore[attr-defined]


def _reduce_tensor(obj: Any) -> Any:
    import torch

    kind = type(obj)
    is_subclass = kind not in (torch.Tensor, torch.nn.Parameter)
    if not (is_subclass or vars(obj)):
        if kind is torch.nn.Parameter or _is_alone(obj):  # a Parameter's data comes back here
            return NotImplemented
        order = torch.contiguous_format if obj.is_nested else torch.preserve_format
        alone = obj.detach().clone(memory_format=order).requires_grad_(obj.requires_grad)
        return alone.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if kind.__name__ == "NestedTensor" and obj.lengths() is not None:
        return obj.contiguous().__reduce_ex__(pickle.DEFAULT_PROTOCOL)  # without its gaps

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not obj.data_ptr():
            return NotImplemented  # a wrapper, whose tensors are attributes and come back here
        data, requires_grad = obj.detach(), obj.requires_grad
    if kind.__reduce_ex__ in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__):
        return _as_kind, (kind, data, requires_grad), obj.__getstate__(), None, None, _restore
    if _is_alone(data):
        return NotImplemented
    alone = _as_kind(kind, data.clone(), requires_grad)
    torch._utils._set_obj_state(alone, object.__getstate__(obj))
    return alone.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _is_alone(tensor: Any) -> bool:
    """Whether its storage holds nothing else. A sparse tensor's parts are asked one by one."""
    if str(tensor.layout) != "torch.strided" or tensor.is_meta:
        return True
    return bool(tensor.is_contiguous() and tensor.untyped_storage().nbytes() <= tensor.nbytes)


# Packed values name the next three functions by their module path.
def _new_parametrized(base: Any, names: list[str]) -> Any:
    from torch.nn.utils import parametrize

    module = base.__new__(base)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module


def _as_kind(kind: type, data: Any, requires_grad: bool) -> Any:
    import torch

    return torch.Tensor._make_subclass(kind, data, requires_grad)


def _restore(tensor: Any, state: Any) -> None:
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise pickle.UnpicklingError(f"a tensor's attributes came with a {type(tensor).__name__}")
    if type(tensor).__setstate__ is torch.Tensor.__setstate__:  # that one reads an older format
        torch._utils._set_obj_state(tensor, state)
    else:
        tensor.__setstate__(state)


_sending.sets("crypten.communicator.distributed_communicator", pickle=SimpleNamespace(dumps=dumps))


@_sending.runs
def _admit_our_reducers() -> None:
    import torch

    from mpcpack.compat.files.unpickling import registered_classes

    for value in (_as_kind, _restore, torch.Tensor, torch.nn.Parameter):
        registered_classes()[f"{value.__module__}.{value.__qualname__}"] = value
