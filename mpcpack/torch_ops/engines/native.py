"""The native engine's primitives. Those for shares by xor are CrypTen's."""

import math
from collections.abc import Sequence
from typing import Any

import crypten
import numpy as np
import torch
from crypten.mpc import MPCTensor

from mpcpack import protocols
from mpcpack.compat.fast import products as ring
from mpcpack.compat.fast.config import setting
from mpcpack.compat.fast.shares import shared
from mpcpack.compat.patching import Method
from mpcpack.compat.stubs import Hook
from mpcpack.protocols import public_factors
from mpcpack.protocols.operations import as_array
from mpcpack.secret import comparisons
from mpcpack.torch_ops.engines import methods
from mpcpack.torch_ops.engines.crypten import CrypTenEngine
from mpcpack.torch_ops.engines.interface import Public, Shared

_ONE = np.ones(1)


class NativeEngine(CrypTenEngine):
    name = "native"
    exact = True

    def _party(self) -> protocols.Operations:
        if setting("mpc", "protocol") != "beaver" or setting("mpc", "active_security"):
            raise ValueError(
                "The native engine has neither CrypTen's replicated protocol nor its "
                'active_security. Leave those settings alone, or use engine="crypten".'
            )
        return protocols.current()

    def ring_product(self, op: str, x: Shared, y: Shared, **options: Any) -> Shared:
        return shared(Shared, self._times_secret(x, y, op, 0, options))

    def multiply(
        self, x: Shared, y: Shared | Public, op: str, inplace: bool = False, **options: Any
    ) -> Shared:
        encoder = x.encoder
        if isinstance(y, Shared):
            shift = encoder._precision_bits if y.encoder._scale > 1 else 0
            share = self._times_secret(x, y, op, shift, options)
            encoder = encoder if encoder._scale > 1 else y.encoder
        else:
            share = self._times_public(x._tensor, _public(y, op), op, options)
        return _store(x, share, encoder) if inplace else shared(Shared, share, encoder)

    def square_(self, x: Shared) -> Shared:
        x.share = self._times_secret(x, x, "mul", x.encoder._precision_bits, {})
        return x

    def divide_(self, x: Shared, y: Public) -> Shared:
        divisor = _public(y, "div").double()
        if not divisor.all():
            raise ZeroDivisionError("Cannot divide a secret by a public zero.")
        _require_finite(1 / divisor)
        return _store(x, self._scaled(x._tensor, _ONE, divisor.numpy()), x.encoder)

    def is_negative(self, x: MPCTensor) -> MPCTensor:
        if x.ptype != crypten.mpc.arithmetic:
            return super().is_negative(x)
        return comparisons.less(x, 0)

    def is_zero(self, x: MPCTensor) -> MPCTensor:
        return comparisons.equal(x, 0)

    def keep_open(self, share: torch.Tensor) -> None:
        protocols.current().keep(share)

    def is_kept(self, share: torch.Tensor) -> bool:
        return protocols.current().is_kept(share)

    def hooks(self) -> Sequence[Hook]:
        return [*methods.hooks(), (crypten.nn.Module, "__call__", self._marking_weights)]

    def _marking_weights(self, call: Method) -> Method:
        def call_model(model: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not model.encrypted or (operations := protocols.current()).in_model:
                return call(model, *args, **kwargs)
            for module in model.modules():
                for held in (*module._parameters.values(), *module._buffers.values()):
                    if isinstance(held, MPCTensor):
                        self.keep_open(held.share)
            operations.in_model = True
            try:
                return call(model, *args, **kwargs)
            finally:
                operations.in_model = False

        return call_model

    def _times_secret(
        self, x: Shared, y: Shared, op: str, shift: int, options: dict[str, Any]
    ) -> torch.Tensor:
        shares = x._tensor, y._tensor
        if op != "mul" and not (shares[0].dim() and shares[1].dim()):
            getattr(torch, op)(*shares, **options)  # raises torch's error
        result = self._party().product(*shares, shift, op, options)
        return as_share(result, () if _is_scalar(op, *shares) else result.shape)

    def _times_public(
        self, share: torch.Tensor, factor: torch.Tensor, op: str, options: dict[str, Any]
    ) -> torch.Tensor:
        if factor.is_floating_point():
            _require_finite(factor)
        if not factor.is_floating_point() or not factor.frac().any():
            return ring.product(op, share, factor.long(), **options)
        numbers = factor.double().numpy()
        if op == "mul":
            return self._scaled(share, numbers, _ONE)
        result = public_factors.multiply_public(
            self._party(), as_array(share), numbers, op, options
        )
        return as_share(result, () if _is_scalar(op, share, factor) else result.shape)

    def _scaled(self, share: torch.Tensor, factor: np.ndarray, divisor: np.ndarray) -> torch.Tensor:
        public = divisor if factor is _ONE else factor
        shape = torch.broadcast_tensors(share, torch.from_numpy(public))[0].shape
        party, x = self._party(), as_array(share)
        sign, exponent = math.frexp((factor / divisor).item()) if public.size == 1 else (0, 0)
        if abs(sign) == 0.5 and exponent > -62:  # a power of two needs one truncation or none
            return as_share(party.shift(x if sign > 0 else -x, 1 - exponent), shape)
        return as_share(
            party.as_one(public_factors.scale, x, *np.atleast_1d(factor, divisor)), shape
        )


def as_share(array: np.ndarray, shape: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array).reshape(shape))


def _is_scalar(op: str, x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.dim() == y.dim() == (1 if op == "matmul" else 0)


def _public(value: Any, op: str) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, int | float):
        is_whole = isinstance(value, int) and abs(value) < 2**63
        return torch.tensor(
            value if is_whole else float(value), dtype=None if is_whole else torch.float64
        )
    raise TypeError(f"Cannot {op} {type(value)} with {Shared}")


def _require_finite(factor: torch.Tensor) -> None:
    if not (factor.abs() < 2.0**63).all():
        raise ValueError(
            "Cannot multiply a secret by NaN, an infinity, or 2^63 or more: fixed point has none."
        )


def _store(x: Shared, share: torch.Tensor, encoder: Any) -> Shared:
    if share.shape == x._tensor.shape:
        x._tensor.copy_(share)
    else:
        x.share = share
    x.encoder = encoder
    return x
