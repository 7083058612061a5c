"""Sample grids: the same prompts and seeds each time, so that only what the model has learnt differs between them."""

from itertools import cycle, islice
from pathlib import Path

from tinsmith.diffusion.batches import Batches
from tinsmith.diffusion.data.dataset import ImageSet
from tinsmith.diffusion.model import Held
from tinsmith.diffusion.pipeline import Pipeline
from tinsmith.diffusion.sampling import Painter, grid_of, pictures_of
from tinsmith.diffusion.text import Embedding
from tinsmith.messages import note
from tinsmith.runs.folder import RunFolder
from tinsmith.runs.settings import Settings


class Grids:
    def __init__(self, settings: Settings, pipeline: Pipeline, images: ImageSet) -> None:
        captions = dict.fromkeys(row.example.caption for row in images.train)
        prompts = captions if settings.sample_prompt is None else [settings.sample_prompt]
        self._prompts, self._every = list(islice(cycle(prompts), settings.sample_count)), settings.sample_every
        self._size = (images.resolution, images.resolution)
        self._painter = Painter(pipeline, self._size, settings.sample_steps)
        self.texts = self._painter.texts(self._prompts)

    def is_due(self, step: int) -> bool:
        return step == 0 or (self._every > 0 and step % self._every == 0)

    def draw(self, held: Held, batches: Batches, folder: Path, step: int) -> None:
        """Its pictures are those of `tinsmith generate` with the seeds 0, 1 and so on."""

        def embedding_of(prompt: str) -> Embedding:
            return held.embedding(batches.texts(prompt, "a prompt"))

        path = folder / "samples" / f"step-{step:06d}.png"
        note(f"drawing {path}")
        held.models.eval()
        samples = [
            self._painter.denoise(held.denoiser, embedding_of, prompt, seed)
            for seed, prompt in enumerate(self._prompts)
        ]
        pictures = list(pictures_of(held.loader, samples))
        if any(picture is None for picture in pictures):
            note("warning: some of its pictures are not finite, and are left black")
        RunFolder(folder).write_file(path, lambda partial: grid_of(pictures, self._size).save(partial, "PNG"))
