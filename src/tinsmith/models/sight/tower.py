"""A model's vision tower by itself. The whole model's own code runs, and is stopped as it calls its text model."""

import copy
import gc
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights  # type: ignore[import-untyped]
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten
from transformers import AutoModelForImageTextToText

from tinsmith import devices
from tinsmith.errors import Phrase, UsageError
from tinsmith.models import wrappers
from tinsmith.models.files.stored_weights import conversions, locate_keys
from tinsmith.models.opening import ModelFiles
from tinsmith.models.patching import probing
from tinsmith.models.sight import FIRST_PICTURE
from tinsmith.models.sight.inputs import Features, lay_out, showing
from tinsmith.models.sight.processor import Processor
from tinsmith.models.streaming import assign, check_complete, empty_model

_BEYOND_ROUNDING = 0.02  # of the largest feature, in bf16
_WIDE = 4  # bytes
_HELD_STATES, _HELD_SCORES = 16, 3  # at most, by a layer at once: of the hidden width, and of each pair of patches


class _StoppedError(Exception):
    """Holds the keywords of the text model's call."""


class Tower:
    """It holds no weights, but within `loaded`. Features are in `dtype`."""

    def __init__(self, files: ModelFiles, processor: Processor, device: torch.device, dtype: torch.dtype) -> None:
        if files.adapter is not None and files.holds_towers:
            cause = f"the adapter {files.location} changes the model's towers, which are read from its base"
            raise UsageError(cause, Phrase("merge it with `tinsmith export`, and give {model} the result"))
        self._files, self._processor, self._device, self._dtype = files, processor, device, dtype
        # Towers overflow fp16, and most CPUs are slow in bf16.
        self._own_dtype = torch.float32 if device.type == "cpu" or dtype == torch.float16 else dtype
        self._model: Any = None
        self._is_probed = False

    def needs(self, pixel_values: int) -> int:
        """The most bytes that it takes for a picture of so many values, if attention keeps all its scores."""
        weights = sum(each.nbytes for name, each in self._empty().state_dict().items() if wrappers.is_of_sight(name))
        config = self._files.config.vision_config

        def setting(*names: str) -> int:
            return next((value for name in names if isinstance(value := getattr(config, name, None), int)), 1)

        patch = setting("patch_size")
        patches = pixel_values // (3 * patch**2 * setting("temporal_patch_size"))
        keys = min(patches, (setting("image_size") // patch) ** 2 or patches)  # tiles do not see each other
        scores = _HELD_SCORES * setting("num_attention_heads", "num_heads") * keys
        return weights + _WIDE * (2 * pixel_values + patches * (_HELD_STATES * setting("hidden_size") + scores))

    def identity(self) -> str:
        """Of all that decides a picture's features. A model whose text part alone was trained has its base's."""
        files, digest = self._files, hashlib.sha256()
        config = {key: each for key, each in files.config.to_dict().items() if key not in ("_name_or_path", "dtype")}
        del config["text_config"]
        digest.update(repr((config, self._processor.identity, self._device.type, self._dtype)).encode())
        for _, value in tower_weights(files, self._empty()):
            digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @contextmanager
    def loaded(self) -> Iterator[None]:
        try:
            with torch.random.fork_rng(devices=[]):
                self._model = self._load()
            yield
        finally:
            self._model = None
            gc.collect()
            devices.release_cache(self._device)

    @torch.no_grad()
    def features(self, image: Image.Image) -> Features:
        """On the CPU."""
        inputs = self._processor.inputs(image)
        handed, tokens = self._handed(inputs), inputs["input_ids"][0]
        is_slot = tokens == self._processor.slot_id
        first, last = is_slot.nonzero()[[0, -1], 0].tolist()
        own, axes = slice(first, last + 1), handed.get("position_ids")
        positions = handed["position_ids"][-3:, 0, own].cpu() if _has_axes(axes) else tokens[None, own][:0]
        deeper = (each.cpu() for each in handed.get("deepstack_visual_embeds") or ())
        values = torch.stack((handed["inputs_embeds"][0].cpu()[is_slot], *deeper)).to(self._dtype)
        features = Features(tokens[own], is_slot[own], values, positions - positions[:, :1])
        if not values.isfinite().all():
            raise UsageError("the vision tower's output is not finite", Phrase("try {dtype:fp32}, or another {model}"))
        if len(features.tokens) != self._processor.footprint(image.size).length:
            raise self._unlike("the number of its tokens")
        if not self._is_probed:
            self._probe(image, features)
        return features

    def _probe(self, image: Image.Image, features: Features) -> None:
        """Amid some text, `showing` the features must hand the text model just what the whole model does."""
        inputs = self._processor.inputs(image, "So this", "is it")
        expected, tokens = self._handed(inputs), inputs["input_ids"].clone()
        start = int((tokens[0] == self._processor.slot_id).nonzero()[0])
        tokens[0, start : start + len(features.tokens)] = FIRST_PICTURE
        tokens, seen = lay_out(tokens, None, lambda _: features)
        with showing(self._model, seen and seen.to(self._device)) as keywords:
            found = self._handed({"input_ids": tokens, **keywords})
        if _has_axes(expected.get("position_ids")):
            found["position_ids"] = found["position_ids"][-len(expected["position_ids"]) :]
        for name, value in expected.items():
            wanted, own = (
                [each for each in tree_flatten(each)[0] if isinstance(each, Tensor)]
                for each in (value, found.get(name))
            )
            if name not in inputs.keys() - {"attention_mask"} and not (
                len(wanted) == len(own) and all(map(_agree, own, wanted))
            ):
                raise self._unlike(name)
        self._is_probed = True

    def _unlike(self, what: str) -> UsageError:
        cause = (
            f"{self._files.location} passes a picture to its text model in a way that Tinsmith does not know ({what})"
        )
        return UsageError(cause, Phrase("choose another {model}"))

    def _handed(self, inputs: dict[str, Any]) -> dict[str, Any]:
        def stop(_: nn.Module, __: object, given: dict[str, Any]) -> None:
            raise _StoppedError(given)

        tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor) and name != "attention_mask"}
        moved = {
            name: each.to(self._device, self._own_dtype if each.is_floating_point() else None)
            for name, each in tensors.items()
        }
        try:
            with self._model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
                self._model.base_model(**moved, use_cache=False)
        except _StoppedError as stopped:
            return dict(stopped.args[0])
        raise self._unlike("its text model is never called")

    def _empty(self) -> Any:
        return empty_model(AutoModelForImageTextToText, self._files.config, self._own_dtype)

    def _load(self) -> Any:
        """All other weights are zeros that take no memory."""
        files, device = self._files, self._device
        with init_empty_weights(include_buffers=False):
            model = AutoModelForImageTextToText.from_config(copy.deepcopy(files.config), dtype=self._own_dtype).eval()
        state = model.state_dict()
        lacking, misfits = set(filter(wrappers.is_of_sight, state)), []
        for name, value in tower_weights(files, model):
            lacking.discard(name)
            misfits += [name] * (value.shape != state[name].shape)
            assign(model, [name], value.to(device, state[name].dtype))
        check_complete(misfits, lacking, files.repository.name)
        zero = torch.zeros((), dtype=self._own_dtype, device=device)
        for name, each in list(model.named_parameters(remove_duplicate=False)):
            if each.is_meta:
                assign(model, [name], zero.expand(each.shape))
        for table in model.get_decoder().modules():
            if isinstance(table, nn.Embedding):
                vars(table)["forward"] = lambda ids, width=table.embedding_dim: zero.repeat(*ids.shape, width)
        return model.to(device)


def tower_weights(files: ModelFiles, model: Any) -> Iterator[tuple[str, Tensor]]:
    """The base's, under the names of `model`, which is the whole one."""
    stored = files.stored_weights()
    names = locate_keys(model, sorted(stored.shapes))
    yield from ((name, stored.read(key)) for key, name in names.items() if wrappers.is_of_sight(name))
    for conversion in conversions(model, stored.shapes):
        if wrappers.is_of_sight(conversion.name):
            yield from conversion.read(stored, model).items()


def _has_axes(positions: Any) -> bool:
    return positions is not None and positions.dim() == 3


def _agree(found: Tensor, expected: Tensor) -> bool:
    if expected.is_floating_point():
        return probing.close(found.float(), expected.float(), _BEYOND_ROUNDING)
    return torch.equal(found, expected)
