"""The public names of `circuits`."""

from mpcpack.circuits.circuit import compile_circuit as compile_circuit
from mpcpack.circuits.dual import DualArray as DualArray
from mpcpack.circuits.quantizer import Quantizer as Quantizer
