"""Simulation, comparison with plaintext, and quantization."""

from typing import TYPE_CHECKING

from mpcpack._lazy import lazy_names

if TYPE_CHECKING:
    from mpcpack.numerics.comparison import Comparison as Comparison
    from mpcpack.numerics.comparison import compare as compare
    from mpcpack.numerics.monitor import checking_ranges as checking_ranges
    from mpcpack.numerics.quantized import DualArray, Quantizer, compile_circuit
    from mpcpack.numerics.simulation import simulate as simulate

__all__ = ["DualArray", "Quantizer", "compile_circuit"]

__getattr__ = lazy_names(
    __name__,
    {
        "comparison": "Comparison compare",
        "monitor": "checking_ranges",
        "quantized": "DualArray Quantizer compile_circuit",
        "simulation": "simulate",
    },
)
