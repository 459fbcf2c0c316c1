"""Torch's functions, methods and optimizers on CrypTensors. `compat` hands over to it.

    torch.std(x) ── calls ── first time ──> tracing ──> a plan of primitives, kept by shapes
                      └───── every time ──> the plan runs on secret/
    x.relu() ───── methods: CrypTen's conventions, then a primitive or a call

Tracing runs torch's own code on dummies, so every argument means what it means to torch.
"""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, ["calls", "methods", "optimizers"])[0]
