"""Fingerprints of what a run starts from, by which a resumed run knows that it has the same."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from tinsmith.training.settings import Settings
from tinsmith.training.task import Task
from tinsmith.training.tensor_files import fingerprint

_SAMPLED_ELEMENTS = 4096


def fingerprints_of(task: Task, settings: Settings) -> dict[str, str]:
    """Call it before the first step, and before a checkpoint is loaded."""
    found = {"data": task.fingerprint}
    tensors = {name: each for name, each in task.model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}
    if settings.method != "full":
        # No checkpoint holds the frozen base, so every byte of it counts.
        found["base"] = fingerprint({name: each for name, each in tensors.items() if not each.requires_grad})
    elif not settings.from_scratch:
        # The checkpoint replaces these weights, and a sample tells well enough if another model is named by mistake.
        samples = {name: each.detach().reshape(-1)[:_SAMPLED_ELEMENTS] for name, each in tensors.items()}
        found["start"] = fingerprint(samples)
    # The weights' shapes do not tell the number of heads, say.
    with suppress(OSError, ValueError, RuntimeError):
        path = Path(settings.model).expanduser()
        config = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
        found["config"] = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()
    return found
