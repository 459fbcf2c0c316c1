"""Functions that run on integers alone: in the clear, between parties or under FHE.

fn ── tracing ──> nodes ── lowering ──> graph of steps ──> clear | mpc | fhe evaluator
"""

from mpcpack.circuits.circuit import compile_circuit
from mpcpack.circuits.dual import DualArray
from mpcpack.circuits.quantizer import Quantizer

__all__ = ["DualArray", "Quantizer", "compile_circuit"]
