"""Joins the parties' tables on their keys. See docs/tables.md.

reading (each owner, alone) ──> joining (what all are told) ──> matching (on shares)
"""

from mpcpack.tables.joining import Rows, join_tables

__all__ = ["Rows", "join_tables"]
