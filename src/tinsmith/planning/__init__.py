"""The memory that a run needs, from the model's configuration alone."""
