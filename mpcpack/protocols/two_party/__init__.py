"""The five operations between two parties with no dealer. See docs/two-party.md.

    operations ──> comparison, waves, products ──> gilboa ──> transfers ──> ferret ──> link
        │                                                         └──> softspoken ──> base
        └──> matrices ──> lattice ──> link

Both parties run the same code and send as much as they receive. Each transfer in which a party
chooses has a twin in which it offers, and work that needs only one direction is split in halves.
"""
