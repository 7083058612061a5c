"""Exports a language model for llama.cpp or Ollama: its GGUF file, and its tower's if it has one."""

import shlex
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor

from tinsmith.export import gguf, gguf_kinds, ollama
from tinsmith.export.destination import writing
from tinsmith.export.gguf_architecture import HEAD, expected_tensors, spec_of
from tinsmith.export.gguf_file import NoGgufError
from tinsmith.export.gguf_projector import Projector
from tinsmith.export.language import Export, open_merged, with_progress
from tinsmith.models.layer_names import text_name
from tinsmith.models.wrappers import has_sight

_MODEL_FILE, _PROJECTOR_FILE = "model.gguf", "mmproj.gguf"  # in Ollama's folder


def export_gguf(export: Export, *, for_ollama: bool = False) -> list[str]:
    """For Ollama, the files are in a folder with a Modelfile. Returns notes for the user."""
    files, kind = export.files, export.dtype or "f16"
    warnings = gguf.check_gguf(files.config, files.tokenizer, files.stop_ids)
    if kind in gguf_kinds.QUANTIZED:
        gguf_kinds.find_quantizer(kind)
    weights, config = open_merged(export)
    text, projector = config.get_text_config(), None
    modelfile, limits = ollama.modelfile(files, spec_of(text)) if for_ollama else ("", [])
    try:
        projector = Projector(files, kind, export.resolution) if has_sight(config) else None
    except NoGgufError as error:
        limits.append(f"the export is text only, and takes no pictures: {error.reason}")
    wanted, name = {*expected_tensors(text), HEAD}, export.out.resolve().name.removesuffix(".gguf")
    tensors = with_progress(weights.named_tensors(lambda each: text_name(each) in wanted), weights)
    bits = gguf_kinds.WRITTEN.get(kind) or gguf_kinds.WRITTEN["f16"] + gguf_kinds.QUANTIZED[kind]
    size = int(weights.element_count() * bits / 8) + (projector.size() if projector else 0)
    with ExitStack() as unfinished:
        out = unfinished.enter_context(writing(export.out, size, is_folder=for_ollama))
        if projector and for_ollama:
            projector.write(out / _PROJECTOR_FILE, name, weights)
        elif projector:
            beside = unfinished.enter_context(writing(_projector_beside(export.out), 0, is_folder=False))
            projector.write(beside, name, weights)
        path, tower = out / _MODEL_FILE if for_ollama else out, projector.tower if projector else None
        first, first_kind = (path, kind) if kind in gguf_kinds.WRITTEN else (out.parent / f"{name}.unquantized", "f16")
        gguf.write_gguf(first, config, files.tokenizer, files.stop_ids, map(_as_text, tensors), first_kind, name, tower)
        if first != path:
            gguf_kinds.quantize_file(first, path, kind)
        if for_ollama:
            sources, notes = _for_ollama(export, projector)
            (out / "Modelfile").write_text(sources + modelfile, encoding="utf-8")
        else:
            notes = _for_llama_cpp(export, projector)
    return [*(f"warning: {each}" for each in (*warnings, *limits, *(tower.warnings if tower else ()))), *notes]


def _projector_beside(model: Path) -> Path:
    """Named as llama.cpp's converter names one."""
    return model.with_name(f"mmproj-{model.name}")


def _for_llama_cpp(export: Export, projector: Projector | None) -> list[str]:
    """The server's command, if it needs more than the file to prompt the model as it was trained."""
    options, tokenizer = [], export.files.tokenizer
    if projector:
        options += ["--mmproj", str(_projector_beside(export.out))]
    if projector and projector.tokens:
        options += ["--image-min-tokens", str(projector.tokens[0]), "--image-max-tokens", str(projector.tokens[1])]
    if tokenizer.chat_template and ollama.Probe(tokenizer).holds_back_thinking():
        options += ["--reasoning", "off"]  # or the server turns it on, whatever the template's default
    return [f"run it with: {shlex.join(['llama-server', '-m', str(export.out), *options])}"] if options else []


def _for_ollama(export: Export, projector: Projector | None) -> tuple[str, list[str]]:
    """The Modelfile's first lines, and notes.

    Given a projector, Ollama before 0.30 falls back on an old llama.cpp, which lacks these families or miscomputes
    their pictures. So a model that has learned only text is not given its own.
    """
    sources, line = f"FROM ./{_MODEL_FILE}\n", f"FROM ./{_PROJECTOR_FILE}\n"
    notes = [f"give it to Ollama with: ollama create NAME -f {shlex.quote(str(export.out / 'Modelfile'))}"]
    if projector is None:
        return sources, notes
    if export.learned_from_pictures:
        return sources + line, [
            "if an Ollama before 0.30 fails on it, upgrade; or for text alone, delete its second FROM",
            *notes,
        ]
    hint = "for pictures, which need Ollama 0.30 or later, remove the # from the Modelfile's second line"
    return f"{sources}# {line}", [hint, *notes]


def _as_text(item: tuple[str, Tensor]) -> tuple[str, Tensor]:
    return text_name(item[0]), item[1]
