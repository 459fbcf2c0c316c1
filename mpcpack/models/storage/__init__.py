"""Whole models as bytes."""
