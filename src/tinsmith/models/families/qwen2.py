"""Qwen2."""

from tinsmith.models.families.spec import Family, Reference

FAMILY = Family(("qwen2",), Reference("qwen2", "Qwen2"), packs=True)
