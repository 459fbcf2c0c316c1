"""A torch module with secrets in the place of its tensors, whose own Python then runs on them."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, TypeVar
from weakref import WeakSet

import crypten
import crypten.communicator as comm
import torch

from mpcpack.compat.autograd.graph import is_recording, needs_gradient
from mpcpack.compat.autograd.parameters import note_places
from mpcpack.compat.launching.masks import current_keys
from mpcpack.compat.patching import Method
from mpcpack.compat.torch_training.modules import hold_secrets
from mpcpack.errors import DesyncError
from mpcpack.models.shares.agreement import on_every_party, own_rank
from mpcpack.models.slots import first_names, slots, state_of
from mpcpack.models.weight_modules import finite
from mpcpack.secret.layout import flat, pieces
from mpcpack.secret.publics import widened
from mpcpack.secret.values import Secret, differentiable, gradient_precision, is_secret
from mpcpack.torch_ops.methods import inside

Net = TypeVar("Net", bound=torch.nn.Module)

_encrypted: WeakSet[torch.nn.Module] = WeakSet()


def _describe(net: torch.nn.Module) -> list[list[str]]:
    state, rows = state_of(net), []
    for path, first in first_names(state).items():
        if torch.nn.parameter.is_lazy(tensor := state[path]):
            raise ValueError(f"{path} has no shape yet. Call the module once before encrypting it.")
        facts = [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"]
        facts += ["trained"] * tensor.requires_grad + ["secret"] * is_secret(tensor)
        rows.append([path, ", ".join(facts + [f"tied to {first}"] * (first != path))])
    return rows


def _require_alike(net: torch.nn.Module) -> None:
    for rows in zip_longest(*on_every_party(lambda: _describe(net))):
        if odd := [rank for rank, row in enumerate(rows) if row != rows[0]]:
            lines = [
                f"  rank {rank}  {'  '.join(row or ['no further parameter or buffer'])}"
                for rank, row in enumerate(rows)
            ]
            advice = "Every party must build the same module. Only the values may differ."
            raise DesyncError("\n".join(["the parties' modules differ", *lines, advice]), odd[0])


def _encrypt(module: torch.nn.Module, name: str, tensor: torch.Tensor, src: int) -> Any:
    if not tensor.is_floating_point():
        if name in module._non_persistent_buffers_set:  # the module's code made it, not its data
            return tensor
        if name == "num_batches_tracked":  # BatchNorm's Python reads it
            return comm.get().broadcast(tensor.clone(), src)
    values = (finite if name in module._buffers else widened)(tensor.detach().cpu())
    # Fixed point would round a pretrained BatchNorm's small variances to zero.
    bits = gradient_precision() if name == "running_var" else None
    secret = crypten.cryptensor(values, src=src, precision=bits)
    secret.requires_grad = tensor.requires_grad
    return secret


def encrypt_module(net: Net, src: int = 0) -> Net:
    """Turns a torch module's parameters and buffers into secrets with the values of `src`.

    Every party builds the same module and calls this. The module is changed in place, and returned.
    """
    own_rank("encrypt_module", src=src)
    if not isinstance(net, torch.nn.Module) or isinstance(net, torch.jit.ScriptModule):
        raise TypeError(
            f"encrypt_module takes a torch.nn.Module, unscripted, not {type(net).__name__}. "
            "Every party builds its own; for a model that one party alone has, use share_model."
        )
    if current_keys().world_size > 1:  # a simulation has one module for all parties
        _require_alike(net)
    hold_secrets(_as_a_model, _hooking_secrets)
    secrets: dict[torch.Tensor, Any] = {}
    plain = [slot for slot in slots(net) if not is_secret(slot.tensor)]
    for _, module, name, tensor in plain:
        if tensor not in secrets:
            secrets[tensor] = _encrypt(module, name, tensor, src)
    for module in net.modules():
        note_places(module)  # so that an optimizer which was made earlier follows
        _encrypted.add(module)
    for _, module, name, tensor in plain:
        setattr(module, name, secrets[tensor])  # which a recurrent layer notes a second time
    return net


def _as_a_model(call: Method, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    with inside(module) if module in _encrypted else nullcontext():
        return call(module, *args, **kwargs)


def _hooking_secrets(of_tensors: Method, self: Any, register: Method, values: Sequence[Any]) -> Any:
    """Joins a module's secret inputs or outputs, so that a hook gets their gradients together."""
    places = [place for place, value in enumerate(values) if is_secret(value)]
    secrets, hooks = [values[place] for place in places], list[Method]()
    if not (is_recording() and any(map(needs_gradient, secrets))):
        return of_tensors(self, register, values)
    register(SimpleNamespace(register_hook=hooks.append))
    shapes = [secret.shape for secret in secrets]

    def gradient(grad: Secret) -> Secret:
        grads = tuple(pieces(grad, shapes))
        return flat(hooks[0](grads, grads) or grads)

    joined = flat(secrets)
    joined = differentiable(joined.shallow_copy(), (joined, gradient))
    hooked = dict(zip(places, pieces(joined, shapes), strict=True))
    return tuple(hooked.get(place, value) for place, value in enumerate(values)), places
