"""Data sets: rows from files or Python become validated prompts."""
