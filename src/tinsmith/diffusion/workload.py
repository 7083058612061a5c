"""A diffusion model's run, as the planner sees it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from tinsmith.diffusion.data.captions import PLACEHOLDER
from tinsmith.diffusion.data.dataset import ImageSet, crop_examples, split
from tinsmith.diffusion.data.folder import Example
from tinsmith.diffusion.families.base import Pipeline
from tinsmith.diffusion.latents import Geometry
from tinsmith.diffusion.model import Inputs, LoadedModels, Texts, load_for_training, loader_for, trained_encoders
from tinsmith.diffusion.passes import REPLAYED_SHARE
from tinsmith.diffusion.pipeline import open_pipeline
from tinsmith.diffusion.text import Tokenizers
from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.planning.planner import Changes, MetaStep
from tinsmith.runs.adapters import check_continuation
from tinsmith.runs.settings import NO_FP16, Settings

_SMALLER_RESOLUTIONS = (1024, 768, 512, 384, 256)
_CROP_VALUES = 6
_MOST_FACTOR = 32


@dataclass(frozen=True)
class DiffusionWorkload:
    pipeline: Pipeline
    geometry: Geometry
    images: ImageSet
    row_count: int | None = None  # of the fullest bucket
    tokens: Mapping[str, int] = field(default_factory=dict)  # of the longest caption, by encoder
    can_checkpoint = True
    can_shard = splits = False
    length = 0

    def meta_step(self, settings: Settings, dtype: torch.dtype, rows: int, checkpoints: bool) -> MetaStep:
        loaded = load_for_training(settings, loader_for(settings, self.pipeline, torch.device("meta"), dtype))
        loaded.models.train()
        if checkpoints:
            loaded.checkpoint_activations()
        inputs = self.empty_inputs(loaded, *self._shape(settings, rows))
        share = REPLAYED_SHARE * (len(inputs.noisy) == 1)
        step = MetaStep(loaded.models, lambda: loaded.summed_loss(inputs), 0, loaded.blocks, loaded.denoiser)
        return replace(step, replayed_share=share, has_graphs=False, convolves=True)

    def empty_inputs(self, loaded: LoadedModels, rows: int, side: int) -> Inputs:
        """A batch of square images on the models' device, with no values in it."""
        latents = torch.empty(rows, *self.geometry.latent_shape(side, side), device=loaded.loader.device)
        texts: Texts = {}
        for name, encoder in self.pipeline.encoders.items():
            length = self.tokens.get(name, encoder.max_length())
            if name in loaded.models:
                texts[name] = {key: latents.new_empty(rows, length).long() for key in encoder.inputs}
            else:
                shapes = {
                    key: (length, each[-1]) if key == "states" else each for key, each in encoder.shapes().items()
                }
                texts[name] = {key: latents.new_empty(rows, *shape) for key, shape in shapes.items()}
        return Inputs(latents, latents.new_empty(rows), latents.new_empty(rows, _CROP_VALUES), texts, latents)

    def describe_batch(self, settings: Settings) -> str:
        return "batches of {0:,} at {1} x {1} pixels".format(*self._shape(settings, settings.batch_size))

    def smaller_rows(self) -> Iterator[Changes]:
        return ({"resolution": side} for side in _SMALLER_RESOLUTIONS if side < self.images.resolution)

    def _shape(self, settings: Settings, rows: int) -> tuple[int, int]:
        """No bucket has more pixels than the square one."""
        return min(rows, self.row_count or rows), settings.resolution or self.images.resolution


def diffusion_workload(settings: Settings, examples: list[Example], revision: str | None = None) -> DiffusionWorkload:
    """Describe a run from its pipeline's small files alone. Without examples, every batch is taken to be full."""
    pipeline = open_pipeline(settings.model, revision=revision, prediction=settings.prediction)
    _check_options(settings, pipeline)
    geometry = pipeline.geometry()
    resolution, _ = geometry.checked(settings.resolution)
    rows = crop_examples(examples, resolution, geometry.multiple)
    images = split(rows, resolution, settings.held_out_images) if rows else ImageSet(resolution, [], [])
    fullest = max(Counter(row.crop.bucket for row in images.epoch).values(), default=None)
    tokenizers = Tokenizers(pipeline.encoders, one_window=settings.plain_images)
    tokens = tokenizers.most_tokens({each.caption for each in examples})
    return DiffusionWorkload(pipeline, geometry, images, fullest, tokens)


def _check_options(settings: Settings, pipeline: Pipeline) -> None:
    if settings.seq_len is not None:
        raise UsageError(Phrase("{seq_len} is for language models"), Phrase("the size of an image is {resolution}"))
    if settings.parallel == "fsdp":
        raise UsageError(Phrase("{parallel:fsdp} is for language models"), Phrase("give {parallel:ddp}"))
    if (settings.factor or 0) > _MOST_FACTOR:
        remedy = Phrase("give {} or less", Setting("factor", _MOST_FACTOR))
        raise UsageError("LyCORIS would split this model's layers in another way", remedy)
    if settings.from_scratch and (settings.method != "full" or pipeline.adapter):
        cause = Phrase("{from_scratch} trains a pipeline's whole denoiser, with no adapter")
        raise UsageError(cause, Phrase("give {method:full}"))
    if settings.text_encoder_dtype == "fp16" and trained_encoders(settings, pipeline):
        raise UsageError(Phrase("{text_encoder_dtype}: {}", NO_FP16))
    if settings.text_encoder_lr is not None and not trained_encoders(settings, pipeline):
        raise UsageError(Phrase("{text_encoder_lr} has no meaning, as this run trains no text encoder"), "leave it out")
    if settings.train_text_encoder and not any(each.target_layers for each in pipeline.encoders.values()):
        cause = Phrase("{train_text_encoder} is for CLIP, and {} has only a language model", pipeline.title)
        raise UsageError(cause, "leave it out")
    if settings.trigger is None and not settings.plain_images and PLACEHOLDER in "".join(settings.sample_prompt or ()):
        raise UsageError(Phrase("a {sample_prompt} has {}", PLACEHOLDER), Phrase("give {trigger}"))
    if pipeline.adapter is not None and settings.method != "full":
        check_continuation(settings, pipeline.adapter)
