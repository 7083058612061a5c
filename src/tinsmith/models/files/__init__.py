"""A model's files, in a folder or on the Hub: reading and writing them a tensor at a time."""
