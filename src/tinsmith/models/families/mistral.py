"""Mistral."""

from tinsmith.models.families.spec import Family, Reference

FAMILY = Family(("mistral",), Reference("mistral", "Mistral"), packs=True)
