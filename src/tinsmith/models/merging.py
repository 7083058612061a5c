"""`tinsmith.merge`: folds peft's adapters into the weights of any `nn.Module`."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from peft import PeftMixedModel, PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import first_line
from tinsmith.models.files.provenance import provenance_of
from tinsmith.models.layer_names import quantized_layers
from tinsmith.models.saving import portable_saving, saving_with_towers
from tinsmith.models.stored_stacks import stacked
from tinsmith.nn.expert_adapters import adapted_experts
from tinsmith.nn.experts import ExpertAdapter
from tinsmith.nn.instances import override_methods
from tinsmith.nn.quantized import DequantizedConv1D, QuantizedLinear
from tinsmith.nn.quantized_experts import Stack, quantized_stacks, stacks_of
from tinsmith.optim.rounding import rounded

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def merge(model: nn.Module, *, dtype: torch.dtype | None = None, in_place: bool = False) -> nn.Module:
    """Adds a model's active adapters to its weights, and dequantizes it. Each sum is formed in fp32 and rounded once.

    Args:
        model: Any module with peft's adapters or quantized layers, in peft's wrapper or not.
        dtype: Of the result's parameters: `torch.bfloat16`, `torch.float16` or `torch.float32`. None keeps each one's.
        in_place: Make no copy. `model` is then used up, and only the result may be used.

    Returns:
        A plain model, without peft's wrapper, whose parameters all require gradients. Its `save_pretrained`
        writes what mlx-lm and Ollama read too, with the towers of a multimodal base that `from_pretrained` left out.

    Raises:
        UsageError: `dtype` is another, there is nothing to merge or dequantize, or peft cannot merge the adapter.
    """
    merged = merge_weights(model, dtype=dtype, in_place=in_place)
    if isinstance(merged, PreTrainedModel):
        override_methods(merged, portable_saving)
        whole = known.config if (known := provenance_of(merged)) else None
        if whole is not None and type(whole) is not type(merged.config) and merged.can_generate():
            override_methods(merged, saving_with_towers)
    return merged


def merge_weights(model: nn.Module, *, dtype: torch.dtype | None = None, in_place: bool = False) -> nn.Module:
    """`merge`, but with the model's own `save_pretrained`."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"tinsmith.merge takes a model, not a {type(model).__name__}")
    if dtype is not None and dtype not in _DTYPES:
        raise UsageError(Phrase("tinsmith.merge: {dtype} must be torch.bfloat16, float16 or float32; got {}", dtype))
    if not any(isinstance(module, BaseTunerLayer) for module in model.modules()) and not quantized_layers(model):
        raise UsageError("this model has neither an adapter to merge nor a quantized layer", "use it as it is")
    if any(isinstance(each, PeftModel) and not isinstance(each.base_model, BaseTuner) for each in model.modules()):
        raise UsageError("this adapter adds to the model's inputs and not to its weights", "use it unmerged")
    model = _unwrapped(model) if in_place else copy.deepcopy(_unwrapped(model))
    _follow_widening(model)
    drop_idle_adapters(model)
    _separate_trained_tokens(model)
    model = _plain(model, dtype)
    for module in model.modules():
        for name in ("peft_config", "_hf_peft_config_loaded"):
            vars(module).pop(name, None)
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point():  # buffers such as RoPE's frequencies keep their width
                parameter.requires_grad_().data = parameter.data.to(dtype or parameter.dtype)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config.dtype = dtype or module.config.dtype
            _admit_broken_ties(module)
    return model


