"""Processes that run parties."""
