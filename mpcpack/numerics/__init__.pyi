from .quantized import DualArray as DualArray
from .quantized import Quantizer as Quantizer
from .quantized import compile_circuit as compile_circuit
from .ranges.monitor import checking_ranges as checking_ranges
