"""DeepSeek-V3. mlx-lm splits its kv_b_proj in two, so an adapter's layers are not all there."""

from tinsmith.models.families.spec import Family, Mlx

FAMILY = Family(("deepseek_v3",), mlx=Mlx({"rope_theta": 1e4}, takes_adapters=False))
