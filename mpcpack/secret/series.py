"""Chebyshev interpolation, whose terms all lie in [-1, 1] and so suit fixed point."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import crypten
import numpy
import torch
from numpy.polynomial import Chebyshev

from mpcpack.secret.arithmetic import add, mul, sub, weighted_sum
from mpcpack.secret.values import Value, fixed


@dataclass(frozen=True)
class Series:
    """A function on [low, high]. It costs degree - 1 products, in log2(degree) rounds."""

    function: Callable[[torch.Tensor], torch.Tensor]
    low: float
    high: float
    degree: int

    @cached_property
    def _coefficients(self) -> list[float]:
        def sample(points: numpy.ndarray) -> numpy.ndarray:
            return self.function(torch.from_numpy(points)).numpy()

        fitted = Chebyshev.interpolate(sample, self.degree, domain=[self.low, self.high])
        # Hosts may differ in a float's last bits, but every party needs the same numbers.
        return [round(float(coefficient), 9) for coefficient in fitted.coef]

    def __call__(self, x: Value) -> Value:
        with crypten.no_grad():
            centre, radius = (self.high + self.low) / 2, (self.high - self.low) / 2
            terms = [mul(sub(fixed(x), centre), 1 / radius)]  # terms[k - 1] is T(k)
            while (known := len(terms)) < self.degree:
                # T(n + k) = 2 T(n) T(k) - T(n - k)
                products = mul(crypten.stack(terms[: self.degree - known]), terms[-1])
                for k, doubled in enumerate(products.mul(2).unbind(0), start=1):
                    terms.append(sub(doubled, terms[known - k - 1] if k < known else 1))
            constant, *weights = self._coefficients
            return add(weighted_sum(crypten.stack(terms), weights), constant)
