"""The task of a diffusion model: given a caption, find the way from a noisy image to the clean one."""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from tinsmith import devices
from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.data.captions import PLACEHOLDER, describe_lost_trigger
from tinsmith.diffusion.data.dataset import ImageSet, Row
from tinsmith.diffusion.data.encodings import EncodeRequest, Encodings
from tinsmith.diffusion.data.folder import Example
from tinsmith.diffusion.families.base import Pipeline
from tinsmith.diffusion.model import Inputs, LoadedModels, Texts, load_for_training, loader_for, trained_encoders
from tinsmith.diffusion.passes import replay_blocks
from tinsmith.diffusion.patching import patch_diffusion
from tinsmith.diffusion.sampling import Sampler, decode_images
from tinsmith.diffusion.schedules import NoisedLatents
from tinsmith.diffusion.text import Tokenizers, concatenate
from tinsmith.diffusion.workload import diffusion_workload
from tinsmith.errors import Phrase
from tinsmith.messages import note
from tinsmith.models.loading import keep_activations
from tinsmith.planning.plan import fit, make_plan
from tinsmith.planning.planner import planner_here
from tinsmith.planning.streaming import for_inference
from tinsmith.precision import Precision, choose_precision
from tinsmith.runs.adapters import describe_start
from tinsmith.runs.folder import RunFolder
from tinsmith.runs.settings import Settings
from tinsmith.training.loop import held_out_loss
from tinsmith.training.task import Batch, Task

# A held-out image is scored at this many levels of noise, evenly spread over those that training samples.
LEVELS = 8
_DROPOUT_STREAM = 2  # ends a row's seeds, so that dropping captions leaves its noise as it is
_REMEMBERED_CAPTIONS = 1024


class _Shown(NamedTuple):
    row: Row
    noised: NoisedLatents
    caption: str


class Batches:
    """Turns rows into what a denoiser is shown. The noise is sampled on the host, so every device gets the same."""

    def __init__(
        self,
        encodings: Encodings,
        trained_encoders: Sequence[str] = (),
        caption_dropout: float = 0.0,
        *,
        one_window: bool = False,
    ) -> None:
        """The `trained_encoders` run in each pass, so nothing of theirs is cached."""
        self._encodings, self._encoders, self._dropout = encodings, encodings.pipeline.encoders, caption_dropout
        self._frozen = [name for name in self._encoders if name not in trained_encoders]
        self._add_noise = encodings.pipeline.noise_adder()
        self.tokenizers = Tokenizers(self._encoders, one_window=one_window)
        self._tokens = functools.lru_cache(_REMEMBERED_CAPTIONS)(self.tokenizers.tokenize)
        self._masks: dict[Row, torch.Tensor] = {}

    def prepare(self, rows: Sequence[Row], prompts: Sequence[str] = ()) -> None:
        """Fill the cache for the rows, and for the prompts of sample grids. Their masks stay in memory."""
        if masked := [row for row in rows if row.example.mask]:
            shape_of = self._encodings.pipeline.geometry().latent_shape
            self._masks |= {
                row: torch.from_numpy(row.loss_weights(shape_of(*row.crop.bucket)[:0:-1])) for row in masked
            }
        texts = [*prompts, ""] if self._dropout else prompts
        prompted = (request for each in texts for request in self._embeddings(each, "a prompt").values())
        self._encodings.prepare([*(request for row in rows for request in self._requests(row)), *prompted])

    def fingerprint(self, rows: Sequence[Row]) -> str:
        """Of the images, captions, masks and frozen encoders. Checkpoints keep it, so it must never change."""
        keys = {row: [request.key for request in self._requests(row)] for row in set(rows)}
        described = [
            (row.example.caption, keys[row] + ([mask.digest] if (mask := row.example.mask) else [])) for row in rows
        ]
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def for_training(self, rows: Sequence[tuple[Row, int]], seed: int, step: int) -> list[Inputs]:
        """One for each size of image and length of text among the rows, which come with their numbers."""
        shown = []
        for row, number in rows:
            is_dropped = np.random.default_rng([seed, step, number, _DROPOUT_STREAM]).random() < self._dropout
            shown.append(
                _Shown(row, self._noised(row, [seed, step, number]), "" if is_dropped else row.example.caption)
            )
        return self._inputs(shown)

    def for_scoring(self, rows: Sequence[tuple[Row, int]]) -> list[Inputs]:
        """Likewise, with their levels. The noise follows from the image, so all models and runs are scored alike."""
        noised = [(row, self._noised(row, [int(row.example.digest, 16), n], (n + 0.5) / LEVELS)) for row, n in rows]
        return self._inputs([_Shown(row, each, row.example.caption) for row, each in noised])

    def texts(self, caption: str, owner: object = "a prompt") -> Texts:
        cached = {name: self._encodings.read(request) for name, request in self._embeddings(caption, owner).items()}
        return self._tokens(caption) | cached

    def _embeddings(self, caption: str, owner: object) -> dict[str, EncodeRequest]:
        return {name: self._encodings.embedding(name, self._tokens(caption)[name], owner) for name in self._frozen}

    def _requests(self, row: Row) -> Iterator[EncodeRequest]:
        yield self._encodings.latents(row)
        yield from self._embeddings(row.example.caption, row.example.path).values()

    def _noised(self, row: Row, seeds: list[int], quantile: float | None = None) -> NoisedLatents:
        entry, generator = self._encodings.read(self._encodings.latents(row)), np.random.default_rng(seeds)
        quantile = generator.random() if quantile is None else quantile
        spread, noise = torch.from_numpy(generator.standard_normal((2, *entry["mean"].shape), dtype=np.float32))
        return self._add_noise(entry["mean"] + entry["deviation"] * spread, noise, quantile)

    def _inputs(self, shown: Sequence[_Shown]) -> list[Inputs]:
        """No text is padded to another's length, so a row's loss does not depend on the rest of its batch."""
        by_shape: dict[object, list[_Shown]] = {}
        for each in shown:
            lengths = (tokens["input_ids"].shape[1] for tokens in self._tokens(each.caption).values())
            by_shape.setdefault((each.row.crop.bucket, *lengths), []).append(each)
        return [self._stacked(*zip(*alike, strict=True)) for alike in by_shape.values()]

    def _stacked(self, rows: Sequence[Row], noised: Sequence[NoisedLatents], captions: Sequence[str]) -> Inputs:
        texts = [self.texts(caption, row.example.path) for row, caption in zip(rows, captions, strict=True)]
        masks = None
        if any(row.example.mask for row in rows):
            whole = torch.ones_like(noised[0].target[0])
            masks = torch.stack([self._masks[row] if row.example.mask else whole for row in rows])[:, None]
        return Inputs(
            noisy=torch.stack([each.noisy for each in noised]),
            timesteps=torch.tensor([each.timestep for each in noised], dtype=torch.float32),
            crops=torch.tensor([row.crop.conditioning for row in rows], dtype=torch.float32),
            texts={name: concatenate([each[name] for each in texts]) for name in self._encoders},
            targets=torch.stack([each.target for each in noised]),
            masks=masks,
        )


