"""The ways to move bytes between processes."""
