"""Nemotron-H. mlx-lm has its layers under their names in the files, which are not those of an adapter."""

from tinsmith.models.families.spec import Family, Mlx

FAMILY = Family(("nemotron_h",), mlx=Mlx(takes_adapters=False))
