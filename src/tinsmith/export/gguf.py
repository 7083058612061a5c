"""A model as one GGUF file, for llama.cpp and the programs that are built on it.

llama.cpp's own converter is a script in its repository, which no package installs, and it wants a whole model on disk.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from tinsmith.export import gguf_architecture as architecture
from tinsmith.export.gguf_architecture import EMBEDDING, HEAD
from tinsmith.export.gguf_file import GgufFile, NoGgufError, library
from tinsmith.export.gguf_towers import GgufTower, tower_of
from tinsmith.export.gguf_vocab import Vocab
from tinsmith.models.families.shared import block
from tinsmith.models.families.spec import Tensors

# As are vectors, and whatever is no weight.
_ALWAYS_WIDE = ("ffn_gate_inp.weight", "ssm_conv1d.weight", "shortconv.conv.weight")


def check_gguf(config: Any, tokenizer: Any = None, stop_ids: Iterable[int] = ()) -> list[str]:
    """Raises the UsageError that `write_gguf` would, before any weight has been read. Returns warnings."""
    library()
    return _check(config.get_text_config(), tokenizer, stop_ids)


def describe_missing_gguf(config: Any, tokenizer: Any) -> list[str]:
    """A note, if a result of this model cannot be exported for llama.cpp. It does not need the gguf package."""
    try:
        _check(config.get_text_config(), tokenizer, ())
    except NoGgufError as error:
        return [f"the result cannot be exported as GGUF, for llama.cpp or Ollama: {error.reason}"]
    return []


def describe_missing_projector(config: Any) -> list[str]:
    """Likewise, if such an export cannot take pictures."""
    try:
        tower_of(config)
    except NoGgufError as error:
        return [f"an export for llama.cpp or Ollama will be text only: {error.reason}"]
    return []


def _check(config: Any, tokenizer: Any, stop_ids: Iterable[int]) -> list[str]:
    warnings = architecture.check_architecture(config)
    return warnings if tokenizer is None else warnings + Vocab(tokenizer, config, stop_ids).warnings()


def write_gguf(
    path: Path,
    config: Any,
    tokenizer: Any,
    stop_ids: Iterable[int],
    tensors: Iterable[tuple[str, Tensor]],
    kind: str = "f16",
    name: str | None = None,
    tower: GgufTower | None = None,
) -> None:
    """`tensors` have the text model's names, in any order. None is kept once it has been written.

    `tower` is that of the projector which goes with the file. `path` is one that the caller renames later.
    """
    check_gguf(config)
    whole, config = config, config.get_text_config()
    known_as, settings = architecture.spec_of(config).architecture, architecture.settings(config)
    if tower is not None:
        known_as, settings = tower.text_architecture or known_as, settings | tower.text_settings(whole)
    vocab = Vocab(tokenizer, config, stop_ids)
    file = GgufFile(path, known_as, "model", vocab.model_name(name or path.stem), kind)
    file.add_settings(settings)
    vocab.add_to(file.writer)
    expected, extras = architecture.expected_tensors(config), architecture.rope_tensors(config)
    parts = {part: each for item in expected.items() for part, each in architecture.arranged(config, *item).items()}
    names = _declare(file, config, parts | extras)
    with file.filling():
        for part, each in extras.items():
            file.put(part, each, part)
        _write_tensors(file, names, config, expected, tensors)


def _declare(file: GgufFile, config: Any, parts: Tensors) -> dict[str, str]:
    """Returns the name of each in the file."""
    gguf, spec, names = library(), architecture.spec_of(config), {}
    known_as = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == spec.architecture)
    usual = gguf.get_tensor_name_map(known_as, config.num_hidden_layers)
    for part, tensor in parts.items():
        name = part if part.startswith(("blk.", "rope_")) else usual.get_name(part, try_suffixes=(".weight", ".bias"))
        name = next((f"{block(part)}.{own}" for end, own in spec.names.items() if part.endswith(end)), name)
        if name is None:
            raise NoGgufError(f"llama.cpp has no place for {part}")
        is_wide = tensor.dim() == 1 or name.endswith(_ALWAYS_WIDE) or not name.endswith(".weight")
        file.declare(name, tensor, is_wide=is_wide)
        names[part] = name
    return names


def _write_tensors(
    file: GgufFile, names: dict[str, str], config: Any, expected: Tensors, tensors: Iterable[tuple[str, Tensor]]
) -> None:
    missing, tied_head = dict.fromkeys(expected), None
    for name, tensor in tensors:
        is_tied_head = name == HEAD and name not in expected
        like = expected.get(EMBEDDING if is_tied_head else name)
        if like is None or like.shape != tensor.shape:
            raise NoGgufError(f"its configuration has no place for {name}, of shape {tuple(tensor.shape)}")
        if is_tied_head:
            tied_head = file.encode(names[EMBEDDING], tensor.detach(), name)
        else:
            parts = architecture.arranged(config, name, tensor.detach())
            for part in parts:
                file.put(names[part], parts[part], name)
            missing.pop(name, None)
            del parts
        del tensor  # or it would still be here while the next is made
    if missing:
        raise NoGgufError(f"it lacks {len(missing)} of its tensors, such as {next(iter(missing))}")
    if tied_head not in (None, file.checksums[names[EMBEDDING]]):
        raise NoGgufError("its configuration ties the head to the embedding, but they differ")
