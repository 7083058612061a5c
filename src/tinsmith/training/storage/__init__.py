"""A run on disk: its folder, its checkpoints, and resuming from them."""
