"""Jobs between organisations: a roster, pinned certificates, and no master.

    caller:  joining ── mesh <══ control link: hello, heartbeats, failures ══> each peer's caller
                │        └── gate, on this host's one port
    rank:    transport <═════════ data link: keys and shares ════════════════> each peer's rank

A TLS connection cannot pass from one process to another. So once the callers have met and agree,
each lends its port to its rank, which opens the data links through a gate of its own.
"""
