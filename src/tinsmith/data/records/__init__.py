"""From a value to a record. layouts.py tells which fields hold what, and parsing.py reads them into types.py."""
