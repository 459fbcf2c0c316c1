"""Makes a CrypTensor around a share, where CrypTen encodes and shares an empty list first."""

from typing import Any

from crypten.mpc import MPCTensor

from mpcpack.compat.fast import kernels
from mpcpack.compat.patching import Patch

_overhead = Patch("tensor-overhead", "Each result began as a shared empty list.", "speed-up")
_loops = Patch("compiled-loops", "torch's int64 matmul keeps no sums in registers.", "speed-up")


def wrapped(inner: Any, ptype: Any) -> MPCTensor:
    result = object.__new__(MPCTensor)
    result.requires_grad, result.grad, result.grad_fn = False, None, None
    result._tensor, result.ptype = inner, ptype
    return result


@_overhead.instead(MPCTensor, "shallow_copy")
def shallow_copy(self: MPCTensor) -> MPCTensor:
    """Returns a copy that uses the same share."""
    return wrapped(self._tensor, self.ptype)


_overhead.sets(MPCTensor, shape=property(lambda self: self._tensor._tensor.size()))
_overhead.sets(MPCTensor, dim=lambda self: self._tensor._tensor.dim())
_loops.runs(kernels.enter_native_kernels)
