"""Llama."""

from tinsmith.models.families.spec import Family, Reference

FAMILY = Family(("llama",), Reference("llama", "Llama"), packs=True)
