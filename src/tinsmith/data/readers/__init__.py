"""From a file to its values, each with its line. files.py tells the format, and each format has a module."""
