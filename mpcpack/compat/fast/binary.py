"""AND gates and the carry tree behind every comparison, on bare shares and in place."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import crypten
import torch
from crypten.mpc.primitives import BinarySharedTensor, circuit

from mpcpack.compat.fast.shares import CPU, empty, is_first_party, is_ring_tensor, shared

Method = Callable[..., Any]


def _and(x: torch.Tensor, y: torch.Tensor, scratch: tuple[torch.Tensor, torch.Tensor]) -> Any:
    """Beaver's AND of equal-sized shares. With x = a ^ e and y = b ^ d, it is c ^ e(b ^ d) ^ ad."""
    size = x.shape
    triple = crypten.mpc.get_default_provider().generate_binary_triple(size, size, device=x.device)
    a, b, c = (part._tensor for part in triple)
    e, d = crypten.communicator.get().all_reduce(
        [torch.bitwise_xor(x, a, out=scratch[0]), torch.bitwise_xor(y, b, out=scratch[1])],
        op=torch.distributed.ReduceOp.BXOR,
        batched=True,
    )
    if is_first_party():
        b.bitwise_xor_(d)
    return c.bitwise_xor_(b.bitwise_and_(e)).bitwise_xor_(a.bitwise_and_(d))


def _are_alike(x: Any, y: Any) -> bool:
    return (
        type(x) is type(y) is BinarySharedTensor
        and is_ring_tensor(x._tensor)
        and is_ring_tensor(y._tensor)
        and x._tensor.shape == y._tensor.shape
    )


def and_gate(original: Method) -> Method:
    @wraps(original)
    def gate(x: Any, y: Any) -> Any:
        if not _are_alike(x, y):
            return original(x, y)
        scratch = empty(x._tensor.shape), empty(x._tensor.shape)
        return shared(BinarySharedTensor, _and(x._tensor, y._tensor, scratch), x.encoder)

    return gate


def xor_gate(original: Method) -> Method:
    @wraps(original)
    def gate(x: Any, y: Any) -> Any:
        if not (_are_alike(x, y) and x._tensor.is_contiguous()):
            return original(x, y)
        share = torch.bitwise_xor(x._tensor, y._tensor, out=empty(x._tensor.shape))
        return shared(BinarySharedTensor, share, x.encoder)

    return gate


@cache
def _levels() -> list[tuple[torch.Tensor, ...]]:
    """For each level: the bits that feed it, their fan-out, the bits it updates, and the rest."""
    sources, targets, fan_outs = vars(circuit)["__SPK_circuit_constants"](CPU)
    return list(zip(sources, fan_outs, targets, ~targets, strict=True))


def carry_tree(original: Method) -> Method:
    @wraps(original)
    def carries(generate: Any, propagate: Any) -> Any:
        if not _are_alike(generate, propagate):
            return original(generate, propagate)
        size = (2, *generate._tensor.shape)
        both = torch.stack([generate._tensor, propagate._tensor], out=empty(size))
        propagates, gate, incoming = both[1], empty(size[1:]), empty(size)
        gate_for_both, scratch = gate.expand(size), (empty(size), incoming)
        for source, fan_out, target, untouched in _levels():
            torch.bitwise_and(propagates, target, out=gate)
            torch.bitwise_and(both, source, out=incoming).mul_(fan_out)
            propagates.bitwise_and_(untouched)
            both.bitwise_xor_(_and(gate_for_both, incoming, scratch))
        return tuple([shared(BinarySharedTensor, half, generate.encoder) for half in both])

    return carries
