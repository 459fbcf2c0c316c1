"""Asserts that an encrypted computation gives what the same one gives in plaintext."""

from typing import Any

from mpcpack.numerics.comparison.comparing import Comparison, compare_quietly, diagnose


def assert_matches_plaintext(
    fn: Any,
    *inputs: Any,
    world_size: int | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    gradients: bool = False,
    **options: Any,
) -> Comparison:
    """Runs a function or model as `mpcpack.compare` does, and raises its diagnosis on a mismatch.

    Args:
        world_size: the number of parties, 2 by default.
        atol, rtol: an error of `atol + rtol * abs(plain)` is allowed. If one is given, the other
            is zero. By default both follow the precision and the approximations that are used.
        gradients: also check the gradients of the inputs and of the model's parameters.
        options: those of `mpcpack.compare`.
    """
    __tracebackhide__ = True
    comparison = compare_quietly(fn, inputs, world_size, gradients=gradients, **options)
    if diagnosis := diagnose(comparison, atol, rtol):
        raise AssertionError(diagnosis)
    return comparison
