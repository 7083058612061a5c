"""Folders of captioned images, and the cache of what the frozen encoders make of them."""
