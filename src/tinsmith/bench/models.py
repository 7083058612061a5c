"""Published architectures with random weights, and the sizes at which a device can train them."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from tinsmith.devices import release_cache, usable_memory
from tinsmith.models.from_scratch import open_config
from tinsmith.models.published import PUBLISHED, published_config
from tinsmith.models.streaming import empty_model
from tinsmith.sizes import GIB

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_ARCHITECTURES = {  # those sizes, the vocabulary's, and whether the head is tied
    "tiny": (64, 128, 2, 4, 2, 512, False),
    "SmolLM2-135M": (576, 1536, 30, 9, 3, 49152, True),
    "Llama-3.2-1B": (2048, 8192, 16, 32, 8, 128256, True),
    "Mistral 7B": (4096, 14336, 32, 32, 8, 32000, False),
    "Llama-3-8B": (4096, 14336, 32, 32, 8, 128256, False),
    "Llama-3-70B": (8192, 28672, 80, 64, 8, 128256, False),
}
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


@dataclass(frozen=True)
class Workload:
    model: str
    rows: int
    length: int
    devices: tuple[str, ...] = ("cuda", "mps")
    least_gib: float = 0
    layers: int | None = None  # if not all
    adapted: tuple[str, ...] = (*_ATTENTION, "gate_proj", "up_proj", "down_proj")  # the layers that get an adapter

    def __str__(self) -> str:
        return f"{f'{self.layers} layers of ' if self.layers else ''}{self.model}, {self.rows} x {self.length:,} tokens"

    def config(self, **others: Any) -> transformers.PreTrainedConfig:
        if self.model in PUBLISHED:
            return published_config(self.model, **({"num_hidden_layers": self.layers} if self.layers else {}), **others)
        names = (*_SIZES, "vocab_size", "tie_word_embeddings")
        sizes: dict[str, Any] = dict(zip(names, _ARCHITECTURES[self.model], strict=True))
        sizes["num_hidden_layers"] = self.layers or sizes["num_hidden_layers"]
        return transformers.LlamaConfig(**sizes, max_position_embeddings=self.length, **others)

    def shapes(self) -> dict[str, torch.Size]:
        model = empty_model(transformers.AutoModelForCausalLM, self.config(), torch.bfloat16)
        stored = model.state_dict().keys() - model.all_tied_weights_keys.keys()
        return {name: tensor.shape for name, tensor in model.state_dict().items() if name in stored}

    def random_model(self, device: torch.device, dtype: torch.dtype, **others: Any) -> Any:
        torch.manual_seed(0)
        with device:
            return transformers.AutoModelForCausalLM.from_config(self.config(**others), dtype=dtype)

    def save_random(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        """`random_model`, with a tokenizer that has a token for each byte."""
        self.random_model(device, dtype).save_pretrained(folder, max_shard_size="2GB")
        open_config(None).tokenizer.save_pretrained(folder)
        gc.collect()
        release_cache(device)


LLAMA_1B = (Workload("Llama-3.2-1B", 4, 2048, ("cuda",), 36), Workload("Llama-3.2-1B", 1, 1024, least_gib=20))
MISTRAL = Workload("Mistral 7B", 1, 2048, least_gib=24)
LLAMA_8B = (Workload("Llama-3-8B", 1, 8192, ("cuda",), 20), Workload("Llama-3-8B", 1, 2048, least_gib=20))
CHATS = Workload("Llama-3-8B", 2, 256, least_gib=20)
HYBRID = Workload("Qwen3.5-9B", 1, 2048, least_gib=22)
MIXTURE = Workload("Qwen3-30B-A3B", 1, 2048, least_gib=20, layers=12, adapted=_ATTENTION)
_SMALL = (Workload("SmolLM2-135M", 1, 1024, least_gib=5), Workload("SmolLM2-135M", 1, 256))


def largest_that_fits(device: torch.device, *workloads: Workload) -> tuple[Workload, str]:
    """With a note if that is not the first."""
    memory = usable_memory(device) / GIB
    fitting = (each for each in (*workloads, *_SMALL) if device.type in each.devices and each.least_gib <= memory)
    chosen = next(fitting, _SMALL[-1])
    return chosen, "" if chosen is workloads[0] else f"Scaled down for this device from {workloads[0]}."
