"""Phi-3."""

from tinsmith.models.families.spec import Family, Reference

FAMILY = Family(("phi3",), Reference("phi3", "Phi3", mlp="joined"), packs=True)
