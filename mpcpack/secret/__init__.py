"""Differentiable functions of values that may each be public (torch) or secret (CrypTen).

With only public operands a function is torch's own, and so is its gradient. With a secret it takes
steps on the share, past the observers and down to `protocols`. It calls none of CrypTen's methods.
"""
