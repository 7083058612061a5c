"""The denoising loss on a folder of images, at the fixed noise at which a run scores its held-out ones."""

from pathlib import Path

from tinsmith.diffusion.batches import Batches
from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.data.dataset import ImageSet
from tinsmith.diffusion.data.encodings import Encodings
from tinsmith.diffusion.data.entries import EntryCache
from tinsmith.diffusion.model import Held
from tinsmith.diffusion.task import DiffusionTask
from tinsmith.messages import note
from tinsmith.precision import Precision
from tinsmith.training.loop import held_out_loss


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
