"""A model's vision tower as a second GGUF file, which llama.cpp calls its projector or "mmproj"."""

from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText

from tinsmith.errors import UsageError
from tinsmith.export.gguf_file import GgufFile, NoGgufError
from tinsmith.export.gguf_towers import tower_of
from tinsmith.export.merged import MergedWeights
from tinsmith.models import wrappers
from tinsmith.models.families.spec import Keys
from tinsmith.models.files.stored_weights import locate_keys
from tinsmith.models.opening import ModelFiles
from tinsmith.models.sight.processor import checked_resolution, open_image_processor
from tinsmith.models.sight.tower import tower_weights
from tinsmith.models.streaming import empty_model

# llama.cpp convolves, adds or transposes these, where it multiplies by the rest.
_WIDE = ("v.patch_embd.", "v.position_embd.", "mm.input_projection.")


class Projector:
    """Raises NoGgufError if the model can have none. `resolution` is that of `Processor`."""

    def __init__(self, files: ModelFiles, kind: str, resolution: int | None) -> None:
        self.tower = tower_of(files.config)
        self._files, self._kind = files, kind if kind in ("f32", "bf16") else "f16"
        try:
            self._images = open_image_processor(files)
        except UsageError as error:
            raise NoGgufError(str(error)) from None
        self._model = empty_model(AutoModelForImageTextToText, files.config, torch.float32)
        self._expected = {name: each for name, each in self._model.state_dict().items() if wrappers.is_of_sight(name)}
        shapes = files.stored_weights().shapes
        stored = {name: shapes[key] for key, name in locate_keys(self._model, sorted(shapes)).items()}
        if lost := [name for name, like in self._expected.items() if stored.get(name) != like.shape]:
            raise NoGgufError(f"its files lack {len(lost)} of its tower's tensors, such as {lost[0]}")
        self.tokens = self.tower.tokens and self.tower.tokens(self._images, checked_resolution(resolution) ** 2)

    def size(self) -> int:
        """At most, in bytes."""
        return sum(each.nbytes for each in self._expected.values())

    def write(self, path: Path, name: str, weights: MergedWeights) -> None:
        """`weights` have the tower if an adapter has changed it."""
        files, config = self._files, self._files.config
        file = GgufFile(path, "clip", "mmproj", name, self._kind)
        file.add_settings({"has_vision_encoder": True, "projector_type": self.tower.projector_type, "use_gelu": True})
        file.add_settings({f"vision.{key}": value for key, value in self._settings().items()})
        for item in self._expected.items():
            for part, like in self.tower.arranged(config, *item).items():
                file.declare(part, like, is_wide=like.dim() == 1 or part.startswith(_WIDE))
        tensors = (
            weights.named_tensors(wrappers.is_of_sight) if files.holds_towers else tower_weights(files, self._model)
        )
        with file.filling():
            for source, tensor in tensors:
                for part, each in self.tower.arranged(config, source, tensor).items():
                    file.put(part, each, source)

    def _settings(self) -> Keys:
        config, images = self._files.config, self._images
        mean, deviation = (images.image_mean, images.image_std) if images.do_normalize else (0, 1)
        found: Keys = self.tower.settings(config, images) | {
            "patch_size": config.vision_config.patch_size,
            "projection_dim": config.get_text_config().hidden_size,
            "image_mean": torch.tensor(mean).double().expand(3).tolist(),
            "image_std": torch.tensor(deviation).double().expand(3).tolist(),
        }
        if self.tokens:
            area = (found["patch_size"] * (found.get("spatial_merge_size") or found["projector.scale_factor"])) ** 2
            found |= {"image_min_pixels": self.tokens[0] * area, "image_max_pixels": self.tokens[1] * area}
        return found
