"""Fingerprints of what a run starts from, by which a resumed run knows that it has the same."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from torch import Tensor, nn

from tinsmith.data.options import DataOptions
from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.messages import note
from tinsmith.models.files.provenance import provenance_of
from tinsmith.models.files.tensor_files import chunks
from tinsmith.models.wrappers import has_left_out_towers
from tinsmith.nn.deferred import DeferredParameter, row_blocks
from tinsmith.nn.quantized_experts import quantized_stacks
from tinsmith.ops.quantization.trainable import Int8Weight
from tinsmith.runs.config import options_of
from tinsmith.runs.resume import Run, describe_changes
from tinsmith.runs.settings import Settings
from tinsmith.runs.written import THREADS
from tinsmith.training.task import Task

_SAMPLED_ELEMENTS = 4096


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Of the names and the bytes, whatever the device."""

    def hashed(name: str) -> bytes:
        digest = hashlib.sha256(name.encode())
        for block in row_blocks(tensors[name]):
            for chunk in chunks(block):
                digest.update(chunk)
        return digest.digest()

    with ThreadPoolExecutor(THREADS) as pool:
        return hashlib.sha256(b"".join(pool.map(hashed, sorted(tensors)))).hexdigest()


def fingerprints_of(task: Task, settings: Settings) -> dict[str, str]:
    """Call it before the first step, and before a checkpoint is loaded."""
    commits = (known.revision for each in task.model.modules() if (known := provenance_of(each)))
    revision = {"revision": commit} if (commit := next(commits, None)) else {}  # for a resumed run to load
    return {"data": task.fingerprint} | revision | fingerprints_of_model(task.model, settings)


def fingerprints_of_model(model: nn.Module, settings: Settings) -> dict[str, str]:
    found = {"towers": "on disk"} if has_left_out_towers(model) else {}
    tensors = {name: each for name, each in model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}
    if settings.method != "full":
        # No checkpoint holds the frozen base, so every byte of it counts.
        found["base"] = fingerprint({name: each for name, each in tensors.items() if not each.requires_grad})
    elif not settings.from_scratch:
        # The checkpoint replaces these weights, and a sample tells well enough if another model is named by mistake.
        # Int8 weights are left out, since devices round a few of them differently.
        found["start"] = fingerprint(
            {name: _sample(each) for name, each in tensors.items() if not isinstance(each, Int8Weight)}
        )
    if any(map(quantized_stacks, model.modules())):  # which older runs' experts never were
        found["experts"] = "quantized"
    # The weights' shapes do not tell the number of heads, say.
    with suppress(OSError, ValueError, RuntimeError):
        path = Path(settings.model).expanduser()
        is_config = path.is_file() and path.suffix.lower() != ".safetensors"  # which would be read whole
        config = json.loads((path if is_config else path / "config.json").read_bytes())
        found["config"] = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()
    return found


def _sample(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DeferredParameter):
        rows = tensor.read(slice(-(-_SAMPLED_ELEMENTS // tensor.shape[1:].numel())))
        return rows.reshape(-1)[:_SAMPLED_ELEMENTS].clone()
    return tensor.detach().reshape(-1)[:_SAMPLED_ELEMENTS]


def check_inputs(run: Run, fingerprints: Mapping[str, str]) -> bool:
    """Whether the rows have changed. Paths may differ, as on another machine, but what they hold only if allowed.

    A later library may read the same files differently, and that must not lock the weights in their checkpoint.
    """
    if run.checkpoint is None:
        return False
    manifest, settings = run.checkpoint.manifest, run.settings
    differing = {name for name, digest in fingerprints.items() if manifest.fingerprints.get(name, digest) != digest}

    def refuse(setting: str, difference: str, remedy: str, cost: str) -> None:
        change = Phrase("{} {}", Setting(setting, getattr(settings, setting)), difference)
        if not settings.allow_changes:
            cause = Phrase("cannot resume {}: {}", run.folder.path, change)
            raise UsageError(cause, Phrase("{}, or add {allow_changes}: {}", remedy, cost))
        note(f"warning: {change}; {cost}")

    if differing - {"data", "revision"}:
        difference = f"is not what the run began with, which was {manifest.options['model']} as it stood then"
        cost = "what was trained then goes onto this one, which is sound only if they are the same model"
        refuse("model", difference, "give that model", cost)
    if "data" in differing:
        changes = describe_changes(manifest.options, options_of(settings), (*vars(DataOptions()), "held_out"))
        cause = "; ".join(changes) or "the data or the tokenizer has changed, or this Tinsmith reads them otherwise"
        cost = "some rows will be repeated or skipped, and held-out ones may have been trained on"
        refuse("data", f"does not give the rows that {manifest.options['data']} gave ({cause})", "restore that", cost)
    return "data" in differing
