"""Chebyshev interpolation, whose terms all lie in [-1, 1] and so suit fixed point."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy
import torch
from numpy.polynomial import Chebyshev

from mpcpack.secret.arithmetic import add, matmul, mul, over_public, sub
from mpcpack.secret.layout import stack, unbind
from mpcpack.secret.values import Secret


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

    def __call__(self, x: Secret) -> Secret:
        """No gradient."""
        centre, radius = (self.high + self.low) / 2, (self.high - self.low) / 2
        terms = [over_public(sub(x.shallow_copy(), centre), radius)]  # terms[k - 1] is T(k)
        while (known := len(terms)) < self.degree:
            # T(n + k) = 2 T(n) T(k) - T(n - k)
            products = mul(stack(terms[: self.degree - known]), terms[-1])
            for k, doubled in enumerate(unbind(mul(products, 2)), start=1):
                terms.append(sub(doubled, terms[known - k - 1] if k < known else 1))
        constant, *weights = self._coefficients
        return add(matmul(stack(terms, -1), torch.tensor(weights, dtype=torch.float64)), constant)
