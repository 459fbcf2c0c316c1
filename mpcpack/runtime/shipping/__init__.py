"""Functions and objects between a caller and its own ranks."""
