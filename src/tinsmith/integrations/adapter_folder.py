"""An adapter's folder: peft's two files, and a record of how the weights under the adapter were held in training."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tinsmith.errors import UsageError
from tinsmith.integrations.messages import first_line

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
RECORD = "tinsmith_adapter.json"
QUANTIZATIONS = ("none", "int8", "nf4")
_FORMAT = 1
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class SavedAdapter:
    folder: Path
    base: str  # the model under it: a folder, or a name on the Hub
    method: str  # peft's name for it, in lower case
    quantize: str = "none"
    dtype: torch.dtype | None = None  # None if Tinsmith did not train it


def find_adapter(location: str) -> SavedAdapter | None:
    """None unless `location` is a folder with an adapter. If it also holds a model, the adapter is for that."""
    folder = Path(location)
    if not (folder / CONFIG).is_file():
        return None
    config = _read(folder / CONFIG)
    record = _read(folder / RECORD) if (folder / RECORD).exists() else {"format": _FORMAT, "quantize": "none"}
    if isinstance(version := record.get("format"), int) and version > _FORMAT:
        raise UsageError(f"{folder / RECORD} has format {version}, and this Tinsmith reads {_FORMAT}; upgrade Tinsmith")
    if version != _FORMAT or record.get("quantize") not in QUANTIZATIONS or record.get("dtype") not in (None, *_DTYPES):
        raise UsageError(f"{folder / RECORD} is damaged; restore it, or delete it to use unquantised weights")
    if not (folder / WEIGHTS).is_file():
        raise UsageError(
            f"{folder} has no {WEIGHTS}; Tinsmith never loads pickles, so save the adapter again with peft"
        )
    has_model = (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))
    named = location if has_model else config.get("base_model_name_or_path")
    base = _locate_base(folder, named, record.get("relative_base"))
    method = str(config.get("peft_type")).lower()
    return SavedAdapter(folder, base, method, str(record["quantize"]), _DTYPES.get(str(record.get("dtype"))))


def lasting_name(base: str) -> str:
    """What still names the model from another working directory."""
    return str(Path(base).resolve()) if Path(base).is_dir() else base


def write_record(folder: Path, base: str, quantize: str, dtype: torch.dtype) -> None:
    record: dict[str, Any] = {"format": _FORMAT, "quantize": quantize, "dtype": str(dtype).removeprefix("torch.")}
    if Path(base).is_dir():  # for the day when both folders have moved
        record["relative_base"] = os.path.relpath(lasting_name(base), folder.resolve())
    (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def _locate_base(folder: Path, name: object, relative: object) -> str:
    remedy = f'set "base_model_name_or_path" in {folder / CONFIG} to the model\'s folder or Hub name'
    if not isinstance(name, str) or not name:
        raise UsageError(f"the adapter in {folder} does not say which model it is for; {remedy}")
    if Path(name).is_dir() or not (name.startswith((".", "/")) or name.count("/") > 1):
        return name
    if isinstance(relative, str) and (folder / relative).is_dir():
        return lasting_name(str(folder / relative))
    raise UsageError(f"the adapter in {folder} is for the model in {name}, which is not there; {remedy}")


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"cannot read {path} ({first_line(error)}); restore it from a copy") from None
