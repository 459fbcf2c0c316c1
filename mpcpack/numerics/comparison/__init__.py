"""Compares an encrypted run with a plain one."""
