"""Fine-tuned weights as an XOR against their base. Nothing here imports torch."""

from mpcpack.weights.deltas.applying import apply_delta
from mpcpack.weights.deltas.creating import create_delta

__all__ = ["apply_delta", "create_delta"]
