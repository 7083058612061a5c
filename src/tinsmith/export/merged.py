"""A model's stored tensors with an adapter folded in, one layer at a time. The model is never whole in memory."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from tinsmith.devices import release_cache
from tinsmith.errors import Phrase, UsageError
from tinsmith.export.merged_experts import MergedExperts
from tinsmith.messages import some_of
from tinsmith.models.adapters.folder import SavedAdapter, quantization_of
from tinsmith.models.adapters.injection import ADAPTER_NAME, fit_names, install_adapter, read_adapter
from tinsmith.models.files.stored_weights import StoredWeights, conversions, placeholder
from tinsmith.models.files.tensor_files import is_finite
from tinsmith.models.layer_names import unwrapped
from tinsmith.models.merging import drop_idle_adapters, fold, tower_layers
from tinsmith.models.streaming import assign, names_by_tensor, quantizable_weights, requantized
from tinsmith.nn.expert_adapters import is_parameter_adapter
from tinsmith.nn.quantized import is_conv1d
from tinsmith.ops.quantization import QuantizedLayout, dequantize_weight
from tinsmith.optim.rounding import rounded

# The other ways to start an adapter also change the weights under it.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "lycoris")
_TRIM_ELEMENTS = 1 << 20
_MERGE_IN_MEMORY = "load it with tinsmith.from_pretrained, and save the result of tinsmith.merge"


class MergedWeights:
    """`empty` is the model on the meta device, and is used up. `names` gives its name for each stored key.

    Keys without a name pass through, so what is written loads as the original did. With a scheme as `quantize`, the
    adapter is merged into the weights as that scheme rounds them; None is the scheme of its training.
    """

    def __init__(
        self,
        empty: Any,
        stored: StoredWeights,
        names: dict[str, str],
        adapter: SavedAdapter | None,
        device: torch.device,
        quantize: str | None = None,
    ) -> None:
        self._model, self._stored, self._names, self._device = empty, stored, dict(names), device
        aliases = names_by_tensor(empty)
        self._keys = {alias: key for key, name in names.items() for alias in aliases.get(name, ())}
        self._keys |= {name: key for key, name in names.items()}
        self._shapes = {name: each.shape for name, each in empty.state_dict().items()}
        self._conversions = conversions(empty, stored.shapes) if hasattr(empty, "base_model_prefix") else []
        self._transposed = {f"{name}.weight" for name, layer in empty.named_modules() if is_conv1d(layer)}
        self._scheme, only = quantization_of(adapter, quantize)
        self._trained_dtype = None if adapter is None else adapter.dtype
        self._quantizable = set(quantizable_weights(empty, self._scheme, "the model", only))
        self._quantizable -= {f"{name}.weight" for name in tower_layers(empty)}
        self._experts = MergedExperts(empty, stored, self._scheme, only, self._trained_dtype, device)
        self._reverts = False
        self._untrimmed = 0
        self._replaced: dict[str, Tensor] = {}
        self._layers: dict[str, Any] = {}
        self._rows: dict[str, tuple[Tensor, Tensor]] = {}  # trained tokens: their indices and their values
        if adapter is not None:
            self._install(empty, adapter, aliases)
        changed = {f"{name}.weight" for name in self._layers} | self._replaced.keys() | self._rows.keys()
        if lost := (changed | self._quantizable) - self._keys.keys() | self._experts.unreadable():
            cause = f"the model's files hold {len(lost)} of the changed weights in another form ({some_of(lost)})"
            raise UsageError(cause, _MERGE_IN_MEMORY)
        self.breaks_ties = any(not self._stay_equal(name, alias) for name in changed for alias in aliases[name])
        for name in self._keys.keys() - set(names.values()) if self.breaks_ties else ():
            (key,) = revert_weight_conversion(empty, {name: torch.empty(0)})
            self._names[key] = name
        self._counts = {key: shape.numel() for key, shape in stored.shapes.items()}  # of each key that is written
        self._counts |= {key: self._shapes[name].numel() for key, name in self._names.items()}
        self._counts |= self._experts.counts_of_bytes()
        self._usual_dtype = _usual_dtype(stored)

    def element_count(self) -> int:
        return sum(self._counts.values())

    def size(self, dtype: torch.dtype | None) -> int:
        return sum(count * self._dtype_of(key, dtype).itemsize for key, count in self._counts.items())

    def rearrange_experts(self, *, stacked: bool) -> bool:
        """Has `tensors` give them in stacks, or else as transformers saves them. Returns whether the files differ.

        transformers reads both forms, and other programs only that of the family's published files.
        """
        if stacked:
            return self._experts.join()
        stacks = {name: torch.empty(self._shapes[name], device="meta") for name in self._experts.stored_as_in_memory()}
        self._reverts = revert_weight_conversion(self._model, stacks).keys() != stacks.keys()
        return self._reverts

    def tensors(self, dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
        """On the CPU, under the stored keys. Without a `dtype`, each has the one that it is stored in."""
        return itertools.chain.from_iterable(itertools.starmap(self._reverted, self._as_stored(dtype)))

    def _reverted(self, key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        saved = revert_weight_conversion(self._model, {key: tensor}) if self._reverts else {key: tensor}
        return ((each, saved.pop(each).contiguous()) for each in list(saved))

    def _as_stored(self, dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
        folded: dict[str, Tensor] = {}
        stacks = self._experts.names_by_key()
        for key in self._counts:
            name, wanted = self._names.get(key), self._dtype_of(key, dtype)
            if key in stacks:
                for each, tensor in self._experts.as_stored(stacks[key], key, wanted):
                    yield each, _narrowed(each, tensor, wanted)
            elif name is None:
                yield key, _narrowed(key, self._stored.read(key), wanted)
            else:
                yield key, _narrowed(name, self._merged(name, wanted, folded), wanted)

    def named_tensors(
        self, is_wanted: Callable[[str], bool], dtype: torch.dtype | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """As the model has them: under its names, with each layer's experts stacked. Sums stay fp32 by default."""
        folded: dict[str, Tensor] = {}
        stacks = dict.fromkeys(self._experts.names_by_key().values())
        for name in filter(is_wanted, self._names.values()):
            if name not in stacks:
                yield name, self._merged(name, dtype or torch.float32, folded).cpu()
        for name in filter(is_wanted, stacks):
            yield name, self._experts.whole(name, dtype or torch.float32)
        for conversion in self._conversions:
            if is_wanted(conversion.name) and conversion.name not in stacks:
                yield from conversion.read(self._stored, self._model).items()

    def _dtype_of(self, key: str, asked: torch.dtype | None) -> torch.dtype:
        """What the base or transformers keeps in fp32 beside 16-bit weights, such as a router's bias, stays so."""
        name = self._names.get(key, key)
        own = self._stored.dtypes.get(self._keys.get(name, key), self._usual_dtype)
        if asked is None or asked == torch.float32:
            return asked or own
        patterns = set(getattr(self._model, "_keep_in_fp32_modules_strict", None) or ())
        if asked == torch.float16:
            patterns.update(getattr(self._model, "_keep_in_fp32_modules", None) or ())
        is_kept = any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)
        return own if is_kept or own.itemsize > self._usual_dtype.itemsize else asked

    def _install(self, model: nn.Module, adapter: SavedAdapter, aliases: dict[str, list[str]]) -> None:
        config, tensors = fit_names(model, *read_adapter(adapter))
        starts = [getattr(config, name, True) for name in ("init_lora_weights", "init_weights")]
        refusal = UsageError(f"the adapter in {adapter.folder} cannot be merged a layer at a time", _MERGE_IN_MEMORY)
        if any(start not in _PLAIN_STARTS for start in starts):
            raise refusal
        # What the file holds beside the adapter takes the place of the model's own, and needs no wrapper here.
        prefix = PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]
        for key in [key for key in tensors if prefix not in key]:
            if tensors[key].shape == self._shapes.get(name := unwrapped(key)):
                self._replaced[name] = tensors.pop(key)
        config.modules_to_save, config.bias = None, "none"
        for name, parameter in list(model.named_parameters()):
            assign(model, aliases[name], placeholder(parameter.shape, torch.float32))
        install_adapter(model, adapter, config, tensors)
        shared: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        for name, wrapper in list(model.named_modules()):
            if isinstance(wrapper, TrainableTokensWrapper):
                tokens: Any = wrapper.token_adapter
                indices, values = tokens.token_indices[ADAPTER_NAME], tokens.trainable_tokens_delta[ADAPTER_NAME]
                rows = torch.tensor(indices), values.data
                self._rows[f"{name}.weight"] = shared.setdefault(tokens.tied_adapter or tokens, rows)
                model.set_submodule(name, tokens.base_layer)
        self._experts.take_adapters(model)
        wrappers: list[Any] = list(filter(is_parameter_adapter, model.modules()))
        # A router's is merged like a layer's.
        if any(each.parameter_name != "weight" or isinstance(each.base_layer, BaseTunerLayer) for each in wrappers):
            raise refusal
        drop_idle_adapters(model)
        self._layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, BaseTunerLayer)}

    def _stay_equal(self, name: str, alias: str) -> bool:
        """Of two names of a tied weight."""
        first, second = self._replaced.get(name), self._replaced.get(alias)
        return name == alias or (
            not {name.removesuffix(".weight"), alias.removesuffix(".weight")} & self._layers.keys()
            and self._rows.get(name) is self._rows.get(alias)
            and (first is second or (first is not None and second is not None and torch.equal(first, second)))
        )

    def _merged(self, name: str, dtype: torch.dtype, folded: dict[str, Tensor]) -> Tensor:
        """`folded` keeps a layer's other tensors until they are asked for."""
        # glibc cannot reuse the gaps between the small blocks that stay, and would grow by the model's size.
        self._untrimmed += self._shapes[name].numel()
        if self._untrimmed >= _TRIM_ELEMENTS:
            self._untrimmed = 0
            release_cache(torch.device("cpu"))
        if (owner := name.rpartition(".")[0]) in self._layers:
            folded |= self._fold(owner, dtype)
        return folded.pop(name) if name in folded else self._read(name, dtype)

    def _fold(self, owner: str, dtype: torch.dtype) -> dict[str, Tensor]:
        layer = self._layers.pop(owner)
        base = layer.get_base_layer()
        for name in [name for name, _ in base.named_parameters(recurse=False)]:
            setattr(base, name, nn.Parameter(self._read(f"{owner}.{name}", dtype), requires_grad=False))
        base._buffers.clear()  # such as the scale of Gemma's embedding, which has no values here and no part in the sum
        fold(layer.to(self._device), dtype)
        merged = {f"{owner}.{name}": each.detach() for name, each in base.named_parameters(recurse=False)}
        layer.to("meta")
        return merged

    def _read(self, name: str, dtype: torch.dtype) -> Tensor:
        """With the trained tokens' rows, which replace those of the base."""
        tensor = self._read_whole(name)
        if name not in self._rows:
            return tensor
        indices, values = self._rows[name]
        values = rounded(values, tensor.dtype, dtype)
        return tensor.to("cpu", dtype, copy=name in self._replaced).index_copy_(0, indices, values)

    def _read_whole(self, name: str) -> Tensor:
        if name in self._replaced:
            return self._replaced[name]
        tensor, turned = self._stored.read(self._keys[name]), name in self._transposed
        if self._keys[name] in self._stored.quantized:
            dtype = self._trained_dtype or torch.float32
            tensor = dequantize_weight(tensor.to(self._device), QuantizedLayout.of(tensor), dtype)
            tensor = tensor.t() if turned else tensor
        elif name in self._quantizable and tensor.shape == self._shapes[name]:
            weight = (tensor.t() if turned else tensor).to(self._device).to(self._trained_dtype or tensor.dtype)
            tensor = requantized(weight, self._scheme)
            tensor = tensor.t() if turned else tensor
        if tensor.shape != self._shapes[name]:
            raise UsageError(f"{name} does not have the shape that the model's config.json gives", "restore that file")
        return tensor


def _usual_dtype(stored: StoredWeights) -> torch.dtype:
    counts = Counter({torch.float32: 0})
    for key, dtype in stored.dtypes.items():
        counts[dtype] += stored.shapes[key].numel()
    return counts.most_common(1)[0][0]


def _narrowed(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.is_floating_point() or tensor.dim() == 0:  # such as the constant of an old attention mask
        return tensor.cpu()
    tensor = tensor.to(dtype).cpu().contiguous()
    if not is_finite(tensor):
        wider = Phrase("if it is only too large for fp16, give {dtype:bf16}")
        cause = f"{name} holds a value that is not finite, so nothing was exported"
        raise UsageError(cause, wider if dtype == torch.float16 else "train it again")
    return tensor
