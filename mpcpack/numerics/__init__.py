"""Simulation, comparison with plaintext, and quantization."""

from typing import TYPE_CHECKING

from mpcpack._lazy import lazy_names

if TYPE_CHECKING:
    from mpcpack.numerics.quantized import DualArray, Quantizer, compile_circuit

__all__ = ["DualArray", "Quantizer", "compile_circuit"]

__getattr__ = lazy_names(__name__, {"quantized": "DualArray Quantizer compile_circuit"})