class SampleGridWriter:
    """The same prompts and seeds each time, so that only what the model has learnt differs between the grids."""

    def __init__(self, settings: Settings, pipeline: Pipeline, images: ImageSet) -> None:
        given = list(settings.sample_prompt or ())
        if settings.trigger is not None:
            given = [each.replace(PLACEHOLDER, settings.trigger.strip()) for each in given]
        prompts = given or dict.fromkeys(row.example.caption for row in images.subject)
        self._prompts = list(islice(cycle(prompts), max(settings.sample_count, len(given))))
        self.every = settings.sample_every
        guidance = pipeline.guidance(None, None)
        self._sampler = Sampler(pipeline, (images.resolution, None), settings.sample_steps, guidance)
        self.texts = self._sampler.texts(self._prompts)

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
        loaded.save_named(RunFolder(folder), path)


class DiffusionTask(Task):
    """A training row is an image. A held-out row is an image at one of the levels of noise."""

    seed = 0
    grids: SampleGridWriter | None = None

    def __init__(self, loaded: LoadedModels, batches: Batches, images: ImageSet, precision: Precision) -> None:
        self.model, self.precision, self.notes = loaded.models, precision, []
        self.fingerprint = batches.fingerprint([*images.epoch, *images.held_out])
        sizes = sorted({row.crop.bucket for row in images.train})
        self.row_groups = tuple(sizes.index(row.crop.bucket) for row in images.epoch)
        self._loaded, self._batches, self._images = loaded, batches, images

    def row_count(self, *, held_out: bool = False) -> int:
        return LEVELS * len(self._images.held_out) if held_out else len(self._images.epoch)

    def describe_rows(self, rows: Sequence[int]) -> str:
        return "; ".join(str(self._images.epoch[row].example.path) for row in rows)

    def batch(self, rows: Sequence[int], *, step: int = 0, held_out: bool = False) -> Batch:
        if held_out:
            inputs = self._batches.for_scoring([(self._images.held_out[n // LEVELS], n % LEVELS) for n in rows])
        else:
            inputs = self._batches.for_training([(self._images.epoch[n], n) for n in rows], self.seed, step)
        positions, loss_of = sum(each.noisy[:, 0].numel() for each in inputs), self._loaded.summed_loss
        return Batch(lambda: torch.stack([loss_of(each) for each in inputs]).sum(), len(rows), positions)

    def write_samples(self, folder: Path, step: int, *, last: bool) -> None:
        if self.grids is not None and (last or step == 0 or (self.grids.every > 0 and step % self.grids.every == 0)):
            with self.precision.computing():
                self.grids.write(self._loaded, self._batches, folder, step)

    def save(self, folder: Path) -> None:
        self._loaded.save(folder)

    def save_beside_final(self, folder: Path) -> None:
        self._loaded.save_named(RunFolder(folder))


def load_diffusion_task(
    settings: Settings, examples: list[Example], notes: Sequence[str] = (), revision: str | None = None
) -> DiffusionTask:
    """Plan a run, fill the cache and load what it trains. The frozen encoders come and go before the denoiser does."""
    precision = choose_precision(devices.device(settings.device), settings.dtype)
    workload = diffusion_workload(settings, examples, revision)
    pipeline, images = workload.pipeline, workload.images
    loader = loader_for(settings, pipeline, precision.device, precision.dtype)
    if settings.stream_weights != "off":
        loader = replace(loader, encoder_streaming=for_inference("auto", precision.device, settings.memory_bytes()))
    encodings, encoders = Encodings(loader, settings.cache_dir), trained_encoders(settings, pipeline)
    batches = Batches(encodings, encoders, settings.caption_dropout, one_window=settings.plain_images)
    grids = SampleGridWriter(settings, pipeline, images) if settings.sample_count else None
    cuts = batches.tokenizers.describe_cuts((each.caption for each in examples), "captions")
    cuts += batches.tokenizers.describe_cuts(settings.sample_prompt or (), "sample prompts")
    plan = fit(make_plan(planner_here(workload, settings, precision.device), settings))
    # So that nobody learns of a missing file after hours of work. The result of a full run is a whole pipeline.
    for name in filter(pipeline.has_weights, pipeline.components) if settings.method == "full" else pipeline.models:
        if not (settings.from_scratch and name == pipeline.denoiser):
            pipeline.weight_files(name)
    with plan.explaining_out_of_memory():
        with precision.computing():
            batches.prepare(images.rows, grids.texts if grids else ())
        loaded = load_for_training(settings, replace(loader, streaming=plan.choice.stream.request))
    if plan.choice.checkpoints:
        loaded.checkpoint_activations()
        keep_activations(loaded.blocks, plan.choice.kept_layers)
    if plan.choice.replays:
        replay_blocks(loaded.blocks)
    task = DiffusionTask(loaded, batches, images, precision)
    task.plan, task.seed, task.grids = plan, settings.seed, grids
    if settings.text_encoder_lr is not None:
        parameters = (each for name in encoders for each in loaded.models[name].parameters())
        task.rate_scales = dict.fromkeys(parameters, settings.text_encoder_lr / settings.lr)
    if settings.steps and (shown := settings.steps * settings.batch_size * settings.grad_accum) < len(images.train):
        unseen = Phrase("the run shows at most {:,} of the {:,} images; {epochs:1} shows all", shown, len(images.train))
        task.notes.append(str(unseen))
    lost = describe_lost_trigger((each.caption for each in examples), loader.pipeline.trigger)
    task.data_notes = [*images.notes, *notes, *cuts, *lost]
    task.notes += [f"{pipeline.title}: training the {' and the '.join(loaded.models)}", pipeline.describe_target()]
    task.notes += str(patch_diffusion(loaded.models)).splitlines()
    task.notes += [*describe_start(settings, pipeline.adapter, loaded.models), plan.verdict, *plan.notes]
    return task


def denoising_loss(
    loader: Loader, images: ImageSet, precision: Precision, batch_size: int, cache_dir: Path | None
) -> float | None:
    """The loss on the held-out `images`, at the fixed noise at which a run scores its own. None if it is not finite."""
    batches, name = Batches(Encodings(loader, cache_dir)), loader.pipeline.denoiser
    if loader.pipeline.adapters:
        for line in describe_lost_trigger((row.example.caption for row in images.held_out), loader.pipeline.trigger):
            note(line)
    with precision.computing():
        batches.prepare(images.held_out)
    with loader.borrowed(name) as model:
        return held_out_loss(DiffusionTask(LoadedModels(loader, {name: model}), batches, images, precision), batch_size)
