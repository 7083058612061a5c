"""The task of a diffusion model: given a caption, find the way from a noisy image to the clean one."""

import math
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import torch
from PIL import Image

from tinsmith import devices
from tinsmith.diffusion.batches import LEVELS, Batches
from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.data.dataset import ImageSet
from tinsmith.diffusion.data.encodings import Encodings
from tinsmith.diffusion.data.folder import Example
from tinsmith.diffusion.families.base import Pipeline
from tinsmith.diffusion.model import LoadedModels, load_for_training, loader_for, trained_encoders
from tinsmith.diffusion.patching import patch_diffusion
from tinsmith.diffusion.sampling import Sampler, decode_images
from tinsmith.diffusion.workload import diffusion_workload
from tinsmith.messages import note
from tinsmith.planning.plan import fit, make_plan
from tinsmith.planning.planner import planner_here
from tinsmith.precision import Precision, choose_precision
from tinsmith.runs.adapters import describe_start
from tinsmith.runs.folder import RunFolder
from tinsmith.runs.settings import Settings
from tinsmith.training.loop import held_out_loss
from tinsmith.training.task import Batch, Task


class SampleGridWriter:
    """The same prompts and seeds each time, so that only what the model has learnt differs between the grids."""

    def __init__(self, settings: Settings, pipeline: Pipeline, images: ImageSet) -> None:
        captions = dict.fromkeys(row.example.caption for row in images.train)
        prompts = captions if settings.sample_prompt is None else [settings.sample_prompt]
        self._prompts, self._every = list(islice(cycle(prompts), settings.sample_count)), settings.sample_every
        guidance = pipeline.guidance(None, None)
        self._sampler = Sampler(pipeline, (images.resolution, None), settings.sample_steps, guidance)
        self.texts = self._sampler.texts(self._prompts)

    def is_due(self, step: int) -> bool:
        return step == 0 or (self._every > 0 and step % self._every == 0)

    def write(self, loaded: LoadedModels, batches: Batches, folder: Path, step: int) -> None:
        """The grid is as nearly square as can be. Its images are those of `generate` with the seeds 0, 1 and so on."""
        path = folder / "samples" / f"step-{step:06d}.png"
        note(f"sampling {path}")
        loaded.models.eval()
        samples = [self._sampler.denoise(loaded, batches.texts, each, seed) for seed, each in enumerate(self._prompts)]
        images = list(decode_images(loaded.loader, samples))
        if any(image is None for image in images):
            note("warning: some of its images are not finite, and are left black")
        columns, (width, height) = math.ceil(math.sqrt(len(images))), self._sampler.size
        grid = Image.new("RGB", (columns * width, math.ceil(len(images) / columns) * height))
        for index, image in enumerate(images):
            if image is not None:
                grid.paste(image, (index % columns * width, index // columns * height))
        RunFolder(folder).write_file(path, lambda partial: grid.save(partial, "PNG"))


class DiffusionTask(Task):
    """A training row is an image. A held-out row is an image at one of the levels of noise."""

    seed = 0
    grids: SampleGridWriter | None = None

    def __init__(self, loaded: LoadedModels, batches: Batches, images: ImageSet, precision: Precision) -> None:
        self.model, self.precision, self.notes = loaded.models, precision, []
        self.fingerprint = batches.fingerprint(images.rows)
        sizes = sorted({row.crop.bucket for row in images.train})
        self.row_groups = tuple(sizes.index(row.crop.bucket) for row in images.train)
        self._loaded, self._batches, self._images = loaded, batches, images

    def row_count(self, *, held_out: bool = False) -> int:
        return LEVELS * len(self._images.held_out) if held_out else len(self._images.train)

    def describe_rows(self, rows: Sequence[int]) -> str:
        return "; ".join(str(self._images.train[row].example.path) for row in rows)

    def batch(self, rows: Sequence[int], *, step: int = 0, held_out: bool = False) -> Batch:
        if held_out:
            inputs = self._batches.for_scoring([(self._images.held_out[n // LEVELS], n % LEVELS) for n in rows])
        else:
            inputs = self._batches.for_training([(self._images.train[n], n) for n in rows], self.seed, step)
        positions, loss_of = sum(each.noisy[:, 0].numel() for each in inputs), self._loaded.summed_loss
        return Batch(lambda: torch.stack([loss_of(each) for each in inputs]).sum(), len(rows), positions)

    def write_samples(self, folder: Path, step: int, *, last: bool) -> None:
        if self.grids is not None and (last or self.grids.is_due(step)):
            with self.precision.computing():
                self.grids.write(self._loaded, self._batches, folder, step)

    def save(self, folder: Path) -> None:
        self._loaded.save(folder)


def load_diffusion_task(
    settings: Settings, examples: list[Example], notes: Sequence[str] = (), revision: str | None = None
) -> DiffusionTask:
    """Plan a run, fill the cache and load what it trains. The frozen encoders come and go before the denoiser does."""
    precision = choose_precision(devices.device(settings.device), settings.dtype)
    workload = diffusion_workload(settings, examples, revision)
    pipeline, images = workload.pipeline, workload.images
    cuts = pipeline.describe_cuts((each.caption for each in examples), "captions")
    loader = loader_for(settings, pipeline, precision.device, precision.dtype)
    batches = Batches(Encodings(loader, settings.cache_dir), trained_encoders(settings, pipeline))
    grids = SampleGridWriter(settings, pipeline, images) if settings.sample_count else None
    plan = fit(make_plan(planner_here(workload, settings, precision.device), settings))
    # So that nobody learns of a missing file after hours of work. The result of a full run is a whole pipeline.
    for name in filter(pipeline.has_weights, pipeline.components) if settings.method == "full" else pipeline.models:
        if not (settings.from_scratch and name == pipeline.denoiser):
            pipeline.weight_files(name)
    with plan.explaining_out_of_memory():
        with precision.computing():
            batches.prepare(images.rows, grids.texts if grids else ())
        loaded = load_for_training(settings, loader)
    if plan.checkpoints:
        loaded.checkpoint_activations()
    task = DiffusionTask(loaded, batches, images, precision)
    task.plan, task.seed, task.grids = plan, settings.seed, grids
    task.data_notes = [*images.notes, *notes, *cuts]
    task.notes += [f"{pipeline.title}: training the {' and the '.join(loaded.models)}"]
    task.notes += str(patch_diffusion(loaded.models)).splitlines()
    task.notes += [*describe_start(settings, pipeline.adapter, loaded.models), plan.verdict, *plan.notes]
    return task


def denoising_loss(
    loader: Loader, images: ImageSet, precision: Precision, batch_size: int, cache_dir: Path | None
) -> float | None:
    """The loss on the held-out `images`, at the fixed noise at which a run scores its own. None if it is not finite."""
    batches, name = Batches(Encodings(loader, cache_dir)), loader.pipeline.denoiser
    with precision.computing():
        batches.prepare(images.held_out)
    with loader.borrowed(name) as model:
        return held_out_loss(DiffusionTask(LoadedModels(loader, {name: model}), batches, images, precision), batch_size)
