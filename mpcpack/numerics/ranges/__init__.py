"""Checks the values that operations see against the ranges in which they hold."""
