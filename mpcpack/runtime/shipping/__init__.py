"""Functions and objects between a caller and its own ranks."""

from mpcpack._moved import moved_names

__getattr__ = moved_names(__name__)
