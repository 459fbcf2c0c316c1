"""Secret arithmetic in one process, without parties."""

from mpcpack._moved import moved_names

__getattr__ = moved_names(__name__)
