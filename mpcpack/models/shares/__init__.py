"""Each party's shares in a file of its own, saved by all parties or by none."""

from mpcpack.models.shares.store import load_shares, save_shares

__all__ = ["load_shares", "save_shares"]
