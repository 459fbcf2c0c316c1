"""Draws the masks that CrypTen would, straight into the buffers that they are combined with.

CrypTen calls `torch.randint(-2**63, 2**63 - 1)`, which spends half of its time dividing 64 random
bits by the size of that range. The remainder is the bits themselves, or 0 if they are all ones.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import wraps
from typing import Any

import crypten
import torch

from mpcpack.compat.fast.shares import CPU, empty, is_cpu, shared

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_CHUNK = 2**15  # fits the cache, and is too small for torch to wake its threads


class Op(IntEnum):
    SET = 0
    ADD = 1
    SUB = 2
    XOR = 3
    SKIP = 4  # only advances the generator


_COMBINE: dict[Op, Callable[[torch.Tensor, torch.Tensor], Any]] = {
    Op.SET: torch.Tensor.copy_,
    Op.ADD: torch.Tensor.add_,
    Op.SUB: torch.Tensor.sub_,
    Op.XOR: torch.Tensor.bitwise_xor_,
}


def mix_with_torch(generator: torch.Generator, op: Op, *buffers: torch.Tensor) -> None:
    """Combines the generator's next masks into each contiguous buffer in turn."""
    for buffer in buffers:
        for chunk in buffer.view(-1).split(_CHUNK) if buffer.numel() > _CHUNK else (buffer,):
            masks = torch.empty_like(chunk)
            if chunk.numel() < 1024:
                masks.random_(_LOWEST, _HIGHEST, generator=generator)
            else:
                bits = masks.random_(_LOWEST, None, generator=generator).numpy()
                if op != Op.SKIP:
                    bits[bits == -1] = 0
                    bits ^= _LOWEST
            if op != Op.SKIP:
                _COMBINE[op](chunk, masks)


def native_mixer() -> Callable[..., None]:
    """The same as `mix_with_torch`, in C. Raises ImportError if that module was not built."""
    from mpcpack.compat.fast._native import mix as mix_into

    def mix_natively(generator: torch.Generator, op: Op, *buffers: torch.Tensor) -> None:
        state = generator.get_state()
        state_bytes = state.numpy()
        for buffer in buffers:
            mix_into(state_bytes, op, buffer.numpy())
        generator.set_state(state)

    return mix_natively


def checked(mixer: Callable[..., None]) -> Callable[..., None]:
    """Returns the mixer if it matches this torch's `randint` in values and in final state."""
    ours, theirs = torch.Generator(CPU).manual_seed(1), torch.Generator(CPU).manual_seed(1)
    for count in (1500, 7):
        drawn = empty((count,))
        mixer(ours, Op.SET, drawn)
        expected = torch.randint(_LOWEST, _HIGHEST, (count,), generator=theirs, device=CPU)
        if not (torch.equal(drawn, expected) and torch.equal(ours.get_state(), theirs.get_state())):
            raise RuntimeError("this torch draws random integers in another way")
    return mixer


mix = checked(mix_with_torch)


def generator(name: str) -> torch.Generator:
    return crypten.generators[name][CPU]


def hide(*buffers: torch.Tensor, binary: bool, holds_value: bool) -> None:
    """Turns each buffer into a share: of its value at the party that holds one, else of zero."""
    first, second = (Op.XOR, Op.XOR) if binary else (Op.ADD, Op.SUB)
    mix(generator("prev"), first if holds_value else Op.SET, *buffers)
    mix(generator("next"), second, *buffers)


def random_ring_element(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def draw(size: Any, ring_size: int = 2**64, generator: Any = None, **options: Any) -> Any:
        usual = ring_size == 2**64 and isinstance(size, tuple) and options.keys() <= {"device"}
        if not (usual and is_cpu(options.get("device"))):
            return original(size, ring_size, generator, **options)
        masks = empty(size)
        mix(generator or crypten.generators["local"][CPU], Op.SET, masks)
        return masks

    return draw


def zero_sharing(kind: type, original: Callable[..., Any], *, binary: bool) -> Callable[..., Any]:
    @wraps(original)
    def draw(*size: Any, device: Any = None) -> Any:
        if not (len(size) == 1 and isinstance(size[0], tuple) and is_cpu(device)):
            return original(*size, device=device)
        share = empty(size[0])
        hide(share, binary=binary, holds_value=False)
        return shared(kind, share)

    return draw
