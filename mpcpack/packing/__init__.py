"""Values to bytes and back.

    values ── writing ──> structure + payloads ── container ──> a safetensors file
    values <─ reading ─── structure + payloads <─ container ──┘

Nothing here imports torch, NumPy or CrypTen until a value needs it.
"""

from mpcpack.packing.encrypted import refuse_encrypted
from mpcpack.packing.values import (
    document_kind,
    pack_chunks,
    pack_document,
    pack_values,
    unpack_buffer,
    unpack_document,
    unpack_values,
)

__all__ = [
    "document_kind",
    "pack_chunks",
    "pack_document",
    "pack_values",
    "refuse_encrypted",
    "unpack_buffer",
    "unpack_document",
    "unpack_values",
]
