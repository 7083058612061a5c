"""Where each of a component's weights lies in a single-file checkpoint. The same rules serve reading and writing.

Such files keep the names of each model's first implementation, in which some of diffusers' matrices are one.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

DENOISER_PREFIXES = ("model.diffusion_model.", "")


class Rule(NamedTuple):
    """Rewrites a weight's name, as `re.sub` does. A layout applies all of its rules, in their order."""

    pattern: str
    replacement: str
    part: int = 0  # weights that end up with one key are joined along their rows, in the order of this
    turn: Callable[[Tensor], Tensor] | None = None  # its own inverse
    as_conv: bool = False  # a matrix is stored as a 1 x 1 convolution


class Part(NamedTuple):
    name: str  # in the model
    shape: tuple[int, ...]  # likewise
    rule: Rule  # the one that says more than a name, if any does

    def stored(self, weight: Tensor) -> Tensor:
        weight = self.rule.turn(weight) if self.rule.turn else weight
        return weight[:, :, None, None] if self.rule.as_conv else weight


@dataclass(frozen=True)
class Layout:
    prefixes: tuple[str, ...] = DENOISER_PREFIXES  # of its keys; the first is the one that is written
    rules: Sequence[Rule] | Callable[[Any], Iterable[Rule]] = ()  # or a function of the model's configuration

    def parts(self, model: Any, *, all_tied: bool = False) -> dict[str, list[Part]]:
        """By key, without the prefix. A tied weight stands once, unless `all_tied`."""
        rules = list(self.rules(model.config) if callable(self.rules) else self.rules)
        compiled, found = [(re.compile(rule.pattern), rule) for rule in rules], dict[str, list[Part]]()
        for name, parameter in model.named_parameters(remove_duplicate=not all_tied):
            key, special = name, Rule("", "")
            for pattern, rule in compiled:
                key, count = pattern.subn(rule.replacement, key)
                special = rule if count and (rule.part or rule.turn or rule.as_conv) else special
            found.setdefault(key, []).append(Part(name, tuple(parameter.shape), special))
        return {key: sorted(parts, key=lambda part: part.rule.part) for key, parts in found.items()}


def renamed(names: dict[str, str]) -> list[Rule]:
    """Each key is a run of whole words in a name, between its dots."""
    return [Rule(rf"(?<![^.]){re.escape(old)}(?![^.])", new) for old, new in names.items()]


def joined(new: str, *olds: str) -> list[Rule]:
    return [rule._replace(part=part) for part, rule in enumerate(renamed(dict.fromkeys(olds, new)))]


def _unet(config: Any) -> Iterator[Rule]:
    """The original numbers its blocks straight through, with the resamplers among them."""
    layers = config.layers_per_block
    for level, up_type in enumerate(config.up_block_types):
        first, names = level * (layers + 1), {}
        for layer in range(layers + 1):
            for place, kind in enumerate(("resnets", "attentions")):
                names[f"down_blocks.{level}.{kind}.{layer}"] = f"input_blocks.{first + layer + 1}.{place}"
                names[f"up_blocks.{level}.{kind}.{layer}"] = f"output_blocks.{first + layer}.{place}"
        names[f"down_blocks.{level}.downsamplers.0.conv"] = f"input_blocks.{first + layers + 1}.0.op"
        names[f"up_blocks.{level}.upsamplers.0"] = f"output_blocks.{first + layers}.{2 if 'Attn' in up_type else 1}"
        yield from renamed(names)
    yield from renamed(
        {
            "mid_block.resnets.0": "middle_block.0",
            "mid_block.attentions.0": "middle_block.1",
            "mid_block.resnets.1": "middle_block.2",
            "time_embedding.linear_1": "time_embed.0",
            "time_embedding.linear_2": "time_embed.2",
            "add_embedding.linear_1": "label_emb.0.0",
            "add_embedding.linear_2": "label_emb.0.2",
            "conv_in": "input_blocks.0.0",
            "conv_norm_out": "out.0",
            "conv_out": "out.2",
            "conv1": "in_layers.2",
            "conv2": "out_layers.3",
            "time_emb_proj": "emb_layers.1",
            "conv_shortcut": "skip_connection",
        }
    )
    for old, new in (("norm1", "in_layers.0"), ("norm2", "out_layers.0")):  # a transformer block has these names too
        yield Rule(rf"^(\w+[.\d]+){old}\.", rf"\g<1>{new}.")


