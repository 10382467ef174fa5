"""Plumbing that knows nothing of RL: the console, processes, files and HTTP."""
