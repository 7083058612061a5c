"""A model's own processor, for pictures alone. Its parts for videos and sound, which need more, are not loaded."""

import copy
import functools
import inspect
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import transformers
from PIL import Image
from transformers.utils.import_utils import is_torchvision_available

from tinsmith.errors import Phrase, UsageError, missing_extra
from tinsmith.models import wrappers
from tinsmith.models.opening import ModelFiles, explaining_failures
from tinsmith.models.sight import PROCESSOR_FILES

# Qwen's processor would make 12,000 tokens of a phone's photo.
DEFAULT_RESOLUTION = 1024
_RESOLUTIONS = range(32, 8193)

Size = tuple[int, int]


class Footprint(NamedTuple):
    """What a picture's placeholder becomes. Its stretch runs from the first slot for its features to the last."""

    before: str  # the text before that stretch
    length: int  # in tokens
    after: str
    pixel_values: int  # how many the tower reads


class Processor:
    """A picture of more than `resolution` squared pixels is first scaled down, if that saves this model tokens."""

    def __init__(self, files: ModelFiles, resolution: int | None = None) -> None:
        self.side = checked_resolution(resolution)
        _check_sight(files)
        images = open_image_processor(files)
        with _naming_torchvision(files.repository.name), explaining_failures(files.repository.name):
            self._own, options = _open(files, images)
            paths = filter(None, map(files.repository.fetch_optional, PROCESSOR_FILES))
            self.files = {path.name: path.read_text(encoding="utf-8") for path in paths}  # which an adapter keeps
        self.chat_template: Any = self._own.chat_template
        self.placeholder = str(self._own.image_token)  # which a template writes
        self.slot_id = int(files.config.image_token_id)  # where the tower's features go
        self.slot = str(files.tokenizer.convert_ids_to_tokens(self.slot_id))
        self.identity = repr(
            (type(images).__name__, images.to_json_string(), options, transformers.__version__, self.side)
        )
        self._footprint = functools.cache(self._measured)

    def scaled(self, size: Size) -> Size:
        factor = self.side / math.sqrt(size[0] * size[1])
        if factor >= 1 or not self._grows:
            return size
        return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)

    def footprint(self, size: Size) -> Footprint:
        return self._footprint(self.scaled(size))

    def inputs(self, image: Image.Image, before: str = "", after: str = "") -> dict[str, Any]:
        """The whole model's, for this picture between two texts."""
        return self._inputs(image.resize(self.scaled(image.size), Image.Resampling.BICUBIC), before, after)

    def _inputs(self, image: Image.Image, before: str = "", after: str = "") -> dict[str, Any]:
        text = before + self.placeholder + after
        return dict(self._own(images=[[image]], text=[text], add_special_tokens=False, return_tensors="pt"))

    def _measured(self, size: Size) -> Footprint:
        inputs = self._inputs(Image.new("RGB", size, "white"))
        tokens = inputs["input_ids"][0].tolist()
        start, end = tokens.index(self.slot_id), len(tokens) - tokens[::-1].index(self.slot_id)
        decode = functools.partial(self._own.tokenizer.decode, clean_up_tokenization_spaces=False)
        return Footprint(decode(tokens[:start]), end - start, decode(tokens[end:]), inputs["pixel_values"].numel())

    @functools.cached_property
    def _grows(self) -> bool:
        """Most processors bring every picture to a size of their own, and are best given all its pixels."""
        usual, larger = (self._footprint((side, side)) for side in (self.side, self.side * 5 // 4 + _RESOLUTIONS[0]))
        return larger.length > usual.length


def checked_resolution(resolution: int | None) -> int:
    side = DEFAULT_RESOLUTION if resolution is None else resolution
    if side not in _RESOLUTIONS:
        raise UsageError(Phrase("{resolution} must be from {} to {}", _RESOLUTIONS[0], _RESOLUTIONS[-1]))
    return side


def _check_sight(files: ModelFiles) -> None:
    name, remedy = files.repository.name, Phrase("give {model} one such as Qwen3.5, Qwen3-VL, Gemma 3 or Gemma 4")
    if not wrappers.has_sight(files.config) or files.published.text_type is not None:
        is_known = getattr(files.config, "vision_config", None) is None or files.published.text_type is not None
        lack = "has no vision tower" if is_known else f"is a {files.config.model_type}, whose tower Tinsmith cannot run"
        raise UsageError(f"there is a picture, but {name} {lack}", remedy)


def open_image_processor(files: ModelFiles) -> Any:
    name, hub = files.repository.name, files.repository.options
    if not any(map(files.repository.fetch_optional, PROCESSOR_FILES)):
        cause = f"{name} has no {PROCESSOR_FILES[0]}, which pictures need"
        raise UsageError(cause, "save its processor into the same folder")
    with _naming_torchvision(name), explaining_failures(name):
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False, **hub)


@contextmanager
def _naming_torchvision(name: str) -> Iterator[None]:
    """Which processors can do without it depends on the version of transformers."""
    try:
        yield
    except UsageError as error:
        if (
            not is_torchvision_available()
            and "torchvision" in "".join(traceback.format_exception(error, limit=0)).lower()
        ):
            raise missing_extra(f"the processor of {name}", "torchvision", "pictures") from None
        raise


def _open(files: ModelFiles, images: Any) -> tuple[Any, dict[str, Any]]:
    """The processor, and its own options."""
    name, hub = files.repository.name, files.repository.options
    kind: Any = transformers.PROCESSOR_MAPPING[type(files.config)]
    parts: dict[str, Any] = dict.fromkeys(kind.get_attributes())
    parts["image_processor"] = images
    parts["tokenizer"] = copy.deepcopy(files.tokenizer)  # some processors add tokens
    saved, known = kind.get_processor_dict(name, **hub)[0], inspect.signature(kind.__init__).parameters
    options = {key: each for key, each in saved.items() if key in known and key not in parts}
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(**parts, **options), options
