"""Compares an encrypted run with a plain one."""

from mpcpack._moved import moved_names

__getattr__ = moved_names(__name__)