@torch.no_grad()
def fold(layer: Any, dtype: torch.dtype | None = None) -> nn.Module:
    """The layer under one of peft's, with the adapters in it. It gets new weights, so a tied one stays as it was."""
    base: nn.Module = layer.get_base_layer()
    if isinstance(base, QuantizedLinear):
        base.dequantize_()
    own = dict(base.named_parameters(recurse=False))
    dtypes = {name: parameter.dtype for name, parameter in own.items()}
    for name in dtypes:
        setattr(base, name, nn.Parameter(own.pop(name).to(torch.float32, copy=True), requires_grad=False))
    try:
        if set(layer.active_adapters) - set(layer.merged_adapters):
            layer.float().merge()
    except (NotImplementedError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "memory" in str(error):
            raise
        raise UsageError(f"peft cannot merge this adapter ({first_line(error)})", "use it unmerged") from error
    for name, parameter in base.named_parameters(recurse=False):
        parameter.data = rounded(parameter.data, dtypes[name], dtype or dtypes[name])
    return base


@torch.no_grad()
def fold_experts(
    stack: Stack, matrices: Iterable[Tensor], adapters: list[ExpertAdapter], dtype: torch.dtype | None = None
) -> Iterator[Tensor]:
    """Each expert's matrix of this stack with its adapters in it, as `fold` rounds it."""
    own = [each for each in adapters if each.stack == stack.name]
    for index, matrix in enumerate(matrices):
        total = matrix.to(torch.float32, copy=True) if own else matrix
        for _, lora_a, lora_b, scale in own:
            total += stack.turned(lora_b[index].to(total) @ lora_a[index].to(total)) * scale
        yield rounded(total, matrix.dtype, dtype or matrix.dtype) if own else matrix


def tower_layers(model: Any) -> dict[str, nn.Module]:
    """By name, the modules of a multimodal model that text never passes through."""
    if not isinstance(model, PreTrainedModel) or "text_config" not in model.config.sub_configs:
        return {}
    text = {layer for part in (model.get_decoder(), model.get_output_embeddings()) if part for layer in part.modules()}
    return {name: layer for name, layer in model.named_modules() if layer not in text}


def drop_idle_adapters(model: nn.Module) -> None:
    """A run on text leaves a tower's LoRA at zero. Merging it as DoRA would still change the weights' last bits."""
    for name, layer in tower_layers(model).items():
        lora_b = list(layer.lora_B.parameters()) if isinstance(layer, LoraLayer) else []
        if lora_b and not any(each.is_meta or each.any() for each in lora_b):
            model.set_submodule(name, layer.get_submodule("base_layer"))


def untie(config: PreTrainedConfig) -> None:
    """Says in the configuration that the head has weights of its own."""
    for each in (config, config.get_text_config(decoder=True)):
        each.tie_word_embeddings = False


def _unwrapped(module: Any) -> Any:
    while isinstance(module, PeftModel | PeftMixedModel | BaseTuner):
        module = module.model if isinstance(module, BaseTuner) else module.base_model
    return module


def _follow_widening(model: nn.Module) -> None:
    """peft's `prepare_model_for_kbit_training` casts one parameter after another, and so misses quantized layers."""
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel) and all(each.dtype == torch.float32 for each in owner.parameters()):
            for layer in owner.modules():
                if isinstance(layer, QuantizedLinear):
                    layer.float()


def _separate_trained_tokens(model: nn.Module) -> None:
    """peft writes their rows into the layer's parameter, and so into a tied layer that did not share them."""
    layers: list[Any] = [each.token_adapter for each in model.modules() if isinstance(each, TrainableTokensWrapper)]
    followed = {layer.tied_adapter for layer in layers}
    for layer in layers:
        if layer.tied_adapter is None and layer not in followed:
            layer.base_layer.weight = nn.Parameter(layer.base_layer.weight.data)


def _plain(module: Any, dtype: torch.dtype | None) -> nn.Module:
    module = _unwrapped(module)
    if adapted := adapted_experts(module):
        module, adapters = adapted
        for stack in stacks_of(module):
            if stack.layout is not None:
                stack.dequantize_()
            weight = stack.weight.detach()
            merged = stacked(fold_experts(stack, weight, adapters, dtype), len(weight), weight.device)
            setattr(module, stack.name, nn.Parameter(merged))
    if isinstance(module, AuxiliaryTrainingWrapper | BaseTunerLayer):
        own_way = getattr(module, "unload_and_optionally_merge_module", None)
        module = own_way(merge=True, safe_merge=False, adapter_names=None) if own_way else fold(module, dtype)
    if isinstance(module, QuantizedLinear):
        module.dequantize_()
    for stack in quantized_stacks(module):
        stack.dequantize_()
    if isinstance(module, DequantizedConv1D):
        with torch.device("meta"):
            turned = Conv1D(module.out_features, module.in_features)
        turned.weight, turned.bias = nn.Parameter(module.weight.detach().t().contiguous()), module.bias
        return turned.train(module.training)
    for name in [name for name, child in module._modules.items() if child is not None]:
        setattr(module, name, _plain(module._modules[name], dtype))
    plain: nn.Module = module
    return plain


def _admit_broken_ties(model: PreTrainedModel) -> None:
    """Otherwise saving and loading would give the head the embedding's weights again."""
    ties = getattr(model, "all_tied_weights_keys", {})
    find = model.get_parameter_or_buffer
    if all(find(target) is find(source) for target, source in ties.items()):
        return
    for target, source in ties.items():
        if find(target) is find(source):  # the configuration can only undo all the ties at once
            owner, _, attribute = target.rpartition(".")
            setattr(model.get_submodule(owner), attribute, copy.deepcopy(find(source)))
    untie(model.config)
    model.all_tied_weights_keys = {}
