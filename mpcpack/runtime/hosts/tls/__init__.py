"""Links between the members of a roster, who know each other by their certificates.

A TLS connection cannot pass from one process to another. So once the callers have met and agree,
each lends its port to its rank, which opens the data links through a gate of its own.
"""
