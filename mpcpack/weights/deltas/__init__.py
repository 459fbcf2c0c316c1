"""Fine-tuned weights as an XOR against their base. Nothing here imports torch."""
