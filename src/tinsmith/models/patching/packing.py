"""Which tokens a model lets a token see: those of the sample before it in a packed row, or those that come after it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinsmith.models.patching import probing
from tinsmith.models.patching.masks import restarts
from tinsmith.models.patching.small_models import output_of, small_copy, some_tokens
from tinsmith.models.patching.stand_ins import signature
from tinsmith.nn.instances import runs_its_class_forward

_LIBRARIES = frozenset(("torch", "transformers", "peft", "accelerate", "tinsmith"))
_BEFORE, _OWN = 7, 5  # the lengths of the two samples
# Shares of the largest output. In bf16, a mixture's rounding may send a token to another expert.
_FAINTEST_LEAK, _BEYOND_ROUNDING, _BEYOND_DOUBT = 1e-5, 1e-3, 0.2


class SharedPrompts(NamedTuple):
    """For one row in which a pair is its prompt and its two answers, each at the positions that it has alone.

    Only attention needs each sample whole. It gets rows of such samples, so its kernels and masks are the usual ones.
    """

    spread: Tensor  # [rows, length]: the input that stands at each place of those rows
    segments: Tensor | None  # [rows, length], if some row holds several samples
    gather: Tensor  # [inputs]: a place of each

    def keywords(self) -> dict[str, tuple[Tensor | None, ...]]:
        return {"shared_prompts": tuple(self)}  # a tape takes only plain tuples


def packed_inputs(position_ids: Tensor | None) -> dict[str, Tensor]:
    """The arguments that tell a model of a row's samples, given [rows, length] positions that restart at each."""
    return {} if position_ids is None else {"position_ids": position_ids, "seq_idx": restarts(position_ids, None)}


def keeps_samples_apart(model: PreTrainedModel) -> bool:
    """Whether, given `packed_inputs`, a sample's outputs are those that it has alone. The real weights have no say."""
    if any(map(_escapes_probes, model.modules())):
        return False
    return bool(probing.remembered((signature(model, any_layer=True), _is_as_alone), lambda: _is_as_alone(model)))


def shares_prompts(model: PreTrainedModel) -> bool:
    """Of a model that packs: whether our attention is all that mixes its tokens, and gets `SharedPrompts`."""
    key = (signature(model, any_layer=True), _is_as_unshared)
    return bool(probing.remembered(key, lambda: _is_as_unshared(model)))


def looks_ahead(model: PreTrainedModel) -> bool:
    """Whether a token's logits depend on later tokens. Unless its stand-in is cleared, the model itself is run."""
    key = (signature(model, any_layer=True), _change_by_later)
    change = probing.remembered(key, lambda: _change_by_later(small_copy(model)))
    if model.device.type == "meta" or (change is not None and change <= _BEYOND_ROUNDING):
        return False
    was_training = model.training
    try:
        limit = _BEYOND_DOUBT if change is None else max(_BEYOND_ROUNDING, 4 * torch.finfo(model.dtype).eps)
        return (probing.attempt(_change_by_later, model.eval(), model.device) or 0) > limit
    finally:
        model.train(was_training)


def _escapes_probes(module: nn.Module) -> bool:
    """A stand-in has no hooks, and a user's might mix tokens. Sparse attention selects only in far longer rows."""
    if type(module).__name__.endswith("Indexer"):
        return True
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    packages = (str(getattr(getattr(each, "func", each), "__module__", "")).partition(".")[0] for each in hooks)
    return not runs_its_class_forward(module) or not _LIBRARIES.issuperset(packages)


def _is_as_alone(model: PreTrainedModel) -> bool:
    small, tokens = small_copy(model), some_tokens(model, 2 * _BEFORE + _OWN)
    own, *befores = tokens.split((_OWN, _BEFORE, _BEFORE), 1)
    inputs = packed_inputs(torch.cat((torch.arange(_BEFORE), torch.arange(_OWN)))[None])
    first, second = (output_of(small, torch.cat((each, own), 1), **inputs).split(_BEFORE, 1) for each in befores)
    # Alone it has tokens after it, as padding would be, which a model that looks both ways gives away.
    alone = output_of(small, tokens[:, : _OWN + _BEFORE])[:, :_OWN]
    is_alive = not probing.close(first[0], second[0], _BEYOND_ROUNDING)
    # Behind either sample its sums are formed alike, so even a faint leak shows. Alone they are rounded otherwise.
    return (
        is_alive
        and probing.close(first[1], second[1], _FAINTEST_LEAK)
        and probing.close(first[1], alone, _BEYOND_ROUNDING)
    )


def _is_as_unshared(model: PreTrainedModel) -> bool:
    small, length = small_copy(model), _BEFORE + _OWN
    tokens, places = some_tokens(model, length + 2 * _OWN), torch.arange(length + _OWN)
    spread = torch.stack((places[:length], torch.cat((places[:_BEFORE], places[length:]))))
    gather = torch.cat((places[:length], places[length:] + _BEFORE))
    inputs = packed_inputs((gather % length)[None]) | SharedPrompts(spread, None, gather).keywords()
    row = tokens[:, : length + _OWN]
    other = torch.cat((row[:, :_BEFORE], tokens[:, -_OWN:], row[:, length:]), 1)  # with another first answer
    first, second = (output_of(small, each, **inputs)[0] for each in (row, other))
    unshared = output_of(small, row[0, spread]).flatten(0, 1)[gather]
    is_blind = probing.close(first[length:], second[length:], _FAINTEST_LEAK)
    return is_blind and probing.close(first, unshared, _BEYOND_ROUNDING)


def _change_by_later(model: PreTrainedModel, device: torch.device | str = "cpu") -> float:
    """Relative to the largest output."""
    tokens = some_tokens(model, _BEFORE + _OWN).to(device)
    short, long = (output_of(model, each)[:, :_BEFORE].float() for each in (tokens[:, :_BEFORE], tokens))
    return float((short - long).abs().max() / short.abs().max())
