"""Joins the parties' tables on their keys. See docs/tables.md.

reading (each owner, alone) ──> joining (what all are told) ──> matching (on shares)
"""
