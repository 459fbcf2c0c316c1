"""Functions that run on integers alone: in the clear, between parties or under FHE.

fn ── tracing ──> nodes ── lowering ──> graph of steps ──> clear | mpc | fhe evaluator
"""
