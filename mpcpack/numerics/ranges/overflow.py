"""Finds what does not fit the ring on the native engine, cheaply enough for every test.

Operands are only noted as they go by. They are opened together when the program next opens a
value, before it can see one that an overflow has spoiled.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import crypten
import crypten.communicator as comm
import numpy as np
import torch
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor
from xxhash import xxh3_64_intdigest

from mpcpack import wire
from mpcpack.compat.patching import Method
from mpcpack.compat.products import PRODUCTS
from mpcpack.compat.stubs import Hook, Protocols, observing
from mpcpack.numerics.ranges.records import CallSite
from mpcpack.wire.sites import current_layer, user_site
from mpcpack.wire.steps import current_steps

_MOST_NOTED_BYTES = 1 << 22


class Limit(NamedTuple):
    """`size` of the operands' values must stay under 2^(`bits` - their fractional bits)."""

    label: str
    size: Callable[..., torch.Tensor]
    bits: int


def _quotient(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.where(b == 0, 0, a / b)


def _mean_square(x: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    return x.square().sum(-1) / divisor.clamp(max=2**30)


# The protocols whose range is narrower than that of a stored value.
FUSED_LIMITS = {
    "divide": Limit("div", _quotient, 48),
    "mean_square": Limit("var", _mean_square, 58),
    "unit_rms": Limit("norm", lambda x, _: x.norm(dim=-1), 50),
    **{name: Limit(name, lambda x, *_: x, 59) for name in ("log", "sqrt", "rsqrt")},
}


def product_bits(name: str, bits: int, other_bits: int | None, is_whole: bool) -> int:
    """A product must stay under 2^(63 - this). `other_bits` is None for a public factor."""
    if other_bits is not None:
        return bits + other_bits + bool(bits and other_bits)
    if is_whole:
        return bits
    bits = bits or int(crypten.cfg.encoder.precision_bits)
    return bits + 1 if name == "mul" else bits + 17


class _Secret(NamedTuple):
    share: np.ndarray
    bits: int


class _Noted(NamedTuple):
    place: CallSite
    operands: list[Any]
    size: Callable[..., torch.Tensor]
    scale_bits: int
    terms: int | None  # of a product, whose size is at most so many of the largest factors'
    is_local: bool  # it sent no message, so the other ranks may not have done the same


def _bits(value: Any) -> int:
    return int(value.encoder._precision_bits)


def _is_secret(value: Any) -> bool:
    return isinstance(value, MPCTensor) and value.ptype == crypten.mpc.arithmetic


def _public(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64).detach()


class _Checker:
    def __init__(self) -> None:
        self._communicator = comm.get()
        self._ledger = current_steps("checking_overflow").ledger
        self._noted: list[_Noted] = []
        self._bytes = 0

    def _run(self, call: Callable[[], Any], operands: Sequence[Any], label: str, *rest: Any) -> Any:
        __tracebackhide__ = True
        if comm.get() is not self._communicator:  # a simulation inside the test
            return call()
        rounds = self._ledger.rounds
        result = call()
        is_local = rounds == self._ledger.rounds and self._communicator.get_world_size() > 1
        copies = [
            _Secret(each.share.numpy().copy(), _bits(each)) if _is_secret(each) else each.clone()
            for each in operands
        ]
        place = CallSite(label, user_site(), current_layer())
        self._noted.append(_Noted(place, copies, *rest, is_local))  # type: ignore[call-arg]
        if not is_local:
            self._bytes += sum(each.share.nbytes for each in copies if isinstance(each, _Secret))
            if self._bytes > _MOST_NOTED_BYTES:
                self.check()
        return result

    def product(self, name: str, multiply: Method) -> Method:
        op = "mul" if name in ("square", "div") else name

        def watched(x: Any, *args: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            call, y = partial(multiply, x, *args, **options), args[0] if args else x
            is_number = isinstance(y, int | float | torch.Tensor | np.ndarray | np.number)
            if not _is_secret(x) or not (is_number or (_is_secret(y) and name != "div")):
                return call()
            if not is_number:
                bits = product_bits(op, _bits(x), _bits(y), False)
            else:
                y = 1 / _public(y) if name == "div" else _public(y)
                if op == "mul" and not (y.abs() > 1).any():
                    return call()
                bits = product_bits(op, _bits(x), None, not y.frac().any())
            terms = 1 if op == "mul" else x.shape[-1] if op == "matmul" and x.dim() else y.numel()
            size = partial(getattr(torch, op), **options)
            if y is x:
                return self._run(call, (x,), name, lambda x: size(x, x), bits, terms)
            return self._run(call, (x, y), name, size, bits, terms)

        return watched

    def protocol(self, run: Method) -> Method:
        def watched(name: str, protocol: Method, *operands: Any) -> Any:
            __tracebackhide__ = True
            call = partial(run, name, protocol, *operands)
            if (limit := FUSED_LIMITS.get(name)) is None:
                return call()
            values = [each if _is_secret(each) else _public(each) for each in operands]
            return self._run(call, values, limit.label, limit.size, fused_bits(limit, values), None)

        return watched

    def opening(self, reveal: Method) -> Method:
        def reveal_and_check(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = reveal(*args, **kwargs)  # first, since it shows that the ranks are in step
            if comm.get() is self._communicator:
                self.check()
            return result

        return reveal_and_check

    def finish(self) -> None:
        __tracebackhide__ = True
        if not all(each.is_local for each in self._noted):
            self.check()

    def _sum(self, words: np.ndarray) -> np.ndarray:
        with wire.off_the_record():
            return self._communicator.all_reduce(torch.from_numpy(words)).numpy()

    def check(self) -> None:
        __tracebackhide__ = True
        noted, self._noted, self._bytes = self._noted, [], 0
        local = [each for each in noted if each.is_local]
        outline = repr([(each.place.site.line, _shapes(each)) for each in local])
        claim = np.array([xxh3_64_intdigest(outline.encode()) >> 1])
        # One round opens what all ranks must have, and tells whether they have the rest alike.
        total, found = self._open([each for each in noted if not each.is_local], claim)
        if local and total == claim * self._communicator.get_world_size():
            found |= self._open(local, claim)[1]
        for one in noted:
            if id(one) in found:
                _judge(one, found[id(one)])

    def _open(self, noted: list[_Noted], claim: np.ndarray) -> tuple[Any, dict[int, list[Any]]]:
        """The sum of the ranks' claims, and the operands of each note."""
        shares = [each.share.ravel() for one in noted for each in _secrets(one)]
        opened, start, found = self._sum(np.concatenate([claim, *shares])), 1, {}
        for one in noted:
            values = []
            for each in one.operands:
                if isinstance(each, _Secret):
                    ring = opened[start : (start := start + each.share.size)]
                    each = _Secret(ring.reshape(each.share.shape), each.bits)
                values.append(each)
            found[id(one)] = values
        return opened[:1], found


def fused_bits(limit: Limit, operands: Sequence[Any]) -> int:
    bits = max(_bits(each) for each in operands if _is_secret(each))
    return 63 - limit.bits + (bits or int(crypten.cfg.encoder.precision_bits))


def _secrets(noted: _Noted) -> list[_Secret]:
    return [each for each in noted.operands if isinstance(each, _Secret)]


def _shapes(noted: _Noted) -> list[tuple[int, ...]]:
    return [each.share.shape for each in _secrets(noted)]


def _largest(value: Any) -> float:
    array, bits = value if isinstance(value, _Secret) else (value.numpy(), 0)
    return max(float(array.max(initial=0)), -float(array.min(initial=0))) / 2**bits


def _judge(noted: _Noted, operands: list[Any]) -> None:
    __tracebackhide__ = True
    limit = 2.0 ** (63 - noted.scale_bits)
    if noted.terms and noted.terms * (sizes := [*map(_largest, operands)])[0] * sizes[-1] < limit:
        return
    results = noted.size(
        *(
            torch.from_numpy(each.share).double() / 2**each.bits
            if isinstance(each, _Secret)
            else each
            for each in operands
        )
    ).flatten()
    if len(results) and abs(worst := results[results.abs().argmax()].item()) >= limit:
        from mpcpack.numerics.ranges import findings  # slow to import, in every new rank

        bits = max(each.bits for each in _secrets(noted))
        finding = findings.overflow(noted.place, worst, 2.0**noted.scale_bits, bits)
        raise AssertionError(str(finding))


@contextmanager
def checking_overflow() -> Iterator[None]:
    """Raises AssertionError for a result in the block that does not fit, with its line and range.

    Every party must enter it. It opens operands to every party, so it is for tests only.
    """
    __tracebackhide__ = True
    checker = _Checker()
    hooks: list[Hook] = [
        *(
            (MPCTensor, name, partial(checker.product, name))
            for name in (*PRODUCTS, "square", "div")
        ),
        (Protocols, "run", checker.protocol),
        (ArithmeticSharedTensor, "reveal", checker.opening),
        (ArithmeticSharedTensor, "reveal_batch", checker.opening),
    ]
    with observing("overflow", hooks):
        yield
    checker.finish()
