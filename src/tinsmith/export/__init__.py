"""A run's result as files that other programs load."""
