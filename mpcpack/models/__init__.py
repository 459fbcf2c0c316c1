"""Models: from torch and ONNX to CrypTen, and from one party to the others.

    torch module ── export/ ──> ONNX ── onnx/ ──> Program + weights ──> ConvertedModel
                                                      │ storage/
                                                      v
                                            bytes for a file or a peer

A Program is all that is public about a model. Its steps name functions in operators/, which
call torch's own on public tensors and secrets alike.
"""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, ["conversion"])[0]
