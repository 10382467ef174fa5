"""What a run stores: its folder, checkpoints, exports and identity."""
