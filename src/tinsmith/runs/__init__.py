"""A run apart from its model: its settings, its folder and its checkpoints, and resuming from them."""
