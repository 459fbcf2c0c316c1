"""Functions that run on integers alone: in the clear, between parties or under FHE.

fn ── tracing ──> nodes ── lowering ──> graph of steps ──> clear | mpc | fhe evaluator
"""

from typing import TYPE_CHECKING

from mpcpack._lazy import lazy_names

if TYPE_CHECKING:
    from mpcpack.circuits.circuit import compile_circuit
    from mpcpack.circuits.dual import DualArray
    from mpcpack.circuits.quantizer import Quantizer

__all__ = ["DualArray", "Quantizer", "compile_circuit"]

__getattr__ = lazy_names(
    __name__, {"circuit": "compile_circuit", "dual": "DualArray", "quantizer": "Quantizer"}
)
