"""Qwen3."""

from tinsmith.models.families.spec import Family, Reference

FAMILY = Family(("qwen3",), Reference("qwen3", "Qwen3"), packs=True)
