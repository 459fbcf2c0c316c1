"""Fits the series in mpcpack/protocols/curves.json. Run it to write that file anew."""

import json
import math
from importlib.resources import files

import numpy as np
import torch
from torch.nn import functional

from mpcpack.protocols.curves import WEIGHT_BITS


def slope_of(function):
    return lambda x: torch.func.vmap(torch.func.grad(function))(x)


def gelu_tanh(x):
    return functional.gelu(x, approximate="tanh")


# name: (function, low, high, period, largest error)
CURVES = {
    "exp": (torch.exp, -5, 0, 16, 5e-8),
    "sigmoid": (torch.sigmoid, -12, 12, 32, 4e-6),
    "softplus": (functional.softplus, -12, 12, 32, 8e-6),
    "erf": (torch.erf, -3.25, 3.25, 16, 8e-6),
    "erf_slope": (slope_of(torch.erf), -3.5, 3.5, 8, 8e-6),
    "gelu": (functional.gelu, -4.75, 4.75, 16, 8e-6),
    "gelu_slope": (slope_of(functional.gelu), -5, 5, 16, 8e-6),
    "gelu_tanh": (gelu_tanh, -4.5, 4.5, 16, 8e-6),
    "gelu_tanh_slope": (slope_of(gelu_tanh), -5, 5, 16, 8e-6),
    "log": (torch.log, 0.999, 4, 8, 5e-7),
    "reciprocal": (torch.reciprocal, 0.999, 4, 8, 5e-7),
    "rsqrt": (torch.rsqrt, 0.999, 4, 8, 5e-7),
    "sqrt": (torch.sqrt, 0.999, 4, 8, 5e-7),
    "sin": (torch.sin, -math.pi, math.pi, math.tau, 1e-8),
    "cos": (torch.cos, -math.pi, math.pi, math.tau, 1e-8),
    "atan": (torch.atan, -0.01, 1.01, 4, 2e-7),
    "times_cotangent": (lambda u: u.cos() / torch.sinc(u / math.pi), -1.6, 1.6, 8, 2e-7),
    "sigmoid_fine": (torch.sigmoid, -15.5, 15.5, 40, 2e-7),
    "softplus_fine": (functional.softplus, -15.5, 15.5, 40, 2e-7),
    "erf_fine": (torch.erf, -3.75, 3.75, 12, 2e-7),
    "erf_slope_fine": (slope_of(torch.erf), -4, 4, 8, 2e-7),
    "gelu_fine": (functional.gelu, -5.5, 5.5, 16, 2e-7),
    "gelu_slope_fine": (slope_of(functional.gelu), -5.75, 5.75, 16, 2e-7),
    "gelu_tanh_fine": (gelu_tanh, -5.25, 5.25, 16, 2e-7),
    "gelu_tanh_slope_fine": (slope_of(gelu_tanh), -5.5, 5.5, 16, 2e-7),
    "reciprocal_fine": (torch.reciprocal, 0.999, 4, 8, 5e-8),
    "sin_fine": (lambda turns: torch.sin(math.tau * turns), -0.5, 0.5, 1, 1e-8),
    "cos_fine": (lambda turns: torch.cos(math.tau * turns), -0.5, 0.5, 1, 1e-8),
}


def waves(points, period, terms):
    angles = np.outer(points, np.arange(1, terms + 1)) * math.tau / period
    pairs = np.stack([np.cos(angles), np.sin(angles)], axis=2).reshape(len(points), -1)
    return np.column_stack([np.ones(len(points)), pairs])


def fit(function, low, high, period, error):
    """The shortest series within the error whose weights are small enough to be multiplied."""
    points = low + (high - low) * (1 - np.cos(np.linspace(0, math.pi, 2000))) / 2
    values = function(torch.from_numpy(points)).numpy()
    for terms in range(1, 49):
        basis = waves(points, period, terms)
        for damping in (1e-5, 1e-6, 1e-7, 1e-8):
            damped = np.vstack([basis, damping * np.eye(basis.shape[1])])
            weights = np.linalg.lstsq(damped, np.pad(values, (0, basis.shape[1])))[0]
            whole = np.round(weights * 2**WEIGHT_BITS).astype(int)
            if (
                abs(basis @ whole / 2**WEIGHT_BITS - values).max() < error
                and abs(weights).max() < 8
            ):
                return [low, high, period, int(whole[0]), whole[1:].reshape(-1, 2).tolist()]
    raise ValueError("no series fits")


if __name__ == "__main__":
    rows = [f' "{name}": {json.dumps(fit(*wanted))}' for name, wanted in CURVES.items()]
    (files("mpcpack.protocols") / "curves.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
