"""Gemma."""

from tinsmith.models.families.spec import Family, Reference

FAMILY = Family(("gemma",), Reference("gemma", "Gemma", norm="offset"), packs=True)
