"""Finds the step whose result does not fit the ring. See docs/numbers.md.

    a step of secret/ ──> watcher ──> shares ──> referee, in the launcher ──> rules ──> a finding

`checking_ranges` sends whole calls the same way. A simulation applies the rules on the spot.
"""
