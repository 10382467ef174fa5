"""Validation of every row, before any weights load."""
