"""An adapter's folder: peft's two files, and a record of the weights that were under the adapter in training."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from tinsmith.errors import UsageError
from tinsmith.messages import first_line
from tinsmith.models.files.folders import read_json, write_json
from tinsmith.models.files.provenance import identify, lasting_name, provenance_of
from tinsmith.models.layer_names import EVERY_LINEAR_LAYER, quantized_layers

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
RECORD = "tinsmith_adapter.json"
WRAPPER_PREFIX = "base_model.model."  # of every key in peft's files
QUANTIZATIONS = ("none", "int8", "nf4")
FORMAT = 2
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class SavedAdapter:
    folder: Path
    base: str  # the model under it: a folder, or a name on the Hub
    method: str  # peft's name for it, in lower case
    quantize: str = "none"
    dtype: torch.dtype | None = None  # None if Tinsmith did not train it
    revision: str | None = None  # of a base on the Hub
    fingerprint: str | None = None  # of the base's weights, if they are to be checked
    quantized: tuple[str, ...] | None = None  # names of weights; None for every linear layer but heads and tied ones

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around whatever reads peft's files."""
        try:
            yield
        except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
            cause = f"cannot read the adapter in {self.folder} ({first_line(error)})"
            raise UsageError(cause, "save it again") from error


def find_adapter(location: str, base: str | None = None) -> SavedAdapter | None:
    """None unless `location` is a folder with an adapter. If it also holds a model, the adapter is for that.

    A `base` takes the place of the model that the adapter names, and is not held to the record.
    """
    folder = Path(location)
    if not (folder / CONFIG).is_file():
        return None
    config, record = read_json(folder / CONFIG), _read_record(folder / RECORD)
    if not (folder / WEIGHTS).is_file():
        raise UsageError(f"{folder} has no {WEIGHTS}", "Tinsmith never loads pickles, so save it again with peft")
    revision, digest = None, None
    if base is None:
        has_model = (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))
        named = location if has_model else config.get("base_model_name_or_path")
        base = _locate_base(folder, named, record.get("relative_base"))
        revision = None if Path(base).is_dir() else record.get("revision") or config.get("revision")
        digest = record.get("fingerprint")
    method, dtype = str(config.get("peft_type")).lower(), _DTYPES.get(str(record.get("dtype")))
    quantized = None if record.get("quantized") is None else tuple(record["quantized"])
    return SavedAdapter(folder, base, method, record["quantize"], dtype, revision, digest, quantized)


def quantization_of(adapter: SavedAdapter | None, asked: str | None) -> tuple[str, tuple[str, ...] | None]:
    """The scheme for the weights under an adapter, and which of them it is for; None is those of `quantize`."""
    if adapter is not None and asked in (None, adapter.quantize):
        return adapter.quantize, EVERY_LINEAR_LAYER if adapter.quantized is None else adapter.quantized
    return asked or "none", None


def check_base(adapter: SavedAdapter, found: str) -> None:
    """Refuses a base whose fingerprint, `found`, is not the one in the adapter's record."""
    if adapter.fingerprint not in (None, found):
        raise UsageError(
            f"{adapter.base} no longer has the weights that the adapter in {adapter.folder} was trained on",
            f'restore them, give `tinsmith export` a base on purpose, or delete "fingerprint" from {RECORD}',
        )


def write_record(
    folder: Path, base: str, quantize: str, dtype: torch.dtype, model: nn.Module, names: Iterable[str] = ()
) -> None:
    """Records the weights under `model`'s adapter. `names` are the quantized ones, if not those that are now."""
    known = provenance_of(model)
    # A run from scratch has just written its base.
    if known is None and (files := sorted(Path(base).glob("model*.safetensors")) if base else []):
        known = identify(base, files)
    revision, digest = (known.revision, known.fingerprint) if known else (None, None)
    quantized = tuple(names or quantized_layers(model))
    save_record(SavedAdapter(folder, base, "", quantize, dtype, revision, digest, quantized))


def save_record(adapter: SavedAdapter) -> None:
    record = {
        "format": FORMAT,
        "quantize": adapter.quantize,
        "dtype": adapter.dtype and str(adapter.dtype).removeprefix("torch."),
        "revision": adapter.revision,
        "fingerprint": adapter.fingerprint,
        "quantized": adapter.quantized,
    }
    if adapter.base and Path(adapter.base).exists():  # for the day when both folders have moved
        record["relative_base"] = os.path.relpath(lasting_name(adapter.base), adapter.folder.resolve())
    write_json(adapter.folder / RECORD, record)


def _read_record(path: Path) -> dict[str, Any]:
    """Format 1 lacks the revision, the fingerprint and the quantized weights, each of which may be null."""
    record = read_json(path) if path.exists() else {"format": FORMAT, "quantize": "none"}
    if isinstance(version := record.get("format"), int) and version > FORMAT:
        raise UsageError(f"{path} has format {version}, and this Tinsmith reads up to {FORMAT}", "upgrade Tinsmith")
    names = record.get("quantized") or []
    if (
        version not in (1, FORMAT)
        or record.get("quantize") not in QUANTIZATIONS
        or record.get("dtype") not in (None, *_DTYPES)
        or not isinstance(names, list)
        or not all(isinstance(each, str) for each in (*names, record.get("revision") or ""))
    ):
        raise UsageError(f"{path} is damaged", "restore it, or delete it to use unquantized weights")
    return record


def _locate_base(folder: Path, name: object, relative: object) -> str:
    remedy = f'give its folder or Hub name as "base_model_name_or_path" in {folder / CONFIG}, or to `tinsmith export`'
    if not isinstance(name, str) or not name:
        raise UsageError(f"the adapter in {folder} does not say which model it is for", remedy)
    # peft saves the path as it was given, which from another working directory means nothing.
    has_moved = not Path(name).exists() or not (Path(name).is_absolute() or Path(name) == folder)
    if has_moved and isinstance(relative, str) and (folder / relative).exists():
        return lasting_name(str(folder / relative))
    if Path(name).exists() or not (relative or name.startswith((".", "/")) or name.count("/") > 1):
        return name
    raise UsageError(f"the adapter in {folder} is for the model in {name}, which is not there", remedy)
