"""Telling a run's own files where it has no list of them: one from an earlier version, or a copy without dot files."""

import json
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_COMPONENT = (
    r"(?:unet|transformer|vae|scheduler|safety_checker|feature_extractor|image_encoder"
    r"|(?:text_encoder|tokenizer)(?:_2)?)"
)
_WHOLE_MODEL = r"config\.json|(?:diffusion_pytorch_)?model(?:-\d+-of-\d+)?\.safetensors(?:\.index\.json)?"
_ANY_MODEL = (
    r"(?:adapter|generation|preprocessor|scheduler|tokenizer)_config\.json"
    r"|(?:added_tokens|model_index|special_tokens_map|tinsmith_adapter|tokenizer|vocab)\.json"
    r"|(?:adapter_model|lycoris|pytorch_lora_weights)\.safetensors"
    r"|chat_template\.jinja|merges\.txt|(?:spiece|tokenizer)\.model"
)
_SAVING_SECONDS = 3600  # from a model's first file to the summary, at the most
_PNG_START_BYTES = 128
_PLOT_MARKS = (b"IHDR" + struct.pack(">II", 960, 540), b"Software\0Matplotlib")


def files_of_a_run(root: Path) -> Iterator[tuple[Path, bool]]:
    """The files that have a name which runs give, and whether each is surely as the run wrote it."""
    ended = None
    with suppress(OSError, ValueError, LookupError, TypeError):
        if "tinsmith" in json.loads((summary := root / "summary.json").read_bytes())["versions"]:
            ended = summary.stat().st_mtime
            yield summary, True
    with suppress(OSError), (plot := root / "loss.png").open("rb") as file:
        start = file.read(_PNG_START_BYTES)
        yield plot, ended is not None and all(mark in start for mark in _PLOT_MARKS)
    with suppress(OSError):
        yield (settings := root / "settings.toml"), not re.search(rb"(?m)^\s*#", settings.read_bytes())
    yield from ((path, True) for path in root.glob(f"samples/step-{'[0-9]' * 6}.png"))
    for folder in (root / "final", root / "base"):
        names = _ANY_MODEL if (folder / "adapter_config.json").exists() else f"{_ANY_MODEL}|{_WHOLE_MODEL}"
        for path in (*folder.glob("*"), *folder.glob("*/*")):
            if re.fullmatch(f"(?:{_COMPONENT}/)?(?:{names})", path.relative_to(folder).as_posix()):
                yield path, ended is not None and 0 <= ended - path.lstat().st_mtime <= _SAVING_SECONDS
