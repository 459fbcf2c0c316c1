"""Correlated randomness for protocols of the user's own. See docs/own-protocols.md."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import crypten
import numpy as np
import torch

from mpcpack.packing.nested import leaves
from mpcpack.protocols.providers import current
from mpcpack.protocols.with_dealer.dealer import Corrections, Dealer, Layout
from mpcpack.protocols.with_dealer.party import MaskHolder
from mpcpack.wire.steps import off_the_record, refuse_between_hosts


def dealt(function: Callable[..., Any] | None = None, *, xor: bool | Sequence[bool] = False) -> Any:
    """Marks `function(random, ...)` as one that the dealer runs, with rank 0's public arguments.

    `random(shape)` gives int64s that are uniform in the ring. The function returns an integer
    tensor or a tuple of them. Every party calls it without `random`, and gets its int64 shares: by
    sum, or by xor where `xor` is true, for all results or for each in turn.
    """
    if function is None:
        return partial(dealt, xor=xor)
    if not callable(function):
        raise TypeError(
            f"Write @mpcpack.dealt or @mpcpack.dealt(xor=True), not dealt({function!r})."
        )
    name = f"@mpcpack.dealt {getattr(function, '__name__', function)}()"

    @wraps(function)
    def shares(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if any(map(crypten.is_encrypted_tensor, leaves([args, kwargs], depth=4))):
            raise TypeError(f"{name} runs on the dealer, so it takes no secret. Pass x.shape.")
        return _take_shares(name, function.__module__, partial(_deal, function, args, kwargs, xor))

    return shares


def _take_shares(name: str, module: str, call: Callable[[Dealer], Any]) -> Any:
    refuse_between_hosts(name, "a dealer runs no code that it is sent")
    if not isinstance(party := current(), MaskHolder):
        raise RuntimeError(f'{name} needs a dealer, and "2PC" has none. Use provider="TTP".')
    layout = party.ask_to_run(call, module)
    with off_the_record():  # the shapes, which a protocol that was built in would know
        layout = crypten.communicator.get().broadcast_obj(layout, 0)
    if isinstance(layout, str):
        raise RuntimeError(f"{name} failed on the dealer.\n{layout}")
    is_single, shapes = layout
    shares = [torch.from_numpy(party.dealt(shape).copy()) for shape in shapes]
    return shares[0] if is_single else tuple(shares)


def _deal(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    xor: bool | Sequence[bool],
    dealer: Dealer,
) -> tuple[Layout, Corrections]:
    def random(*shape: Any) -> torch.Tensor:
        return torch.from_numpy(dealer.private.draw(torch.empty(*shape, device="meta").shape))

    results = function(random, *args, **kwargs)
    is_single = not isinstance(results, tuple | list)
    values = list(map(_in_the_ring, [results] if is_single else results))
    by_xor = xor if isinstance(xor, Sequence) else [xor] * len(values)
    if len(by_xor) != len(values):
        raise ValueError(f"xor has {len(by_xor)} entries for {len(values)} results.")
    corrections = (
        value.ravel() ^ dealer.others(value.size, np.bitwise_xor)
        if is_xor
        else dealer.correction(value.ravel())
        for value, is_xor in zip(values, by_xor, strict=True)
    )
    return (is_single, [list(value.shape) for value in values]), corrections


def _in_the_ring(result: Any) -> np.ndarray:
    value = result.detach().numpy() if isinstance(result, torch.Tensor) else np.asarray(result)
    if value.dtype.kind not in "biu":
        what = value.dtype if value.dtype.kind in "fc" else type(result).__name__
        raise TypeError(
            f"It must return integer tensors, not {what}. A number x with 16 fractional bits is "
            "(x * 2**16).round().long()."
        )
    return value.astype(np.int64)
