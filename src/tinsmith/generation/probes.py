"""Which ways of decoding give a model's own logits. As in `patch`, a small stand-in is run, and its numbers decide."""

from collections.abc import Callable

import torch
from torch import Tensor

from tinsmith.generation.architecture import Architecture
from tinsmith.generation.cache import foreign_layer, growing_layers
from tinsmith.generation.context import Context
from tinsmith.generation.fixed_cache import FixedCache
from tinsmith.models.patching import probing
from tinsmith.models.patching.attention import IMPLEMENTATION
from tinsmith.models.patching.small_models import output_of, small_copy, some_tokens
from tinsmith.models.patching.stand_ins import signature

_FIRST, _MORE, _PADDING = 6, 2, 2  # tokens
_BEYOND_ROUNDING = 1e-3  # of the largest logit

_Reader = Callable[[Context, list[list[int]]], Tensor]  # adds tokens to each row, and returns the last logits


def obstacle_to_fixed_steps(architecture: Architecture) -> str | None:
    """Why the model cannot decode with a `FixedCache`."""
    if (cache := architecture.new_cache()) is None:
        return "the model keeps no cache that Tinsmith can write in place"
    if kind := foreign_layer(cache):
        return f"its cache has a {kind}, which changes its shape"
    if growing_layers(cache) and architecture.model.config.get_text_config()._attn_implementation != IMPLEMENTATION:
        return "its attention makes its own masks"
    return None if _agrees(architecture, _in_fixed_steps) else "a probe with a cache of fixed size gives other logits"


def continues(architecture: Architecture) -> bool:
    """Whether several tokens can be added to its cache at once. Some recurrences would start from zero again."""
    cache = architecture.new_cache()
    return cache is not None and not foreign_layer(cache) and _agrees(architecture, Context.read)


def ignores_padding(architecture: Architecture) -> bool:
    """Whether a padded row gets the logits that it would alone. RoBERTa, for one, counts its positions from 2."""
    return _agrees(architecture, _token_by_token)


def _token_by_token(context: Context, rows: list[list[int]]) -> Tensor:
    for tokens in torch.tensor(rows).split(1, 1):
        logits = context.read(tokens.tolist())
    return logits


def _in_fixed_steps(context: Context, rows: list[list[int]]) -> Tensor:
    fixed = FixedCache(context)
    for tokens in torch.tensor(rows).split(1, 1):
        fixed.prepare()
        logits = fixed.forward(tokens)
        fixed.count_step()
    return logits


def _agrees(architecture: Architecture, reader: _Reader) -> bool:
    @torch.no_grad()
    def probe() -> bool:
        small = small_copy(architecture.model)
        context, tokens = Context(Architecture(small, few_shapes=False)), some_tokens(small, _FIRST + _MORE)
        rows = [tokens, tokens[:, _PADDING:]] if architecture.can_pad else [tokens]
        context.read(context.clear([row[0, :-_MORE].tolist() for row in rows]))
        found = reader(context, [row[0, -_MORE:].tolist() for row in rows])
        return probing.close(found, torch.cat([output_of(small, row)[:, -1] for row in rows]), _BEYOND_ROUNDING)

    return bool(probing.remembered((signature(architecture.model, any_layer=True), reader), probe))
