"""Models: from torch and ONNX to CrypTen, and from one party to the others.

    torch module ── exporting ──> ONNX ── importing ──> Program + weights ──> ConvertedModel
                                                            │ documents
                                                            v
                                                  bytes for a file or a peer

A Program is all that is public about a model. Its steps name functions in operators/, which
call torch's own on public tensors and secrets alike.
"""

from typing import TYPE_CHECKING

from mpcpack._lazy import lazy_names

if TYPE_CHECKING:
    from mpcpack.models.conversion import convert
    from mpcpack.models.encrypting import encrypt_module
    from mpcpack.models.generation import generate
    from mpcpack.models.shares.store import load_shares, save_shares
    from mpcpack.models.sharing import reveal_model, share_model
    from mpcpack.models.storage.documents import pack_model, unpack_model

__all__ = [
    "convert",
    "encrypt_module",
    "generate",
    "load_shares",
    "pack_model",
    "reveal_model",
    "save_shares",
    "share_model",
    "unpack_model",
]

__getattr__ = lazy_names(
    __name__,
    {
        "conversion": "convert",
        "encrypting": "encrypt_module",
        "generation": "generate",
        "storage.documents": "pack_model unpack_model",
        "shares.store": "load_shares save_shares",
        "sharing": "reveal_model share_model",
    },
)
