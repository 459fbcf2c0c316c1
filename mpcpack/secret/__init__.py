"""Differentiable functions of values that may each be public (torch) or secret (CrypTen).

With only public operands a function is torch's own, and so is its gradient.
"""
