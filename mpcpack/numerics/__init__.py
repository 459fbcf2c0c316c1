"""Simulation, comparison with plaintext, and quantization."""

from typing import TYPE_CHECKING

from mpcpack._lazy import lazy_names

if TYPE_CHECKING:
    from mpcpack.circuits import DualArray, Quantizer, compile_circuit
    from mpcpack.numerics.comparison.comparing import Comparison as Comparison
    from mpcpack.numerics.comparison.comparing import compare as compare
    from mpcpack.numerics.ranges.monitor import checking_ranges as checking_ranges
    from mpcpack.numerics.simulation.running import simulate as simulate

__all__ = ["DualArray", "Quantizer", "compile_circuit"]

__getattr__ = lazy_names(
    __name__,
    {
        "comparison.comparing": "Comparison compare",
        "ranges.monitor": "checking_ranges",
        ".circuits": "DualArray Quantizer compile_circuit",
        "simulation.running": "simulate",
    },
)
