"""CrypTen's own approximations: how far off they may be, and what makes them better."""

from typing import NamedTuple

RELATIVE_TOLERANCE = 0.06
# An absolute error that neither rounding nor an approximation inside its domain explains.
FAR_OFF = 0.05


class Approximation(NamedTuple):
    absolute_tolerance: float
    settings: tuple[str, ...]  # beside those of the approximations that it calls
    advice: str


_RESCALE = "Rescale with a public c: "
_CLAMP = "Clamp the input first, as in x.clamp(-16, 16)"
_TRIG = Approximation(0.05, ("trig_iterations",), "Subtract whole turns from the angle first")

APPROXIMATIONS = {
    "exp": Approximation(0.01, ("exp_iterations",), "Subtract the maximum first, and clamp"),
    "log": Approximation(
        0.02, ("log_iterations", "log_exp_iterations"), _RESCALE + "log(x / c) + log(c)"
    ),
    "reciprocal": Approximation(0.002, ("reciprocal_nr_iters",), _RESCALE + "(1 / (x / c)) / c"),
    "sqrt": Approximation(0.01, ("sqrt_nr_iters",), _RESCALE + "sqrt(x / c) * sqrt(c)"),
    "inv_sqrt": Approximation(0.002, ("sqrt_nr_iters",), _RESCALE + "inv_sqrt(x / c) / sqrt(c)"),
    "sigmoid": Approximation(0.01, (), _CLAMP),
    "tanh": Approximation(0.01, (), _CLAMP),
    "erf": Approximation(0.01, ("erf_iterations",), "Use torch.erf"),
    **dict.fromkeys(("cos", "sin", "cossin"), _TRIG),
}
# These are log(100 x) - log(100) and 64 / (64 x), so they carry those functions' errors.
IN_01 = "(input_in_01)"
APPROXIMATIONS["log" + IN_01] = APPROXIMATIONS["log"]._replace(absolute_tolerance=0.15)
APPROXIMATIONS["reciprocal" + IN_01] = APPROXIMATIONS["reciprocal"]._replace(absolute_tolerance=0.1)
