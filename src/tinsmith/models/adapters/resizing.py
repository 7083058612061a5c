"""An adapter that was trained with added tokens, and so brings embeddings of another size than its base's."""

from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tinsmith.errors import UsageError
from tinsmith.models.adapters.folder import WEIGHTS, WRAPPER_PREFIX, SavedAdapter
from tinsmith.models.files.stored_weights import StoredWeights, locate_keys
from tinsmith.models.layer_names import renamer, unwrapped
from tinsmith.models.streaming import empty_model, names_by_tensor


def follow_vocab_size(config: PreTrainedConfig, adapter: SavedAdapter, model_class: Any) -> None:
    """Gives the base's configuration the size of the adapter's embeddings, if it has some."""
    brought, text = _open(adapter), config.get_text_config()
    if all("lora_" in key or "lokr_" in key for key in brought.shapes):
        return
    model = empty_model(model_class, config, torch.float32)
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    keys = _keys_by_name(model, brought)
    for name, layer in model.named_modules():
        if layer in tables and (key := keys.get(f"{name}.weight")):
            text.vocab_size = brought.shapes[key][0]


def borrow_resized(stored: StoredWeights, empty: PreTrainedModel, adapter: SavedAdapter) -> None:
    """Lets the adapter's weights replace those of the base that have another number of tokens than `empty`."""
    brought, own, aliases = _open(adapter), empty.state_dict(), names_by_tensor(empty)
    keys, vocab_size = _keys_by_name(empty, brought), getattr(empty.config.get_text_config(), "vocab_size", None)
    if not any(name in own and brought.shapes[key][:1] == (vocab_size,) for name, key in keys.items()):
        return
    for key, name in locate_keys(empty, stored.shapes).items():
        if own[name].shape[:1] != (vocab_size,) or stored.shapes[key] == own[name].shape:
            continue
        source = next((keys[alias] for alias in (name, *aliases[name]) if alias in keys), None)
        if source is None or brought.shapes[source] != own[name].shape:
            sizes = f"{vocab_size:,} tokens where {adapter.base} has {stored.shapes[key][0]:,}"
            cause = f"the adapter in {adapter.folder} is for {sizes}, and does not hold the resized {name}"
            raise UsageError(cause, "save it again with save_embedding_layers=True")
        stored.borrow(key, brought, source)


def _keys_by_name(model: PreTrainedModel, brought: StoredWeights) -> dict[str, str]:
    rename = renamer(model)
    return {rename(unwrapped(key.removeprefix(WRAPPER_PREFIX))): key for key in brought.shapes}


def _open(adapter: SavedAdapter) -> StoredWeights:
    with adapter.reading():
        return StoredWeights([adapter.folder / WEIGHTS])
