"""The repairs that let a torch training loop run on secrets."""

from typing import Any

import crypten
import torch
from crypten import CrypTensor
from torch.utils.data._utils.collate import default_collate_fn_map

from mpcpack.compat.autograd.parameters import follow, require_a_secret_step
from mpcpack.compat.fast.config import setting
from mpcpack.compat.handovers import torch_ops
from mpcpack.compat.patching import Method, Patch

_optimizers = Patch(
    "optimizers", "Torch's refused secrets, and SGD took rounds for each parameter."
)
_containers = Patch("secrets-in-containers", "A secret had no hash, and no DataLoader batched it.")


def _holds_secrets(optimizer: Any) -> bool:
    groups = optimizer.param_groups
    return any(isinstance(each, CrypTensor) for group in groups for each in group["params"])


@_optimizers.around(torch.optim.Optimizer, "add_param_group")
def _add_secrets(original: Method, self: Any, param_group: Any) -> None:
    """Torch checks the group, with an empty tensor in the place of each secret."""
    given = param_group.get("params") if isinstance(param_group, dict) else None
    if isinstance(given, torch.Tensor | set | None):
        original(self, param_group)
        return
    secrets = {}

    def stand_in(entry: Any) -> Any:
        if isinstance(entry, tuple):
            return (*entry[:-1], stand_in(entry[-1]))
        if not isinstance(entry, CrypTensor):
            return entry
        require_a_secret_step(self)
        if entry.grad_fn is not None:
            raise ValueError("can't optimize a non-leaf Tensor")
        secrets[blank := torch.empty(0)] = entry
        return blank

    entries = [given] if isinstance(given, CrypTensor) else given
    param_group["params"] = list(map(stand_in, entries))
    original(self, param_group)
    param_group["params"] = [secrets.get(each, each) for each in param_group["params"]]


@_optimizers.around(crypten.optim.Optimizer, "add_param_group")
def _add_names(original: Method, self: Any, param_group: Any) -> None:
    given = param_group["params"] if isinstance(param_group, dict) else None
    if not isinstance(given, torch.Tensor | CrypTensor | set | None):
        param_group["params"] = entries = list(given)
        if entries and all(isinstance(entry, tuple) for entry in entries):
            names, param_group["params"] = map(list, zip(*entries, strict=True))
            param_group["param_names"] = names
    original(self, param_group)


@_optimizers.around(
    (torch.optim.SGD, torch.optim.Adam, crypten.optim.SGD), "step", "load_state_dict"
)
def _ours_for_secrets(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    follow(self)  # its module may have been encrypted since, as load_shares does
    is_cryptens = isinstance(self, crypten.optim.SGD) and setting("mpc", "engine") == "crypten"
    is_ours = _holds_secrets(self) and not is_cryptens
    chosen = getattr(torch_ops.optimizers, original.__name__) if is_ours else original
    return chosen(self, *args, **kwargs)


_containers.sets((CrypTensor, crypten.mpc.MPCTensor), __hash__=object.__hash__)
_containers.runs(lambda: default_collate_fn_map.update({CrypTensor: lambda b, **_: torch.stack(b)}))
