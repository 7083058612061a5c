"""Checkpoints as other libraries publish them. Each reader makes one look like plain floats under transformers' names.

`published.py` tells the format from config.json. Each library has a reader, and `codes.py` is what they share.
"""
