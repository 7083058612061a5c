"""A stand-in for a whole text model, which runs a few tokens in a moment however large the model is."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tinsmith.models.patching.balancing import records_routers
from tinsmith.models.patching.stand_ins import signature, stand_in, unwrapped

_FIRST_TOKEN = 11  # above the usual special ones
_SCAN_CHUNK = 4


def some_tokens(model: Any, count: int) -> Tensor:
    """[1, count], all different."""
    return (_FIRST_TOKEN + torch.arange(count)[None]) % int(model.config.get_text_config().vocab_size)


@torch.no_grad()
def output_of(model: nn.Module, tokens: Tensor, **options: Any) -> Tensor:
    """The logits of a model with a head, or else its hidden states."""
    options |= {"output_router_logits": False} if records_routers(model, {}) else {}
    output = model(input_ids=tokens, use_cache=False, return_dict=True, **options)
    values: Tensor = output["logits" if "logits" in output else "last_hidden_state"]
    return values


class _TokenWise(nn.Module):
    """Stands in for a stack of experts, each of which sees one token at a time."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        hidden, *routing = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        weights = [each.flatten(0, -2)[:, :1] for each in routing if each.is_floating_point()]
        output = hidden.roll(1, -1).tanh()
        return output * weights[0].view(*hidden.shape[:-1], 1) if weights else output


def small_copy(model: Any) -> Any:
    """Of layers that are alike only the first runs. Each of the others returns what the last one to run did."""
    embedding, firsts, outputs = model.get_input_embeddings(), dict[Hashable, nn.Module](), list[Any]()

    def in_place_of(module: nn.Module) -> nn.Module | None:
        if type(unwrapped(module)).__name__.endswith("Experts"):
            return _TokenWise()
        if isinstance(module, PreTrainedModel) and not any(each is embedding for each in module.modules()):
            return nn.Module()  # a tower
        if not isinstance(module, GradientCheckpointingLayer):
            return None
        if (key := signature(module, any_layer=True)) in firsts:
            repeat = copy.copy(firsts[key])
            vars(repeat)["forward"] = lambda *_, **__: outputs[-1]
            return repeat
        firsts[key] = stand_in(module, replace=in_place_of)
        firsts[key].register_forward_hook(lambda *given: outputs.append(given[2]))
        return firsts[key]

    small = stand_in(model, replace=in_place_of)
    for module in small.modules():
        if isinstance(vars(module).get("chunk_size"), int):  # Mamba's scan pads to it, and takes its square in memory
            module.chunk_size = _SCAN_CHUNK
    return small.eval()
