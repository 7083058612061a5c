"""Pipelines of the published shapes whose random weights are made on the device, in place of reading files."""

import functools
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from tinsmith.bench.diffusion.architectures import PARAMETERS, write_configurations
from tinsmith.bench.harness import check
from tinsmith.diffusion import components
from tinsmith.diffusion import model as training
from tinsmith.diffusion.families.base import Pipeline
from tinsmith.diffusion.passes import replay_blocks
from tinsmith.diffusion.pipeline import open_pipeline
from tinsmith.diffusion.text import Tokenizers
from tinsmith.diffusion.workload import diffusion_workload
from tinsmith.runs.settings import Settings

CAPTION = "a photo of sks dog"
_TIMESTEP = 500


class RandomWeights:
    """Takes the place of a component's `StoredWeights`. If it `repeats`, all blocks of a kind share their tensors."""

    quantized: frozenset[str] = frozenset()
    paths: tuple[Path, ...] = ()

    def __init__(self, device: torch.device, pipeline: Pipeline, component: str, *, repeats: bool = False) -> None:
        empty = pipeline.empty_component(component, torch.bfloat16)
        self.device, self.shapes = device, {name: each.shape for name, each in empty.state_dict().items()}
        self._made: dict[object, Tensor] | None = {} if repeats else None
        for name in getattr(empty, "all_tied_weights_keys", ()):
            self.shapes.pop(name, None)

    def read(self, key: str) -> Tensor:
        made = {} if self._made is None else self._made
        role = (re.sub(r"\.\d+\.", ".", key, count=1), self.shapes[key])
        if role not in made:
            made[role] = values = torch.empty(self.shapes[key], dtype=torch.bfloat16, device=self.device)
            if values.dim() < 2 or key.endswith("gamma"):
                return values.fill_(not key.endswith(("bias", "mean")))
            values.normal_(std=0.5 / math.sqrt(values[0].numel()))
        return made[role]

    def read_onto(self, key: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.read(key).to(device, dtype)

    def unread(self, key: str) -> None:
        """No weight is joined from several, so transformers reads none itself."""


@contextmanager
def random_pipeline(architecture: str, folder: Path, device: torch.device, *, repeats: bool = False) -> Iterator[Path]:
    """Within the block, the folder loads as if it had weights."""
    weights = functools.partial(RandomWeights, device, repeats=repeats)
    with (
        mock.patch.object(components, "open_stored", weights),
        mock.patch.object(Pipeline, "weight_files", return_value=[]),
    ):
        pipeline = open_pipeline(str(write_configurations(architecture, folder)))
        count = sum(shape.numel() for shape in weights(pipeline, pipeline.denoiser).shapes.values())
        check(count == PARAMETERS[architecture], f"{architecture} has {count:,} parameters")
        yield folder


def step_inputs(
    settings: Settings, device: torch.device, *, patched: bool
) -> tuple[training.LoadedModels, training.Inputs]:
    """Checkpointed models in bf16, and a random batch. Unless `patched`, they are plain diffusers and peft."""
    workload = diffusion_workload(settings, [])
    with ExitStack() as stack:
        for module in () if patched else (components, training):
            stack.enter_context(mock.patch.object(module, "patch_diffusion", id))
        loaded = training.load_for_training(settings, components.Loader(workload.pipeline, device, torch.bfloat16))
    (loaded.checkpoint_activations if patched else loaded.denoiser.enable_gradient_checkpointing)()
    replay_blocks(loaded.blocks if patched else [])
    loaded.models.train()
    workload = replace(workload, tokens=Tokenizers(workload.pipeline.encoders).most_tokens([CAPTION]))
    inputs = workload.empty_inputs(loaded, settings.batch_size, workload.images.resolution)
    for tensor in (inputs.noisy, inputs.crops, *(each for part in inputs.texts.values() for each in part.values())):
        tensor.normal_()
    inputs.timesteps.fill_(_TIMESTEP)
    return loaded, inputs
