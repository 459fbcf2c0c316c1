"""The lists of repairs and speed-ups. Each entry says why it exists."""
