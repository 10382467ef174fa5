"""Multi-turn environments: their processes, the episodes that are played in them, and new tasks for them."""
