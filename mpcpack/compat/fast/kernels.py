"""Exact products of two int64 matrices modulo 2^64, and the choice between them.

Which is fastest depends on the processor, on torch's build and on the number of threads: torch's
own int64 product is as fast as its float64 one on some machines and far slower on others. So the
kernels race once in each process. They all give the same bits, so parties need not agree.
"""

import time
import timeit
from collections.abc import Callable
from functools import cache

import torch

from mpcpack.compat.fast.shares import CPU, empty
from mpcpack.compat.patching import Patch

Kernel = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

LIMB_BITS = 22
# Limbs lie in [-2^21, 2^21), so a sum of this many of their products is at most 2^53, and exact.
LIMB_DEPTH = 2**53 // 2 ** (2 * (LIMB_BITS - 1))
_LIMB_MIN_SIDE = 48  # below this, cutting the operands costs more than the product saves
_AMX_MIN_SIDE = 16  # the same for cutting them into bytes
_THIN = 12  # a result with so few rows or columns takes as long as reading the other operand
_MIN_DEPTH = 4  # shorter sums gain nothing from registers
_RACE_SIDE = 192
_TORCH_HANDICAP = 1.5  # the race fits the cache, which flatters torch's unblocked loop
# Up to this size CrypTen never starts torch's threads, which would hang a process forked later.
_SERIAL_ELEMENTS = 2**15

_loops = Patch("compiled-loops", "torch's int64 matmul keeps no sums in registers.", "speed-up")
# Kernels beside torch's own, each with the shortest side of a product that it is worth using for.
challengers: dict[Kernel, int] = {}


def _limbs(matrix: torch.Tensor) -> list[torch.Tensor]:
    """Three signed float64 digits in base 2^22, lowest first, that give the matrix modulo 2^64."""
    half, mask = 2 ** (LIMB_BITS - 1), 2**LIMB_BITS - 1
    lifted = matrix + (half + (half << LIMB_BITS))
    low, middle, high = lifted & mask, (lifted >> LIMB_BITS) & mask, lifted >> 2 * LIMB_BITS
    return [low.double().sub_(half), middle.double().sub_(half), high.double()]


def with_limbs(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Six float64 products. The other three pairs of limbs are multiples of 2^64."""
    result = empty((left.size(0), right.size(1))).zero_()
    for left_part, right_part in zip(
        left.split(LIMB_DEPTH, 1), right.split(LIMB_DEPTH), strict=True
    ):
        right_limbs = _limbs(right_part)
        for i, left_limb in enumerate(_limbs(left_part)):
            for j, right_limb in enumerate(right_limbs[: 3 - i]):
                result.add_((left_limb @ right_limb).long(), alpha=1 << LIMB_BITS * (i + j))
    return result


def native_kernel(amx: bool = False) -> Kernel:
    """A blocked product in C, on vectors or on AMX. Raises ImportError if it was not built."""
    from mpcpack.compat.fast._native import add_matmul

    def natively(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        (m, k), n = left.shape, right.size(1)
        if n < m and n <= _THIN:  # the C module has a way for few rows
            return natively(right.t(), left.t()).t().contiguous()
        by_columns = right.stride(0) < right.stride(1)
        stored = (right.t() if by_columns else right).contiguous()
        result = empty((m, n)).zero_()
        arrays = left.contiguous().numpy(), stored.numpy(), result.numpy()
        add_matmul(*arrays, m, k, n, by_columns, amx)
        return result

    return natively


@_loops.runs
def enter_native_kernels() -> None:
    from mpcpack.compat.fast._native import has_amx

    challengers[native_kernel()] = 1
    if has_amx():
        challengers[native_kernel(amx=True)] = _AMX_MIN_SIDE


@cache
def _faster_than_torch(threads: int, thin: bool) -> list[Kernel]:
    """The challengers that agree with torch and beat it on this many threads, fastest first."""
    steps = torch.arange(_RACE_SIDE**2, device=CPU).view(_RACE_SIDE, -1)
    matrix = steps * 0x5851F42D4C957F2D  # an odd multiplier spreads the values over the ring
    operands = (matrix[:1], matrix.t()) if thin else (matrix, matrix)
    # On a busy machine, the wall clock would count the turns of other processes.
    clock = time.thread_time if threads == 1 else time.perf_counter

    def best_seconds(kernel: Kernel) -> float:
        return min(timeit.repeat(lambda: kernel(*operands), timer=clock, number=1, repeat=3))

    expected = torch.mm(*operands)
    exact = [kernel for kernel in challengers if torch.equal(kernel(*operands), expected)]
    seconds = {kernel: best_seconds(kernel) for kernel in exact}
    to_beat = _TORCH_HANDICAP * best_seconds(torch.mm)
    return sorted(
        (kernel for kernel in exact if seconds[kernel] < to_beat), key=seconds.__getitem__
    )


def choose(m: int, k: int, n: int) -> Kernel | None:
    """The kernel for [m, k] @ [k, n], or None where torch's own is the best."""
    if k < _MIN_DEPTH or max(m * k, k * n, m * n) <= _SERIAL_ELEMENTS:
        return None
    for kernel in _faster_than_torch(torch.get_num_threads(), min(m, n) <= _THIN):
        if min(m, k, n) >= challengers[kernel]:
            return kernel
    return None


challengers[with_limbs] = _LIMB_MIN_SIDE
