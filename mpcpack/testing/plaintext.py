"""Asserts that an encrypted computation gives what the same one gives in plaintext."""

from typing import Any

from mpcpack.numerics.comparison.comparing import Comparison, compare_quietly, diagnose
from mpcpack.testing.defaults import with_test_options


def assert_matches_plaintext(
    fn: Any,
    *inputs: Any,
    world_size: int | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    gradients: bool = False,
    reference: Any = None,
    **options: Any,
) -> Comparison:
    """Runs a function or model as `mpcpack.compare` does, and raises its diagnosis on a mismatch.

    Args:
        world_size: the number of parties; by default the running test's, or 2.
        atol, rtol: an error of `atol + rtol * abs(plain)` is allowed. If one is given, the other
            is zero. By default both follow the precision and the approximations that are used.
        gradients: also check the gradients of the inputs and of the model's parameters.
        reference: the plain function, where `fn` works on shares.
        options: those of `mpcpack.compare`. The running test's are the defaults.
    """
    __tracebackhide__ = True
    options |= {"world_size": world_size, "gradients": gradients, "reference": reference}
    if options.get("parties") is None:
        options = with_test_options(options)
    comparison = compare_quietly(fn, inputs, **options)
    if diagnosis := diagnose(comparison, atol, rtol):
        raise AssertionError(diagnosis)
    return comparison
