"""Whether Tinsmith's attention can take the place of a model's own, and with which kind of mask."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig, PreTrainedModel

from tinsmith.models.patching import probing
from tinsmith.models.patching.attention import IMPLEMENTATION, UNSUPPORTED, WITH_EAGER_MASKS, additive, attend
from tinsmith.models.patching.samples import convolves_tokens
from tinsmith.models.patching.small_models import output_of, small_copy, some_tokens
from tinsmith.models.patching.stand_ins import Noise, signature, stand_in

_REPLACEABLE = (None, "eager", "sdpa", "flex_attention", IMPLEMENTATION, WITH_EAGER_MASKS)
_SINKS = ("s_aux", "sinks")
_IMPLIED = {"sliding_window", "output_attentions"}  # by the mask, or refused in the call
_PROBED_HEADS, _PROBED_LENGTH, _PROBED_TOKENS = 4, 5, 9


def uses_interface(module: nn.Module) -> bool:
    return _interface_caller(module) is not None


def _interface_caller(module: nn.Module) -> Any:
    """The `forward` that looks the attention up, without its decorators. A subclass may wrap it."""
    forwards = (inspect.unwrap(vars(owner)["forward"]) for owner in type(module).__mro__ if "forward" in vars(owner))
    functions = (each for each in forwards if hasattr(each, "__code__"))
    return next((each for each in functions if "ALL_ATTENTION_FUNCTIONS" in each.__code__.co_names), None)


def obstacle(module: nn.Module, owner: PreTrainedModel) -> str | None:
    """Why Tinsmith's attention cannot replace that of a module on the interface, if it cannot."""
    config = getattr(module, "config", None)
    if not isinstance(config, PreTrainedConfig):
        return "it has no configuration of its own"
    current = config._attn_implementation
    if current not in _REPLACEABLE and not current.startswith("flash_attention"):
        return f"it is set to the attention {current!r}, whose maths is not known"
    if getattr(config, "output_attentions", False):
        return "its configuration asks for the attention weights"
    if current == "eager" and any(map(_mixes_padding_in, owner.modules())):
        return "a convolution reads what the eager attention gives to padding; load the model with sdpa"
    forward = _interface_caller(module)
    constants = tree_leaves(forward.__code__.co_consts)
    for keyword, feature in UNSUPPORTED.items():
        if keyword in constants:
            return f"it uses {feature}"
    if "sdpa" in constants:
        return "it has code of its own for each kind of attention"
    key = (signature(module), _attends_as_usual)
    return None if probing.remembered(key, lambda: _attends_as_usual(module, forward)) else probing.differs(module)


def _attends_as_usual(module: Any, forward: Any) -> bool:
    """Whether the model's eager attention gives what ours does, with each option that its `forward` names."""
    eager = next(
        forward.__globals__[name] for name in forward.__code__.co_names if name.endswith("eager_attention_forward")
    )
    named, noise = tree_leaves(forward.__code__.co_consts), Noise(1)
    taken = {each.name for each in inspect.signature(eager).parameters.values() if each.kind != each.VAR_KEYWORD}
    if taken.intersection(named) - set(inspect.signature(attend).parameters) - _IMPLIED:
        return False
    if any(name in named for name in _SINKS) and not hasattr(module, "sinks"):  # it makes them anew for each query
        return False
    # The number of heads does not bear on the maths, so long as some share their keys.
    groups = min(getattr(module, "num_key_value_groups", 1), 2)
    has_sinks = isinstance(getattr(module, "sinks", None), Tensor)
    changes = {"num_key_value_groups": groups} | ({"sinks": torch.Size([_PROBED_HEADS])} if has_sinks else {})
    copy, width, length = stand_in(module, changes), getattr(module, "head_dim", 16), _PROBED_LENGTH
    options = {
        "scaling": getattr(module, "scaling", None) or 0.7 * width**-0.5,
        "softcap": getattr(module, "attn_logit_softcapping", None) or getattr(module, "softcap", None),
        "position_bias": noise(1, _PROBED_HEADS, length, length),
    }
    options = {name: value for name, value in options.items() if name in named}
    sinks = {name: copy.sinks for name in _SINKS if name in named and has_sinks}
    mask = additive(torch.ones(1, 1, length, length, dtype=torch.bool).tril(), torch.float32)

    def calling(function: Any) -> Any:
        return lambda *inputs, **keywords: function(copy, *inputs, mask, **keywords, **sinks)[0]

    # Scores of about 1, and then raised by hundreds, where a cap or a clamp shows and the softmax is not yet one-hot.
    unit = (options.get("scaling", width**-0.5) * width**0.5) ** -0.5
    for shift, tolerance in ((0.0, probing.TOLERANCE), ((300 / width**0.5) ** 0.5, 100 * probing.TOLERANCE)):
        query, key, value = (noise(1, _PROBED_HEADS // each, length, width) for each in (1, groups, groups))
        inputs = ((query / (1 + shift) + shift) * unit, (key / (1 + shift) + shift) * unit, value * (1 + 300 * shift))
        if not probing.same_results(calling(eager), calling(attend), (inputs, options), tolerance):
            return False
    return True


def _mixes_padding_in(module: nn.Module) -> bool:
    """Padding that sees no token gets zeros from us and from sdpa. Most models clear it before they mix along a row."""
    return convolves_tokens(module) and not hasattr(inspect.getmodule(type(module)), "apply_mask_to_padding_states")


def implementation_for(owner: PreTrainedModel) -> str | None:
    """The name of the attention whose masks the model can take. None if a probe shows that it can take neither's."""
    if owner._supports_sdpa:
        return IMPLEMENTATION
    found = probing.remembered((signature(owner, any_layer=True), _taken_by), lambda: _taken_by(owner))
    return WITH_EAGER_MASKS if found is None else next(iter(found), None)


def _taken_by(owner: PreTrainedModel) -> list[str]:
    """A model that was written for the eager attention may compute with its mask, which is a matrix to add."""
    small, tokens = small_copy(owner), some_tokens(owner, _PROBED_TOKENS).expand(2, -1)
    mask = torch.ones_like(tokens).tril(_PROBED_TOKENS - 2)  # one row is padded

    def output_under(name: str) -> Tensor:
        for module in small.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                config._attn_implementation_internal = name
        return torch.cat((output_of(small, tokens)[0], output_of(small, tokens, attention_mask=mask)[mask.bool()]))

    expected = output_under("eager")
    outputs = ((name, probing.attempt(output_under, name)) for name in (IMPLEMENTATION, WITH_EAGER_MASKS))
    return next(([name] for name, found in outputs if found is not None and probing.close(found, expected, 1e-3)), [])


def suits_outer_model(model: PreTrainedModel) -> bool:
    """A composite model may make the masks of its parts, and its own modules may use them too."""
    return model._supports_sdpa and model.config._attn_implementation in _REPLACEABLE
