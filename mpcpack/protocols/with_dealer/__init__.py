"""The five operations on a dealer's masks.

    operations ──> comparison, products, wide, waves ──> party ──> the wire
                              │                            │
                           recipes <──── dealer <────── supply

Beside each protocol stands its recipe, which the dealer runs. The two must draw the same shapes in
the same order.
"""
