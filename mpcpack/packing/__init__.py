"""Values to bytes and back.

    values ── writing ──> structure + payloads ── container ──> a safetensors file
    values <─ reading ─── structure + payloads <─ container ──┘

Nothing here imports torch, NumPy or CrypTen until a value needs it.
"""
