"""Secret arithmetic in one process, without parties."""
