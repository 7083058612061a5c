"""Gemma 2."""

from tinsmith.models.families.spec import Family, Reference

FAMILY = Family(("gemma2",), Reference("gemma2", "Gemma2", norm="offset"), packs=True)
