"""Each party's shares in a file of its own, saved by all parties or by none."""
