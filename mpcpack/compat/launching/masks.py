"""CrypTen's masks from keystreams, in place of a Mersenne Twister with a 32-bit seed."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import crypten
import numpy as np
import torch
from crypten.common import rng
from crypten.cuda import CUDALongTensor
from crypten.mpc.primitives import arithmetic, binary
from crypten.mpc.provider import tfp_provider, ttp_provider

from mpcpack.compat import keystreams
from mpcpack.compat.fast.shares import CPU, empty, shared
from mpcpack.compat.keystreams import Keys, Keystream
from mpcpack.compat.patching import Method, Patch

_masks = Patch("keyed-masks", "A peer can search the 32-bit seed of theirs.", "under the repairs")


class FixedKeys(Keys):
    """Those of `crypten.manual_seed`, which whoever reads the program knows."""


def current_keys() -> Keys:
    if Keys.current is None:
        raise RuntimeError("CrypTen is not initialized. Call crypten.init() first.")
    return Keys.current


def local_stream() -> Keystream:
    return current_keys().streams["local"]


def _placed(masks: torch.Tensor, device: Any) -> Any:
    if device in (None, CPU, "cpu"):
        return masks
    masks = masks.to(device)
    return CUDALongTensor(masks) if masks.is_cuda else masks


def _stream_behind(generator: Any) -> Keystream | None:
    """None for a generator of the program's own, or CrypTen's public one."""
    if generator is None or isinstance(generator, Keystream):
        return generator or local_stream()
    for name, stream in Keys.current.streams.items() if Keys.current else ():
        if any(generator is own for own in crypten.generators[name].values()):
            return stream
    return None


@_masks.around((rng, arithmetic, tfp_provider, ttp_provider), "generate_random_ring_element")
def _random_ring_element(
    original: Method, size: Any, ring_size: int = 2**64, generator: Any = None, **options: Any
) -> Any:
    if (stream := _stream_behind(generator)) is None:
        return original(size, ring_size, generator, **options)
    masks = stream.draw(tuple(size))
    if ring_size != 2**64:
        masks[...] = (masks.view(np.uint64) % np.uint64(ring_size)).view(np.int64)
        masks -= ring_size // 2
    return _placed(torch.from_numpy(masks), options.get("device"))


@_masks.around((rng, binary, tfp_provider, ttp_provider), "generate_kbit_random_tensor")
def _random_bits(
    original: Method, size: Any, bitlength: int | None = None, generator: Any = None, **options: Any
) -> Any:
    if (stream := _stream_behind(generator)) is None:
        return original(size, bitlength, generator, **options)
    masks = stream.draw(tuple(size))
    if bitlength not in (None, 64):
        masks &= (1 << bitlength) - 1
    return _placed(torch.from_numpy(masks), options.get("device"))


def _share_of_zero(kind: type, size: Any, device: Any = None) -> Any:
    share, by_xor = empty(tuple(size)), kind is binary.BinarySharedTensor
    (first, is_added), *others = current_keys().zero_streams
    words = first.fill(share.numpy())
    if not (by_xor or is_added):
        np.negative(words, out=words)
    for stream, is_added in others:
        stream.mix_into(words, np.bitwise_xor if by_xor else np.add if is_added else np.subtract)
    return shared(kind, _placed(share, device))


for _kind in (arithmetic.ArithmeticSharedTensor, binary.BinarySharedTensor):
    _masks.sets(_kind, PRZS=staticmethod(partial(_share_of_zero, _kind)))


def _as_tensor(key: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(key), dtype=torch.int64)


def _receive_key(receive: Callable[[torch.Tensor], Any]) -> bytes:
    key = _as_tensor(bytes(keystreams.KEY_BYTES))
    receive(key).wait()
    return key.numpy().tobytes()


def _wait_for(requests: Iterable[Any]) -> None:
    for request in list(requests):
        request.wait()


def _agree_keys(own: bytes, proposer: bytes, kind: type[Keys] = Keys) -> None:
    """Of each two parties, the lower rank chooses their key and sends it to the other."""
    communicator = crypten.communicator.get()
    rank, world_size = communicator.get_rank(), communicator.get_world_size()
    pairs = {
        peer: _receive_key(lambda key, peer=peer: communicator.irecv(key, src=peer))  # type: ignore[misc]
        for peer in range(rank)
    }
    later = {peer: keystreams.derive(proposer, str(peer)) for peer in range(rank + 1, world_size)}
    _wait_for(communicator.isend(_as_tensor(key), peer) for peer, key in later.items())
    Keys.current = kind(rank, world_size, own, pairs | later)


@_masks.around(crypten, "_setup_prng")
def _keys_from_the_system(original: Method) -> None:
    original()
    _agree_keys(keystreams.new_key(), keystreams.new_key())


@_masks.around(crypten, "manual_seed")
def _keys_from_seeds(original: Method, next_seed: int, local_seed: int, global_seed: int) -> None:
    original(next_seed, local_seed, global_seed)
    rank = crypten.communicator.get().get_rank()
    own, proposer = (keystreams.key_from_seed(int(seed)) for seed in (local_seed, next_seed))
    proposer = keystreams.derive(proposer, f"rank {rank}")
    _agree_keys(keystreams.derive(own, "own"), proposer, FixedKeys)


def dealt_stream(key: bytes) -> Keystream:
    """What a party and the dealer both draw that party's part of CrypTen's tuples from."""
    return Keystream(key, "tuples")


@_masks.instead(ttp_provider.TTPClient._TTPClient__TTPClient, "_setup_generators")
def _receive_dealer_key(client: Any) -> None:
    dealer = crypten.communicator.get().get_ttp_rank()
    key = _receive_key(lambda key: torch.distributed.irecv(key, dealer, client.ttp_group))
    torch.distributed.barrier(group=client.ttp_group)
    keys = current_keys()
    keys.pairs[keys.world_size] = key
    client.generator = client.generator_cuda = dealt_stream(key)


@_masks.instead(ttp_provider.TTPServer, "_setup_generators")
def _send_dealer_keys(server: Any) -> None:
    keys = [keystreams.new_key() for _ in range(crypten.communicator.get().get_world_size())]
    _wait_for(
        torch.distributed.isend(_as_tensor(key), rank, server.ttp_group)
        for rank, key in enumerate(keys)
    )
    torch.distributed.barrier(group=server.ttp_group)
    server.keys = keys
    server.generators = server.generators_cuda = list(map(dealt_stream, keys))
