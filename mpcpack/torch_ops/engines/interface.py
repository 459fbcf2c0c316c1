"""What a protocol must provide, and which one is in force."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor as Shared
from crypten.mpc.primitives import BinarySharedTensor as SharedBits

from mpcpack.compat.stubs import Hook, Protocols, observing

Public = torch.Tensor | float


class Engine(ABC):
    """The primitives from which every operation on a secret is built.

    A method whose name ends in an underscore changes its first operand.
    """

    name: ClassVar[str]
    # Whether a truncation is off by at most one unit, and a public factor keeps all its digits.
    exact: ClassVar[bool] = False
    # Its own protocols for steps of `engine.functions`, which are otherwise made of the primitives.
    fused: Mapping[str, Callable[..., Any]] = MappingProxyType({})

    @abstractmethod
    def zero_sharing(self, *size: Any, device: Any = None) -> Shared:
        """This party's share of zeros, which masks an input."""

    @abstractmethod
    def ring_product(self, op: str, x: Shared, y: Shared, **options: Any) -> Shared:
        """`torch.<op>` of two secrets, modulo 2^64."""

    @abstractmethod
    def multiply(
        self, x: Shared, y: Shared | Public, op: str, inplace: bool = False, **options: Any
    ) -> Shared:
        """`torch.<op>` in fixed point: a ring product, then a truncation by the scale of x."""

    @abstractmethod
    def square_(self, x: Shared) -> Shared:
        """x * x in fixed point."""

    @abstractmethod
    def divide_(self, x: Shared, y: Public) -> Shared:
        """x / y, which for a whole y is a truncation."""

    @abstractmethod
    def is_negative(self, x: MPCTensor) -> MPCTensor:
        """Ones and zeros, with no fractional bits."""

    @abstractmethod
    def is_zero(self, x: MPCTensor) -> MPCTensor:
        """Likewise. CrypTen calls it among two parties, and `is_negative` twice among more."""

    @abstractmethod
    def to_binary(self, x: Shared) -> SharedBits:
        """The same ring elements, shared by xor."""

    @abstractmethod
    def to_arithmetic(
        self, x: SharedBits, precision: int | None = None, bits: int | None = None
    ) -> Shared:
        """The lowest `bits` of x, shared by sum."""

    def keep_open(self, share: torch.Tensor) -> None:  # noqa: B027
        """A hint that this share will be an operand again and again, as a weight is."""

    def is_kept(self, share: torch.Tensor) -> bool:
        """Whether the share lies in one that was so marked, and a copy of it would cost more."""
        return False

    def hooks(self) -> Sequence[Hook]:
        """The methods of CrypTen's tensors and layers that this engine has a better way for."""
        return ()


_hooks = ExitStack()  # those of the engine in force


def _install(engine: Engine | None) -> None:
    _hooks.close()
    Protocols.engine = engine
    _hooks.enter_context(observing("engine", engine.hooks() if engine else ()))


@contextmanager
def using(engine: Engine) -> Iterator[None]:
    before = Protocols.engine
    _install(engine)
    try:
        yield
    finally:
        _install(before)
