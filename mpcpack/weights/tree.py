"""The tensors inside nested data, and the part that each one plays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mpcpack.packing.encrypted import is_crypten_model, refuse_encrypted
from mpcpack.packing.nested import leaves, map_leaves, map_located

FLOATS = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
_SLOT = object()  # stands where a tensor was taken out


@dataclass(frozen=True)
class Position:
    """Where a value sits in the data."""

    path: tuple[object, ...] = ()
    pair: tuple[object, ...] | None = None  # the path of the (features, labels) around it
    batched: bool = False  # whether that pair holds many samples, along the first axis
    is_label: bool = False

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    def __str__(self) -> str:
        return repr(self.name) if self.path else "the tensor"

    def inside(self, container: Any, key: object) -> "Position":
        path = (*self.path, key)
        if self.pair is None and isinstance(container, list | tuple) and is_pair(container):
            return Position(path, self.path, batch_size(container) is not None, key == 1)
        return Position(path, self.pair, self.batched, self.is_label)


def map_values(fn: Callable[[Any, Position], Any], data: Any) -> Any:
    """Rebuilds `data` with `fn(value, place)` for each value that is not a container."""
    return map_located(fn, data, Position(), Position.inside, plain=True)


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _feature_arrays(features: Any) -> list[Any]:
    """One array, or a flat dict, list or tuple of them; anything else is not features."""
    if isinstance(features, Mapping):
        features = list(features.values())
    parts = list(features) if isinstance(features, list | tuple) else [features]
    return parts if all(map(_is_array, parts)) else []


def batch_size(pair: Any) -> int | None:
    """The number of samples, if features and labels agree on one."""
    features, labels = pair
    shapes = [tuple(array.shape[:1]) for array in _feature_arrays(features)]
    if not shapes:
        return None
    if _is_array(labels):
        shapes.append(tuple(labels.shape[:1]))
    elif isinstance(labels, list | tuple) and not any(map(_is_array, labels)):
        shapes.append((len(labels),))
    else:
        return None
    return shapes[0][0] if shapes[0] and len(set(shapes)) == 1 else None


def is_pair(data: list[Any] | tuple[Any, ...]) -> bool:
    """Whether this is (features, labels). A DataLoader makes lists of them, so those count too."""
    if len(data) != 2 or not _feature_arrays(data[0]):
        return False
    is_label = _is_array(data[1]) or isinstance(data[1], int | float | str | np.generic)
    if isinstance(data[0], list | tuple):
        # In ((left, right), label) the second input must not pass for a label and go unprotected.
        is_label = is_label and is_pair(data[0])
    return (isinstance(data, tuple) and is_label) or batch_size(data) is not None


def is_dense(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class Tree:
    """Nested data seen as a flat list of dense tensors, which is what a stage works on."""

    def __init__(self, data: Any) -> None:
        self.take(data)

    def take(self, data: Any) -> None:
        """Becomes the tree of this data."""
        self.tensors: list[torch.Tensor] = []
        self.places: list[Position] = []
        self.others: list[tuple[Any, Position]] = []
        self._skeleton = map_values(self._collect, data)

    def _collect(self, value: Any, place: Position) -> Any:
        if not is_dense(value):
            self.others.append((value, place))
            return value
        self.tensors.append(value)
        self.places.append(place)
        return _SLOT

    def build(self) -> Any:
        tensors = iter(self.tensors)
        return map_leaves(lambda v: next(tensors) if v is _SLOT else v, self._skeleton, plain=True)

    def weights(self) -> list[int]:
        """The positions of the floating-point tensors that are not labels."""
        return [
            index
            for index, (tensor, place) in enumerate(zip(self.tensors, self.places, strict=True))
            if dtype_name(tensor) in FLOATS and not place.is_label
        ]

    def finite(self, index: int, stage: str) -> torch.Tensor:
        tensor = self.tensors[index]
        if not tensor.isfinite().all():
            raise ValueError(
                f"{stage} needs finite values, but {self.places[index]} holds NaN or infinity. "
                "Replace them, with torch.nan_to_num() for example."
            )
        return tensor

    def leaves(self) -> list[tuple[Any, Position]]:
        """The tensors, and then all other values, with their places."""
        return [*zip(self.tensors, self.places, strict=True), *self.others]

    def size(self) -> int:
        return size_of([value for value, _ in self.leaves()])


def size_of(data: Any, *, repeats: bool = True) -> int:
    """The bytes in tensors, arrays and byte strings."""
    values = list(leaves(data))
    return sum(map(_size, values if repeats else {id(each): each for each in values}.values()))


def _size(value: Any) -> int:
    if is_dense(value) or isinstance(value, np.ndarray):
        return int(value.nbytes)
    return len(value) if isinstance(value, bytes | bytearray) else 0


def tensor_view(array: np.ndarray) -> torch.Tensor | None:
    """A tensor on the array's memory where torch allows one; None if torch lacks the dtype."""
    if array.dtype.kind not in "biufc" or not array.dtype.isnative or array.dtype.char in "gG":
        return None
    awkward = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if awkward or not array.flags.writeable or not array.flags.aligned:
        array = array.copy()
    return torch.from_numpy(array.view(array.dtype.str))


def to_plain_tensors(data: Any) -> tuple[Tree, list[str]]:
    """Turns arrays and parameters into plain CPU tensors, and notes what each one was."""
    forms = []

    def plain(value: Any, place: Position) -> Any:
        refuse_encrypted(value)
        if isinstance(value, torch.nn.Module) or is_crypten_model(value):
            raise TypeError(
                "A codec takes tensors, not a model. Pass model.state_dict(), or call "
                "mpcpack.pack_model(model, codec=codec)."
            )
        if type(value) in (np.ndarray, np.memmap) and (tensor := tensor_view(value)) is not None:
            forms.append("numpy")
            return tensor
        if not is_dense(value):
            return value
        form = "parameter" if isinstance(value, torch.nn.Parameter) else "tensor"
        forms.append(f"{form}+grad" if value.requires_grad else form)
        return value.detach().cpu().resolve_conj().resolve_neg()

    return Tree(map_values(plain, data)), forms


def from_plain_tensors(tree: Tree, forms: list[str]) -> Any:
    def restore(tensor: torch.Tensor, form: str) -> Any:
        if form == "numpy":
            return tensor.numpy()
        # Randomized response turns some tensors into integers.
        grad = form.endswith("+grad") and (tensor.is_floating_point() or tensor.is_complex())
        if form.startswith("parameter"):
            return torch.nn.Parameter(tensor, grad)
        return tensor.detach().requires_grad_() if grad else tensor

    # A stage of the user's own may give back another structure than it was given.
    if len(forms) == len(tree.tensors):
        tree.tensors = list(map(restore, tree.tensors, forms))
    return tree.build()
