"""Jobs whose ranks are on several hosts."""
