"""Values to bytes and back.

    values ── writing ──> structure + payloads ── container ──> a safetensors file
    values <─ reading ─── structure + payloads <─ container ──┘

Nothing here imports torch, NumPy or CrypTen until a value needs it.
"""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, ["arrays", "pickling", "tensors"])[0]
