"""Reads a single-file checkpoint in place: each component is a view of its tensors, under diffusers' names.

Such a file has no configurations and no tokenizers, and may lack components. Those come from a pipeline, its origin.
"""

import base64
import io
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError

from tinsmith.diffusion.families import FAMILIES
from tinsmith.diffusion.families.base import Pipeline
from tinsmith.diffusion.layouts import DENOISER_PREFIXES, Part
from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import first_line, some_of
from tinsmith.models.files.folders import local_folder
from tinsmith.models.files.stored_tensor import StoredTensor, TensorFile, Tensors, transposed, unstacked

V_MARK, ZERO_SNR_MARK = "v_pred", "ztsnr"  # keys of empty tensors
SMALL_FILES = "tinsmith.pipeline"  # in the metadata of an export: its configurations and tokenizers, as a zip in base64
ORIGIN_SUFFIX = ".pipeline"
_EDM_MARKS = ("edm_mean", "edm_vpred.sigma_max")
_ADAPTER_WORDS = (".lora_", ".lokr_", ".hada_", ".lora.")
_SCALES = (".scale_weight", ".weight_scale")  # beside an fp8 weight
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_MOST_SMALL_BYTES = 1 << 28


class SingleFile:
    def __init__(self, path: Path) -> None:
        try:
            file = TensorFile(path)
        except (OSError, SafetensorError) as error:
            raise UsageError(f"cannot read {path} ({first_line(error)})", "restore it, or fetch it again") from None
        self.path, self.tensors, self.metadata = path, file.tensors(), file.metadata
        self.views: dict[str, Tensors] = {}  # of the components that it holds
        adapted = {key for key in self.tensors if any(word in key for word in _ADAPTER_WORDS)}
        if adapted and not any(key.endswith(".weight") for key in self.tensors.keys() - adapted):
            remedy = Phrase("give {model} a whole model, or the run or the checkpoint that the adapter came from")
            raise UsageError(f"{path} holds only an adapter", remedy)
        if any(mark in self.tensors for mark in _EDM_MARKS):
            cause = f"{path} was trained with EDM, for which Tinsmith knows no training target"
            raise UsageError(cause, Phrase("give {model} another checkpoint"))
        for key in [key for key in self.tensors if key.endswith(".model.text_projection.weight")]:
            (turned,) = unstacked(transposed([self.tensors[key]]))  # some programs save OpenCLIP's as a linear layer's
            self.tensors.setdefault(key.removesuffix(".weight"), turned)
        for key in [key for key in self.tensors if key.endswith((".query_norm.weight", ".key_norm.weight"))]:
            self.tensors.setdefault(f"{key.removesuffix('weight')}scale", self.tensors[key])  # as ComfyUI saves Flux's
        self.origin = self._find_origin()

    def scheduler_changes(self) -> dict[str, object]:
        """What the file says of its own target."""
        stated = {"v": "v_prediction", "epsilon": "epsilon"}.get(self.metadata.get("modelspec.prediction_type", ""))
        kind = "v_prediction" if V_MARK in self.tensors else stated
        changes: dict[str, object] = {"prediction_type": kind} if kind else {}
        if ZERO_SNR_MARK in self.tensors:
            changes |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
        return changes

    def find_components(self, pipeline: Pipeline) -> None:
        """Fills `views`. A component is there whole and in the shapes of the origin's, or not at all."""
        for name, layout in pipeline.layouts().items():
            parts = layout.parts(pipeline.empty_component(name, torch.float32))
            prefix = max(layout.prefixes, key=lambda prefix: sum(prefix + key in self.tensors for key in parts))
            wanted = {prefix + key: each for key, each in parts.items()}
            missing = wanted.keys() - self.tensors.keys()
            if name != pipeline.denoiser and len(missing) == len(wanted):
                continue
            self._refuse(name, "it lacks", missing)
            misfits = (key for key, each in wanted.items() if not _fits(self.tensors[key], each))
            self._refuse(name, "it has other shapes or a quantized form for", misfits)
            if name == pipeline.denoiser:  # as a model with more layers would pass for this one
                others = tuple(
                    each for own in pipeline.layouts().values() if own is not layout for each in own.prefixes
                )
                own = (key for key in self.tensors if key.startswith(prefix) and (prefix or not key.startswith(others)))
                matrices = (key for key in own if key.endswith(".weight") and len(self.tensors[key].shape) > 1)
                self._refuse(name, "that has no place for", set(matrices) - wanted.keys())
            self.views[name] = {own: view for key, each in wanted.items() for own, view in self._split(key, each)}

    def _refuse(self, component: str, fault: str, keys: Iterable[str]) -> None:
        if keys := sorted(keys):
            cause = f"the {component} in {self.path} is not like that of {self.origin}: {fault} {some_of(keys)}"
            folder = self.path.with_suffix(ORIGIN_SUFFIX)
            raise UsageError(cause, f"take a plain text-to-image checkpoint, or put its own pipeline in {folder}")

    def _split(self, key: str, parts: list[Part]) -> Iterable[tuple[str, StoredTensor]]:
        stem, start = key.removesuffix(".weight"), 0
        scale = next((self.tensors[stem + each] for each in _SCALES if stem + each in self.tensors), None)
        if scale is not None and scale.shape.numel() != 1:
            raise UsageError(f"{key} in {self.path} is quantized in blocks", "take the 16-bit or plain fp8 file")
        for part in parts:
            yield part.name, _view(self.tensors[key], part, start, scale)
            start += part.shape[0]

    def _find_origin(self) -> str:
        if beside := local_folder(self.path.with_suffix(ORIGIN_SUFFIX)):
            return str(beside)
        if SMALL_FILES in self.metadata:
            return self._unpack()
        bare = {key.removeprefix(DENOISER_PREFIXES[0]): each for key, each in self.tensors.items()}
        if origin := next(filter(None, (family.origin(bare) for family in FAMILIES.values())), None):
            return origin
        titles = ", ".join(family.title for family in FAMILIES.values())
        raise UsageError(f"{self.path} is no checkpoint of {titles}", Phrase("give {model} one, or a model's folder"))

    def _unpack(self) -> str:
        self._unpacked = tempfile.TemporaryDirectory(prefix="tinsmith-")  # which lasts as long as this object
        try:
            with zipfile.ZipFile(io.BytesIO(base64.b64decode(self.metadata[SMALL_FILES]))) as archive:
                if sum(each.file_size for each in archive.infolist()) > _MOST_SMALL_BYTES:
                    raise ValueError("they are too large")
                archive.extractall(self._unpacked.name)
        except (OSError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            cause = f"cannot unpack the configurations in {self.path} ({first_line(error)})"
            raise UsageError(cause, "restore it, or fetch it again") from None
        return self._unpacked.name


def packed(folder: Path) -> str:
    """The value of `SMALL_FILES`. Its entries have no dates, so that the same model gives the same file."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return base64.b64encode(buffer.getvalue()).decode()


def _fits(stored: StoredTensor, parts: list[Part]) -> bool:
    shapes = [part.stored(torch.empty(part.shape, device="meta")).shape for part in parts]
    expected = (sum(shape[0] for shape in shapes), *shapes[0][1:])
    alike = [[side for side in shape if side != 1] for shape in (stored.shape, expected)]  # a matrix, or a 1 x 1 kernel
    return stored.dtype.is_floating_point and alike[0] == alike[1]


def _view(stored: StoredTensor, part: Part, first_row: int, scale: StoredTensor | None) -> StoredTensor:
    dtype = torch.bfloat16 if stored.dtype in _FP8 else stored.dtype

    def rows(start: int, stop: int) -> torch.Tensor:
        turn = part.rule.turn
        values = turn(stored.read())[start:stop] if turn else stored.rows(first_row + start, first_row + stop)
        values = values if scale is None else values.float() * scale.read().float()
        return values.to(dtype).reshape(stop - start, *part.shape[1:]).contiguous()

    return StoredTensor(torch.Size(part.shape), dtype, rows)
