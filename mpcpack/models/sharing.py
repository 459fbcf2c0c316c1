"""Models between parties: from one owner to shares, and back."""

import copy
from typing import Any

import crypten
import crypten.communicator as comm
import torch

from mpcpack.errors import blaming
from mpcpack.models.graph import ConvertedModel
from mpcpack.models.shares.agreement import own_rank
from mpcpack.models.slots import copy_module, is_encrypted_model, slots
from mpcpack.models.storage import documents
from mpcpack.models.weight_modules import Weight
from mpcpack.secret.values import is_secret

_STRUCTURE = "model structure"


def share_model(model: Any, dummy_input: Any = None, *, src: int) -> crypten.nn.Module:
    """Gives every party the encrypted form of a model that only rank `src` has.

    Every party calls it, the others with None. They learn the model's structure, names, shapes and
    public constants, and no weight. `model` is anything that `pack_model` takes; it is not changed.
    """
    announcement, weights = None, None
    if own_rank("share_model", src=src) == src:
        if model is None:
            raise ValueError(f"Rank {src} is src, so it must pass the model; the others pass None.")
        structure, weights = documents.plaintext_parts(model, dummy_input)
        announcement = documents.write(_STRUCTURE, structure=structure)
    received = documents.read(comm.get().broadcast_obj(announcement, src), _STRUCTURE)
    with blaming("The model's structure"):
        shared = documents.build(received["structure"], weights)
    del weights  # so that each plaintext tensor is freed as soon as it is shared
    shared.encrypt(src=src)
    for module in shared.modules():
        if vars(module).get("inv_var") is not None:  # CrypTen's BatchNorm leaves it in the clear
            module.inv_var = crypten.cryptensor(module.inv_var, src=src)
    is_torch = isinstance(model, torch.nn.Module)
    original = model if is_torch else getattr(model, "pytorch_model", None)
    if announcement and original is not None and isinstance(shared, ConvertedModel):
        hollow = dict.fromkeys(shared.weights(), torch.empty(0))  # to_pytorch() fills it in
        shared.pytorch_model = copy_module(original, hollow)
    return shared


def reveal_model(model: Any, *, dst: int, trainable_only: bool = False) -> Any:
    """Opens an encrypted model to rank `dst`, which gets a plaintext copy; the others get None.

    Every party calls it, and its own model stays encrypted. With `trainable_only`, nothing but the
    parameters that require a gradient is opened, and `dst` gets a dict of them by name.
    """
    is_mine = own_rank("reveal_model", dst=dst) == dst
    if not is_encrypted_model(model):
        raise ValueError("Every party must pass its encrypted model to reveal_model().")
    if trainable_only:
        chosen = {n: x for n, x in model.named_parameters() if is_secret(x) and x.requires_grad}
        if not chosen:
            raise ValueError("No secret parameter requires a gradient. Call model.train() first.")
        values = {n.removesuffix(".data"): x.get_plain_text(dst=dst) for n, x in chosen.items()}
        return values if is_mine else None
    copies: dict[int, Any] = {}
    for _, module, name, tensor in slots(model):
        if is_secret(tensor) and id(tensor) not in copies:
            plain = tensor.get_plain_text(dst=dst)
            if is_mine and isinstance(module, torch.nn.Module) and name in module._parameters:
                plain = torch.nn.Parameter(plain, requires_grad=False)
            copies[id(tensor)] = plain.requires_grad_(tensor.requires_grad) if is_mine else None
    if not is_mine:
        return None
    for module in model.modules():  # any other secret may be an activation, and stays closed
        for value in filter(is_secret, vars(module).values()):
            copies.setdefault(id(value), value.detach())
    revealed = copy.deepcopy(model, copies)
    for module in revealed.modules() if isinstance(model, crypten.nn.Module) else ():
        module.encrypted = False
        if isinstance(module, Weight):
            module.restore()
        elif vars(module).get("inv_var") is not None:
            module.inv_var = None
    return revealed
