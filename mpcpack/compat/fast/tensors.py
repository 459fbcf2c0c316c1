"""Makes a CrypTensor around a share, where CrypTen encodes and shares an empty list first."""

from typing import Any

from crypten.mpc import MPCTensor

from mpcpack.compat.fast import kernels
from mpcpack.compat.patching import replace, speed_up


def wrapped(inner: Any, ptype: Any) -> MPCTensor:
    result = object.__new__(MPCTensor)
    result.requires_grad, result.grad, result.grad_fn = False, None, None
    result._tensor, result.ptype = inner, ptype
    return result


def shallow_copy(self: MPCTensor) -> MPCTensor:
    """Returns a copy that uses the same share."""
    return wrapped(self._tensor, self.ptype)


@speed_up
def tensor_overhead() -> None:
    """Each operation shares an empty list to make its result, and asks three objects its size."""
    replace(MPCTensor, "shallow_copy", lambda _: shallow_copy)
    replace(MPCTensor, "shape", lambda _: property(lambda self: self._tensor._tensor.size()))
    replace(MPCTensor, "dim", lambda _: lambda self: self._tensor._tensor.dim())


@speed_up
def compiled_loops() -> None:
    """torch's int64 matrix product keeps no sums in registers."""
    kernels.enter_native_kernels()
