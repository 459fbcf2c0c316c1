"""The protocols behind every operation on a secret."""
