"""The task of a diffusion model: given a caption, find the way from a noisy picture to the clean one."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from tinsmith import devices
from tinsmith.diffusion.batches import LEVELS, Batches
from tinsmith.diffusion.data.dataset import ImageSet, frame_examples, split
from tinsmith.diffusion.data.encodings import Encodings
from tinsmith.diffusion.data.entries import EntryCache
from tinsmith.diffusion.data.folder import Example
from tinsmith.diffusion.grids import Grids
from tinsmith.diffusion.latents import geometry_of
from tinsmith.diffusion.model import Held, hold_for_training, loader_for, trained_encoders
from tinsmith.diffusion.patching import patch_diffusion
from tinsmith.diffusion.pipeline import Pipeline, open_pipeline
from tinsmith.diffusion.text import describe_cuts
from tinsmith.diffusion.workload import DiffusionWorkload
from tinsmith.errors import UsageError
from tinsmith.messages import note
from tinsmith.planning.plan import fit, make_plan
from tinsmith.planning.planner import planner_here
from tinsmith.precision import Precision, choose_precision
from tinsmith.runs.adapters import check_continuation, describe_start
from tinsmith.runs.settings import NO_FP16, Settings
from tinsmith.training.task import Batch, Task

_MOST_FACTOR = 32


class DiffusionTask(Task):
    """A training row is a picture. A held-out row is a picture at one of the levels of noise."""

    def __init__(
        self,
        held: Held,
        batches: Batches,
        images: ImageSet,
        precision: Precision,
        seed: int = 0,
        grids: Grids | None = None,
    ) -> None:
        self.model, self.precision = held.models, precision
        self.notes = images.notes
        self.fingerprint = batches.fingerprint(images.rows)
        sizes = sorted({row.framing.bucket for row in images.train})
        self.row_groups = tuple(sizes.index(row.framing.bucket) for row in images.train)
        self._held, self._batches, self._images, self._seed, self._grids = held, batches, images, seed, grids

    def row_count(self, *, held_out: bool = False) -> int:
        return LEVELS * len(self._images.held_out) if held_out else len(self._images.train)

    def describe_rows(self, rows: Sequence[int]) -> str:
        return "; ".join(str(self._images.train[row].example.path) for row in rows)

    def batch(self, rows: Sequence[int], *, step: int = 0, held_out: bool = False) -> Batch:
        exercises = []
        for number in rows:
            if held_out:
                row = self._images.held_out[number // LEVELS]
                exercises.append((row, self._batches.for_scoring(row, number % LEVELS)))
            else:
                row = self._images.train[number]
                exercises.append((row, self._batches.for_training(row, self._seed, step, number)))
        inputs = self._batches.inputs(exercises)
        positions = sum(exercise.noisy[0].numel() for _, exercise in exercises)
        return Batch(lambda: torch.stack([self._held.summed_loss(each) for each in inputs]).sum(), len(rows), positions)

    def write_samples(self, folder: Path, step: int, *, last: bool) -> None:
        if self._grids is not None and (last or self._grids.is_due(step)):
            with self.precision.computing():
                self._grids.draw(self._held, self._batches, folder, step)

    def save(self, folder: Path) -> None:
        self._held.save(folder)


def load_diffusion_task(settings: Settings, examples: list[Example], notes: Sequence[str] = ()) -> DiffusionTask:
    """The frozen encoders come and go one at a time, before the denoiser is loaded."""
    precision = choose_precision(devices.device(settings.device), settings.dtype)
    workload, images = diffusion_workload(settings, examples)
    pipeline = workload.pipeline
    loader = loader_for(settings, pipeline, precision.device, precision.dtype)
    encodings = Encodings(loader, EntryCache(settings.cache_dir), note)
    batches = Batches(encodings, trained_encoders(settings, pipeline))
    grids = Grids(settings, pipeline, images) if settings.sample_count else None
    plan = fit(make_plan(planner_here(workload, settings, precision.device), settings))
    _find_weights(settings, pipeline)
    with plan.explaining_out_of_memory():
        with precision.computing():
            batches.prepare(images.rows, grids.texts if grids else ())
        held = hold_for_training(settings, loader)
    if plan.checkpoints:
        held.checkpoint_activations()
    task = DiffusionTask(held, batches, images, precision, settings.seed, grids)
    task.plan = plan
    task.notes += [*notes, *describe_cuts(encodings.tokenizers, (each.caption for each in examples), "captions")]
    task.notes += [f"{pipeline.family.title}: training the {' and the '.join(held.models)}"]
    task.notes += [
        *str(patch_diffusion(held.models)).splitlines(),
        *describe_start(settings, pipeline.adapter, held.models),
    ]
    task.notes += [plan.verdict, *plan.notes]
    return task


def diffusion_workload(settings: Settings, examples: list[Example]) -> tuple[DiffusionWorkload, ImageSet]:
    """From the small files alone. Without examples, every batch is taken to be full."""
    pipeline = open_pipeline(settings.model)
    _check_options(settings, pipeline)
    geometry = geometry_of(pipeline)
    resolution = settings.resolution or geometry.resolution
    geometry.check((resolution, resolution))
    rows = frame_examples(examples, resolution, geometry.multiple)
    images = split(rows, resolution, settings.held_out_images) if rows else ImageSet(resolution, [], [])
    fullest = max(Counter(row.framing.bucket for row in images.train).values(), default=None)
    return DiffusionWorkload(pipeline, geometry, resolution, fullest), images


def _check_options(settings: Settings, pipeline: Pipeline) -> None:
    if settings.seq_len is not None:
        raise UsageError("--seq-len is for language models; the size of a picture is --resolution")
    if settings.parallel == "fsdp":
        raise UsageError("--parallel fsdp is for language models; give --parallel ddp")
    if (settings.factor or 0) > _MOST_FACTOR:
        raise UsageError(
            f"LyCORIS would split this model's layers in another way; give --factor {_MOST_FACTOR} or less"
        )
    if settings.from_scratch and (settings.method != "full" or pipeline.adapter):
        raise UsageError("--from-scratch trains a pipeline's whole denoiser, with no adapter; give --method full")
    if settings.text_encoder_dtype == "fp16" and trained_encoders(settings, pipeline):
        raise UsageError(f"--text-encoder-dtype: {NO_FP16}")
    if pipeline.adapter is not None and settings.method != "full":
        check_continuation(settings, pipeline.adapter)


def _find_weights(settings: Settings, pipeline: Pipeline) -> None:
    """So that nobody learns of a missing file after hours of encoding, or of training."""
    family = pipeline.family
    # The result of a full run is a whole pipeline.
    for name in filter(pipeline.has_weights, pipeline.components) if settings.method == "full" else family.models:
        if not (settings.from_scratch and name == family.denoiser):
            pipeline.weight_files(name)
