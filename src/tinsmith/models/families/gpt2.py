"""GPT-2."""

from tinsmith.models.families.spec import Family, Reference

FAMILY = Family(
    ("gpt2",), Reference("gpt2", "GPT2", norm=None, mlp=None, rope=False, heads=("LMHeadModel",)), packs=True
)
