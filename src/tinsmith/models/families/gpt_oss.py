"""gpt-oss, which keeps an expert as [in, out], with the gate's outputs at the even places."""

from typing import Any

from torch import Tensor

from tinsmith.models.families import shared
from tinsmith.models.families.spec import Family, Gguf, Mlx, Tensors


def _gguf_experts(_: Any, name: str, tensor: Tensor) -> Tensors:
    if ".experts." not in name:
        return {name: tensor}
    kind, tensor = ("bias", tensor) if name.endswith("_bias") else ("weight", tensor.mT)
    parts = {"down": tensor} if "down_proj" in name else {"gate": tensor[:, 0::2], "up": tensor[:, 1::2]}
    return {f"{shared.block(name)}.ffn_{part}_exps.{kind}": values for part, values in parts.items()}


def _mlx_experts(key: str, tensor: Tensor) -> tuple[str, Tensor]:
    """mlx-lm reads them only as the MXFP4 files have them, [experts, out, in]."""
    is_stack = key.endswith(("experts.gate_up_proj", "experts.down_proj"))
    return (f"{key}.weight", tensor.mT.contiguous()) if is_stack else (key, tensor)


GGUF = Gguf(
    "gpt-oss",
    settings=(shared.window, shared.experts),
    layout=(_gguf_experts,),
    names={".sinks": "attn_sinks.weight"},
    refusals=shared.UNEVEN_LAYERS,
    activations=(),
    ignored_yarn=("truncate",),  # ggml always rounds the ends of YaRN's ramp, and a file has no way to say otherwise
    slides=True,
    can_tie=False,
)
FAMILY = Family(("gpt_oss",), gguf=GGUF, mlx=Mlx({"rope_theta": 1.5e5}, layout=_mlx_experts))
