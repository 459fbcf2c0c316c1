"""Jobs whose ranks are on several hosts. Each host holds a roster, and there is no master.

a roster file ──────────────────┐
a cluster's secret ── directory ┴─> roster ── meeting ── the job, with news of the peers

caller:  mesh <══ control link: hello, heartbeats, failures ══> each peer's caller
rank:    transport <═════ data link: keys and shares ═════════> each peer's rank
"""
