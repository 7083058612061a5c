"""Whether samples may share a row: a probe runs one behind another on a stand-in of the whole model, and then alone."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tinsmith.models.patching import probing
from tinsmith.models.patching.masks import restarts
from tinsmith.models.patching.stand_ins import signature, stand_in, unwrapped

_LENGTHS = (7, 5)
_FIRST_TOKEN = 11  # above the usual special ones
_SCAN_CHUNK = 4


def packed_inputs(position_ids: Tensor | None) -> dict[str, Tensor]:
    """The arguments that tell a model of a row's samples, given [rows, length] positions that restart at each."""
    return {} if position_ids is None else {"position_ids": position_ids, "seq_idx": restarts(position_ids, None)}


def keeps_samples_apart(model: PreTrainedModel) -> bool:
    """Whether, given `packed_inputs`, a sample's outputs are those that it has alone. The real weights have no say."""
    return bool(probing.remembered((signature(model, any_layer=True), _probe), lambda: _probe(model)))


@torch.no_grad()
def _probe(model: PreTrainedModel) -> bool:
    small, (before, own) = _small_copy(model).eval(), _LENGTHS
    tokens = (_FIRST_TOKEN + torch.arange(before + own)[None]) % model.config.get_text_config().vocab_size
    positions = torch.cat([torch.arange(length) for length in _LENGTHS])[None]
    options = {"use_cache": False, "return_dict": True}
    packed = small(input_ids=tokens, **packed_inputs(positions), **options)[0]
    # Alone it has tokens after it, as padding would be, which a model that looks both ways gives away.
    alone = small(input_ids=tokens.roll(own, 1), **options)[0]
    is_alive = not probing.close(packed[:, :own], alone[:, :own])
    return is_alive and probing.close(packed[:, before:], alone[:, :own])


class _TokenWise(nn.Module):
    """Stands in for a stack of experts, each of which sees one token at a time."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        hidden, *routing = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        weights = [each.flatten(0, -2)[:, :1] for each in routing if each.is_floating_point()]
        output = hidden.roll(1, -1).tanh()
        return output * weights[0].view(*hidden.shape[:-1], 1) if weights else output


def _small_copy(model: Any) -> Any:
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
    return small
