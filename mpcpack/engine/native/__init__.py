"""mpcpack's own protocols, on the same additive shares as CrypTen's. See docs/engine.md.

engine, fused ──> powers, statistics ──> comparison, products, waves ──> party ──> the wire
                                                     │                     │
                                                  recipes <── dealer <── supply

A protocol is a function of a `Party` and of NumPy arrays of shares. Beside each stands its recipe,
which the dealer runs. The two must draw the same shapes in the same order.
"""
