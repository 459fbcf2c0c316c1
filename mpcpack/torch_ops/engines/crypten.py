"""CrypTen's own protocols: the default engine."""

from typing import Any

from crypten.mpc import MPCTensor

from mpcpack.compat.stubs import Protocols
from mpcpack.torch_ops.engines.interface import Engine, Public, Shared, SharedBits

_cryptens = Protocols.cryptens


class CrypTenEngine(Engine):
    name = "crypten"

    def zero_sharing(self, *size: Any, device: Any = None) -> Shared:
        return _cryptens["zero_sharing"](*size, device=device)

    def ring_product(self, op: str, x: Shared, y: Shared, **options: Any) -> Shared:
        return _cryptens["ring_product"](op, x, y, **options)

    def multiply(
        self, x: Shared, y: Shared | Public, op: str, inplace: bool = False, **options: Any
    ) -> Shared:
        return _cryptens["multiply"](x, y, op, inplace, **options)

    def square_(self, x: Shared) -> Shared:
        return _cryptens["square_"](x)

    def divide_(self, x: Shared, y: Public) -> Shared:
        return _cryptens["divide_"](x, y)

    def is_negative(self, x: MPCTensor) -> MPCTensor:
        return _cryptens["is_negative"](x)

    def is_zero(self, x: MPCTensor) -> MPCTensor:
        return _cryptens["is_zero"](x)

    def to_binary(self, x: Shared) -> SharedBits:
        return _cryptens["to_binary"](x)

    def to_arithmetic(
        self, x: SharedBits, precision: int | None = None, bits: int | None = None
    ) -> Shared:
        return _cryptens["to_arithmetic"](x, precision, bits)
