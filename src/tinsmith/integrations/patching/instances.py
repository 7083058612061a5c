"""Where models that an earlier version pickled look for the function that rebuilds their patched modules."""

from tinsmith.nn.instances import _blank

__all__ = ["_blank"]
