"""From tokens to batches. builder.py fills a store, cache.py keeps it between runs, and store.py reads it."""
