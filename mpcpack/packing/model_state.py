"""A CrypTen model's parameters and buffers, by name."""

from collections.abc import Iterable, Mapping
from typing import Any

from mpcpack.errors import PackError
from mpcpack.packing.container import damaged
from mpcpack.packing.encrypted import is_crypten_model, refuse_encrypted

_MOST_DIFFERENCES_SHOWN = 6
_ADVICE = "Build the model as the sender did, or pack it with pack_model()."


def state_of(model: Any) -> dict[str, Any]:
    for module in model.modules():
        refuse_encrypted(module)
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


class PendingModels:
    """The caller's models. None is changed until the whole value has been read and all fit."""

    def __init__(self, model: Any) -> None:
        given = model if isinstance(model, list | tuple) else [] if model is None else [model]
        self._unmatched = list(given)
        self._matched: list[tuple[Any, dict[str, Any]]] = []

    def match(self, state: Any) -> Any:
        """Pairs the next packed state with the next model, and returns that model."""
        if type(state) is not dict or not all(type(name) is str for name in state):
            raise damaged("a model's weights have no names")
        model = self._unmatched.pop(0) if self._unmatched else None
        self._matched.append((model, state))
        return model

    def load(self) -> None:
        for model, state in self._matched:
            self._check_target(model)
            require_fit(_outline(state), _outline(state_of(model)), "packed weights", _ADVICE)
        _check_ties(self._matched)
        for model, state in self._matched:
            _load(model, state)

    def _check_target(self, model: Any) -> None:
        if model is None and len(self._matched) > 1:
            raise TypeError(
                f"These bytes hold the weights of {len(self._matched)} CrypTen models. Pass one "
                "model for each, in order: unpack_values(packed, model=[first, second])."
            )
        if model is None:
            raise TypeError(
                "These bytes hold a CrypTen model's weights but not its graph. Pass a model to "
                "load them into, unpack_values(packed, model=m), or pack with pack_model()."
            )
        if not is_crypten_model(model):
            raise TypeError(
                f"model must be a crypten.nn.Module, not {type(model).__name__}. "
                "Convert a torch model with mpcpack.convert() first."
            )
        if any(module.encrypted for module in model.modules()):
            raise TypeError(
                "Cannot load plaintext weights into an encrypted model. "
                "Unpack into an unencrypted model, then encrypt it."
            )


def _describe(value: Any) -> str:
    import torch

    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    layout = "" if value.layout == torch.strided else f" {value.layout}"
    return f"{value.dtype}{list(value.shape)}{layout}".replace("torch.", "")


def _outline(state: dict[str, Any]) -> dict[str, str]:
    return {name: _describe(value) for name, value in state.items()}


def require_fit(saved: Mapping[str, str], own: Mapping[str, str], what: str, advice: str) -> None:
    """Each describes a model's tensors by name."""
    differences = [
        f"{name[:200]} is {saved.get(name, 'absent')} there and {own.get(name, 'absent')} here"
        for name in {**saved, **own}
        if saved.get(name) != own.get(name)
    ]
    if hidden := differences[_MOST_DIFFERENCES_SHOWN:]:
        differences[_MOST_DIFFERENCES_SHOWN:] = [f"and {len(hidden)} more"]
    if differences:
        raise PackError(f"The {what} do not fit the model: {'; '.join(differences)}. {advice}")


def _check_ties(matched: Iterable[tuple[Any, dict[str, Any]]]) -> None:
    """One tensor under two names cannot take two different values."""
    first_use: dict[int, tuple[str, Any]] = {}
    for model, state in matched:
        for name, own in state_of(model).items():
            other_name, other = first_use.setdefault(id(own), (name, state[name]))
            if hasattr(own, "copy_") and other is not state[name] and not other.equal(state[name]):
                tie = f"{other_name} and {name} are tied in the model but differ in the bytes"
                raise PackError(f"{tie}. {_ADVICE}")


def _load(model: Any, state: dict[str, Any]) -> None:
    import torch

    for prefix, module in model.named_modules():
        for table in (module._parameters, module._buffers):
            for name, own in table.items():
                new = state[f"{prefix}.{name}" if prefix else name]
                if not isinstance(own, torch.Tensor):
                    table[name] = new
                elif own.layout == torch.strided and own.is_contiguous():
                    # In place, so that an optimizer keeps pointing at the model's parameters.
                    with torch.inference_mode() if own.is_inference() else torch.no_grad():
                        own.copy_(new)
                else:
                    own.data = new.detach().to(own.device)
        # Batch normalization caches this function of its running variance.
        if vars(module).get("inv_var") is not None:
            module.inv_var = None