def _vae(config: Any) -> Iterator[Rule]:
    """The original's decoder counts its levels from the image's side."""
    for level, mirrored in enumerate(reversed(range(len(config.block_out_channels)))):
        yield from renamed({f"down_blocks.{level}": f"down.{level}", f"up_blocks.{level}": f"up.{mirrored}"})
    for old, new in (("to_q", "q"), ("to_k", "k"), ("to_v", "v"), (r"to_out\.0", "proj_out")):
        yield Rule(rf"{old}\.weight", f"{new}.weight", as_conv=True)
        yield Rule(rf"{old}\.bias", f"{new}.bias")
    yield from renamed(
        {
            "mid_block.resnets.0": "mid.block_1",
            "mid_block.resnets.1": "mid.block_2",
            "mid_block.attentions.0": "mid.attn_1",
            "resnets": "block",
            "downsamplers.0": "downsample",
            "upsamplers.0": "upsample",
            "group_norm": "norm",
            "conv_shortcut": "nin_shortcut",
            "conv_norm_out": "norm_out",
        }
    )


def _halves_swapped(weight: Tensor) -> Tensor:
    return weight.roll(len(weight) // 2, 0)


_CLIP = Rule(r"^text_model\.", "")  # which only some versions of transformers have
_OPEN_CLIP = (
    _CLIP,
    *joined("attn.in_proj", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    Rule(r"in_proj\.", "in_proj_"),
    Rule(r"^text_projection\.weight", "text_projection", turn=Tensor.t),
    *renamed(
        {
            "embeddings.position_embedding.weight": "positional_embedding",
            "embeddings.token_embedding": "token_embedding",
            "encoder.layers": "transformer.resblocks",
            "self_attn": "attn",
            "layer_norm1": "ln_1",
            "layer_norm2": "ln_2",
            "fc1": "c_fc",
            "fc2": "c_proj",
            "final_layer_norm": "ln_final",
        }
    ),
)
_SINGLE = r"^single_transformer_blocks\.(\d+)\."
_SINGLE_BLOCK = {
    r"norm\.linear": "modulation.lin",
    r"attn\.to_qkv_mlp_proj": "linear1",
    r"(?:proj_out|attn\.to_out)": "linear2",
    r"attn\.norm_q\.weight": "norm.query_norm.scale",
    r"attn\.norm_k\.weight": "norm.key_norm.scale",
}
_FLUX = (
    *(
        Rule(_SINGLE + old, r"single_blocks.\1.linear1", part)
        for part, old in enumerate((r"attn\.to_q\b", r"attn\.to_k", r"attn\.to_v", "proj_mlp"))
    ),
    *(Rule(_SINGLE + old, rf"single_blocks.\1.{new}") for old, new in _SINGLE_BLOCK.items()),
    *joined("img_attn.qkv", "attn.to_q", "attn.to_k", "attn.to_v"),
    *joined("txt_attn.qkv", "attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    Rule(r"^norm_out\.linear", "final_layer.adaLN_modulation.1", turn=_halves_swapped),  # its scale and its shift
    Rule(r"^time_(?:text|guidance)_embed\.", ""),
    Rule(r"(stream_modulation\w*)\.linear", r"\1.lin"),
    Rule(r"\.(?:net\.0\.proj|linear_in)\.", ".0."),
    Rule(r"\.(?:net\.2|linear_out)\.", ".2."),
    *renamed(
        {
            "transformer_blocks": "double_blocks",
            "norm1.linear": "img_mod.lin",
            "norm1_context.linear": "txt_mod.lin",
            "attn.to_out.0": "img_attn.proj",
            "attn.to_add_out": "txt_attn.proj",
            "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
            "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
            "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
            "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
            "ff": "img_mlp",
            "ff_context": "txt_mlp",
            "timestep_embedder": "time_in",
            "text_embedder": "vector_in",
            "guidance_embedder": "guidance_in",
            "linear_1": "in_layer",
            "linear_2": "out_layer",
            "x_embedder": "img_in",
            "context_embedder": "txt_in",
            "proj_out": "final_layer.linear",
        }
    ),
)
_Z_IMAGE = (
    Rule(r"^all_(final_layer|x_embedder)\.2-1", r"\1"),
    *joined("qkv", "to_q", "to_k", "to_v"),
    *renamed({"to_out.0": "out", "norm_q": "q_norm", "norm_k": "k_norm"}),
)

UNET = Layout(rules=_unet)
FLUX = Layout(rules=_FLUX)
# These are alone in their files, and so are written without a prefix.
FLUX2, Z_IMAGE, UNCHANGED = (Layout(DENOISER_PREFIXES[::-1], rules) for rules in (_FLUX, _Z_IMAGE, ()))


def vae(prefix: str = "first_stage_model.") -> Layout:
    return Layout((prefix, "vae.", "first_stage_model."), _vae)


def clip(prefix: str) -> Layout:
    return Layout((f"{prefix}transformer.text_model.", f"{prefix}transformer."), (_CLIP,))


def open_clip(*prefixes: str) -> Layout:
    return Layout(tuple(f"{prefix}model." for prefix in prefixes), _OPEN_CLIP)
