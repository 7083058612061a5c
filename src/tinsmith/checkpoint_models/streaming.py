"""The tensors of a fully trained language model, read one at a time from its checkpoint's files."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tinsmith.models.files.stored_weights import StoredWeights
from tinsmith.models.saving import BaseFiles
from tinsmith.models.streaming import names_by_tensor
from tinsmith.runs.checkpoint import Checkpoint

_WEIGHT = "weight/"  # what a checkpoint puts before a parameter's name


def tensor_reader(checkpoint: Checkpoint, model: nn.Module, base: BaseFiles | None) -> Callable[[str], Tensor] | None:
    """Reads each tensor of a meta model by name: from the checkpoint, or from the base if it was not trained.

    None unless those files hold exactly this model. The buffers of one from scratch, for example, are in neither.
    """
    listed = {key: files for key, files in checkpoint.manifest.tensors.items() if key.startswith(_WEIGHT)}
    opened = {file: StoredWeights([checkpoint.path / file]) for file in set().union(*listed.values())}
    aliases, state = names_by_tensor(model), model.state_dict(keep_vars=True)
    base_keys = {name: key for key, name in base.names.items()} if base else {}

    def joined(key: str, part: Callable[[StoredWeights, str], Tensor]) -> Tensor:
        """Under FSDP2, each process saved some of the rows."""
        parts = [part(opened[file], key) for file in listed[key]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def read(name: str) -> Tensor:
        if base is not None and not state[name].requires_grad:
            return base.stored.read(base_keys[name])
        return joined(_WEIGHT + aliases[name][0], StoredWeights.read)

    saved = {key: joined(key, lambda file, key: torch.empty(file.shapes[key], device="meta")).shape for key in listed}
    trained = {_WEIGHT + name: each.shape for name, each in model.named_parameters() if each.requires_grad}
    has_the_rest = all(each.requires_grad or name in base_keys for name, each in state.items())
    return read if saved == trained and has_the_rest else None
