"""Runs a function on several parties. The caller's side of this imports no torch."""
