"""Gemma 3."""

from tinsmith.models.families.spec import Family, Reference

FAMILY = Family(
    ("gemma3_text",),
    Reference("gemma3", "Gemma3", norm="offset", heads=("ForCausalLM", "ForConditionalGeneration")),
    packs=True,
)
