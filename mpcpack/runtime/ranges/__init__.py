"""Finds the step whose result does not fit the ring. See docs/numbers.md.

    a step of secret/ ──> watcher ──> shares ──> referee, in the launcher ──> rules ──> a finding

A simulation and `checking_ranges` open the shares on the spot, and apply the same rules.
"""
