"""The denoising loss on a folder of images, at the fixed noise at which a run scores its held-out ones."""

from pathlib import Path

from tinsmith.data.images.dataset import ImageSet
from tinsmith.data.images.encodings import Encodings
from tinsmith.data.images.entries import EntryCache
from tinsmith.integrations.diffusion.components import Loader
from tinsmith.training.diffusion.batches import Batches
from tinsmith.training.diffusion.model import Held
from tinsmith.training.diffusion.task import DiffusionTask
from tinsmith.training.loop import held_out_loss
from tinsmith.training.notes import note
from tinsmith.training.precision import Precision


def denoising_loss(
    loader: Loader, images: ImageSet, precision: Precision, batch_size: int, cache_dir: Path | None
) -> float | None:
    """Of the held-out `images`. None if it is not finite."""
    batches = Batches(Encodings(loader, EntryCache(cache_dir), note), held_encoders=())
    with precision.computing():
        batches.prepare(images.held_out)
    name = loader.pipeline.family.denoiser
    with loader.borrowed(name) as model:
        return held_out_loss(DiffusionTask(Held(loader, {name: model}), batches, images, precision), batch_size)
