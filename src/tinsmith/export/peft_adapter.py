"""An adapter to publish: peft's files and a model card, with nothing in them that names this machine's folders."""

import re
import shutil
from pathlib import Path
from typing import Any

import torch

from tinsmith.errors import Phrase
from tinsmith.export.destination import writing
from tinsmith.models.adapters import folder as adapter_folder
from tinsmith.models.adapters.folder import WEIGHTS, WRAPPER_PREFIX, SavedAdapter
from tinsmith.models.adapters.injection import for_either_class, read_adapter
from tinsmith.models.files.provenance import identify
from tinsmith.models.files.tensor_files import save_tensors
from tinsmith.models.layer_names import quantized_layers
from tinsmith.models.loading import load_weights
from tinsmith.models.opening import ModelFiles
from tinsmith.models.saving import save_generation_config
from tinsmith.models.sight import processor_files_in

_IN_THE_CACHE = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")


def export_peft(files: ModelFiles, adapter: SavedAdapter, out: Path, quantize: str | None) -> list[str]:
    """Writes the adapter to the new folder `out`. Returns notes for the user."""
    model = load_weights(files, torch.float32, torch.device("meta"), quantize)  # refuses an adapter that does not fit
    config, tensors = for_either_class(files.config, *read_adapter(adapter))
    name, revision = _on_the_hub(adapter)
    known = identify(adapter.base, files.stored_weights().paths)
    adapter_folder.check_base(adapter, known.fingerprint)
    revision = revision or known.revision
    base_config = files.small_files().config
    is_resized = (base_config.get("text_config") or base_config).get("vocab_size") not in (None, files.vocab_size)
    scheme, quantized = files.scheme(quantize), tuple(quantized_layers(model))
    config.base_model_name_or_path, config.revision, config.inference_mode = name, revision, True
    with writing(out, sum(tensor.nbytes for tensor in tensors.values()), is_folder=True) as folder:
        save_tensors({WRAPPER_PREFIX + key: tensor for key, tensor in tensors.items()}, folder / WEIGHTS)
        config.save_pretrained(str(folder))
        record = SavedAdapter(folder, "", adapter.method, scheme, adapter.dtype, revision, known.fingerprint, quantized)
        adapter_folder.save_record(record)
        files.tokenizer.save_pretrained(folder)
        for path in processor_files_in(adapter.folder):
            shutil.copyfile(path, folder / path.name)
        if files.generation_config is not None:
            save_generation_config(files.generation_config, files.tokenizer, files.stop_ids, folder)
        card = _card(out.resolve().name, config, scheme, files.vocab_size if is_resized else None)
        (folder / "README.md").write_text(card, encoding="utf-8")
    hint = Phrase("if it is on the Hub, give its name as {model}")
    return [] if name else [f"{out} names no base, since {adapter.base} is a folder; {hint}"]


def _on_the_hub(adapter: SavedAdapter) -> tuple[str | None, str | None]:
    """The base's name and revision there."""
    if not Path(adapter.base).is_dir():
        return adapter.base, adapter.revision
    cached = _IN_THE_CACHE.search(Path(adapter.base).absolute().as_posix())
    return (cached[1].replace("--", "/"), cached[2]) if cached else (None, None)


def _card(title: str, config: Any, scheme: str, resized_to: int | None) -> str:
    base, revision, method = config.base_model_name_or_path, config.revision, config.peft_type.value
    header = ["library_name: peft", "pipeline_tag: text-generation", "tags:", f"- {method.lower()}", "- tinsmith"]
    header += [f"base_model: {base}", "base_model_relation: adapter"] if base else []
    facts = {
        "Base": base or "Not on the Hub",
        "Revision of the base": revision,
        "Method": {"LORA": "LoRA", "LOKR": "LoKr"}.get(method, method),
        "Rank": getattr(config, "r", None),
        "Weights under the adapter in training": "As published" if scheme == "none" else f"Quantized to {scheme}",
    }
    arguments = f'"{base or "BASE"}"' + (f', revision="{revision}"' if revision else "")
    lines = [
        *("---", *header, "---", "", f"# {title}", "", "An adapter in peft's format, exported with Tinsmith.", ""),
        *("| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in facts.items() if value is not None), ""),
        "```python",
        "from peft import PeftModel",
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        f'adapter = "{title}"  # its folder, or its name on the Hub',
        f"model = AutoModelForCausalLM.from_pretrained({arguments})",
        *([f"model.resize_token_embeddings({resized_to})"] if resized_to else []),
        "model = PeftModel.from_pretrained(model, adapter)",
        "tokenizer = AutoTokenizer.from_pretrained(adapter)",
        "```",
    ]
    return "\n".join(lines) + "\n"
