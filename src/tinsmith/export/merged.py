"""A model's stored tensors with an adapter folded in, one layer at a time. The model is never whole in memory."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from tinsmith.errors import UsageError
from tinsmith.integrations.adapter_folder import SavedAdapter
from tinsmith.integrations.adapters import ADAPTER_NAME, install_adapter, read_adapter
from tinsmith.integrations.merging import fold
from tinsmith.integrations.messages import some_of
from tinsmith.integrations.stored_weights import StoredWeights, placeholder
from tinsmith.integrations.streaming import assign, names_by_tensor, packable_weights
from tinsmith.nn.quantized import is_conv1d
from tinsmith.ops.quantization import Packing, pack, unpack

# The other ways to start an adapter also change the weights under it.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "lycoris")
_WRAPPERS = re.compile(r"\.(?:base_layer|token_adapter)(?=\.)")  # what peft puts into the name of a weight


class MergedWeights:
    """`empty` is the model on the meta device, and is used up. `names` gives its name for each stored key.

    Keys without a name pass through, so what is written loads as the original did.
    """

    def __init__(
        self,
        empty: nn.Module,
        stored: StoredWeights,
        names: dict[str, str],
        adapter: SavedAdapter | None,
        device: torch.device,
    ) -> None:
        self._stored, self._names, self._device = stored, dict(names), device
        aliases = names_by_tensor(empty)
        self._keys = {alias: key for key, name in names.items() for alias in aliases.get(name, ())}
        self._keys |= {name: key for key, name in names.items()}
        self._shapes = {name: each.shape for name, each in empty.state_dict().items()}
        self._transposed = {f"{name}.weight" for name, layer in empty.named_modules() if is_conv1d(layer)}
        self._scheme = "none" if adapter is None else adapter.quantize
        self._trained_dtype = None if adapter is None else adapter.dtype
        self._packable = set(packable_weights(empty, self._scheme, "the model"))
        self._replaced: dict[str, Tensor] = {}
        self._layers: dict[str, Any] = {}
        self._rows: dict[str, tuple[Tensor, Tensor]] = {}  # trained tokens: their indices and their values
        if adapter is not None:
            self._install(empty, adapter, aliases)
        changed = {f"{name}.weight" for name in self._layers} | self._replaced.keys()
        if lost := (changed | self._rows.keys() | self._packable) - self._keys.keys():
            raise UsageError(
                f"the model's files hold {len(lost)} of the changed weights in another form ({some_of(lost)}); "
                "load it with tinsmith.from_pretrained, and save the result of tinsmith.merge"
            )
        self.breaks_ties = any(len(aliases[name]) > 1 for name in changed) or any(
            self._rows.get(alias) is not rows for name, rows in self._rows.items() for alias in aliases[name]
        )
        if self.breaks_ties:
            self._names |= {name: name for name in self._keys.keys() - set(names.values())}

    def element_count(self) -> int:
        return sum(self._shape_of(key).numel() for key in self._all_keys())

    def tensors(self, dtype: torch.dtype, *, as_stored: bool = True) -> Iterator[tuple[str, Tensor]]:
        """On the CPU, under the stored keys, or else under the model's own names."""
        folded: dict[str, Tensor] = {}
        for key in self._all_keys() if as_stored else self._names:
            name = self._names.get(key)
            if name is None:
                yield key, _narrowed(key, self._stored.read(key), dtype)
                continue
            if (owner := name.rpartition(".")[0]) in self._layers:
                folded |= self._fold(owner, dtype)
            yield (
                (key if as_stored else name),
                _narrowed(name, folded.pop(name) if name in folded else self._read(name), dtype),
            )

    def _all_keys(self) -> list[str]:
        return list(self._stored.shapes | self._names)

    def _shape_of(self, key: str) -> torch.Size:
        return self._shapes[self._names[key]] if key in self._names else self._stored.shapes[key]

    def _install(self, model: nn.Module, adapter: SavedAdapter, aliases: dict[str, list[str]]) -> None:
        config, tensors = read_adapter(adapter)
        starts = [getattr(config, name, True) for name in ("init_lora_weights", "init_weights")]
        if getattr(config, "target_parameters", None) or any(start not in _PLAIN_STARTS for start in starts):
            raise UsageError(
                f"the adapter in {adapter.folder} cannot be merged a layer at a time; "
                "load it with tinsmith.from_pretrained, and save the result of tinsmith.merge"
            )
        # What the file holds beside the adapter takes the place of the model's own, and needs no wrapper here.
        prefix = PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]
        for key in [key for key in tensors if prefix not in key]:
            if tensors[key].shape == self._shapes.get(name := _WRAPPERS.sub("", key)):
                self._replaced[name] = tensors.pop(key)
        config.modules_to_save, config.bias = None, "none"
        for name, parameter in list(model.named_parameters()):
            assign(model, aliases[name], placeholder(parameter.shape, torch.float32))
        install_adapter(model, adapter, config, tensors)
        shared: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        for name, wrapper in list(model.named_modules()):
            if isinstance(wrapper, TrainableTokensWrapper):
                tokens: Any = wrapper.token_adapter
                rows = (
                    torch.tensor(tokens.token_indices[ADAPTER_NAME]),
                    tokens.trainable_tokens_delta[ADAPTER_NAME].data,
                )
                self._rows[f"{name}.weight"] = shared.setdefault(tokens.tied_adapter or tokens, rows)
                model.set_submodule(name, tokens.base_layer)
        self._layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, BaseTunerLayer)}

    def _fold(self, owner: str, dtype: torch.dtype) -> dict[str, Tensor]:
        layer = self._layers.pop(owner)
        base = layer.get_base_layer()
        for name in [name for name, _ in base.named_parameters(recurse=False)]:
            setattr(base, name, nn.Parameter(self._read(f"{owner}.{name}"), requires_grad=False))
        fold(layer.to(self._device), dtype)
        merged = {f"{owner}.{name}": each.detach() for name, each in base.named_parameters(recurse=False)}
        layer.to("meta")
        return merged

    def _read(self, name: str) -> Tensor:
        """With the trained tokens' rows, which replace those of the base."""
        tensor = self._read_whole(name)
        if name not in self._rows:
            return tensor
        indices, values = self._rows[name]
        return tensor.to("cpu", torch.float32).index_copy(0, indices, values)

    def _read_whole(self, name: str) -> Tensor:
        """With the values that the adapter was trained on."""
        if name in self._replaced:
            return self._replaced[name]
        tensor, turned = self._stored.read(self._keys[name]), name in self._transposed
        if self._keys[name] in self._stored.packed:
            tensor = unpack(tensor.to(self._device), Packing.of(tensor), self._trained_dtype or torch.float32)
            tensor = tensor.t() if turned else tensor
        elif name in self._packable and tensor.shape == self._shapes[name]:
            weight = (tensor.t() if turned else tensor).to(self._device).to(self._trained_dtype or tensor.dtype)
            packed = pack(weight, self._scheme)
            tensor = unpack(packed, Packing.of(packed), weight.dtype)
            tensor = tensor.t() if turned else tensor
        if tensor.shape != self._shapes[name]:
            raise UsageError(f"{name} does not have the shape that the model's config.json gives; restore that file")
        return tensor


def _narrowed(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.is_floating_point() or tensor.dim() == 0:  # such as the constant of an old attention mask
        return tensor.cpu()
    tensor = tensor.to(dtype).cpu().contiguous()
    if tensor.numel() and not all(bound.isfinite() for bound in tensor.aminmax()):
        remedy = "if it is only too large for fp16, give --dtype bf16" if dtype == torch.float16 else "train it again"
        raise UsageError(f"{name} holds a value that is not finite, so nothing was exported; {remedy}")
    return tensor
