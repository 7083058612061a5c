"""Decoding speed with random weights, the prompt's pass included: replayed in each way, and beside other programs."""

import functools
import json
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import tinsmith
from tinsmith.bench.generation import word_tokenizer
from tinsmith.bench.harness import NotMeasuredError, Request, Row, Table, check
from tinsmith.bench.measuring import dtype_name, median_milliseconds
from tinsmith.bench.models import Workload, largest_that_fits
from tinsmith.generation import generator
from tinsmith.generation.weights import prepare_for_decoding

_MODEL = Workload("Llama-3.2-1B", 1, 8192, least_gib=8)
_PROMPT_TOKENS, _NEW_TOKENS = 64, 128
_WARM_UPS = 2  # compiled transformers records its graphs in the second
_LLAMA_CPP_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16"}

_Writer = Callable[[torch.Tensor], list[list[int]]]  # from [rows, length] prompts to their answers


@dataclass(frozen=True)
class Way:
    rows: int = 1
    replay: bool = True
    graphs: bool = True
    adapter: bool = False
    scheme: str | None = None


_WAYS = {
    "tinsmith": Way(),
    "tinsmith without graphs": Way(graphs=False),
    "tinsmith, replay off": Way(replay=False),
    "tinsmith with LoRA": Way(adapter=True),
    "tinsmith with LoRA, without graphs": Way(adapter=True, graphs=False),
    "tinsmith on NF4, 8 rows": Way(8, scheme="nf4"),
    "tinsmith on NF4, 8 rows, without graphs": Way(8, scheme="nf4", graphs=False),
    "tinsmith with LoRA on NF4": Way(adapter=True, scheme="nf4"),
}


def run(request: Request) -> Iterator[Table]:
    device = request.device
    workload, note = largest_that_fits(device, _MODEL)
    for dtype in (torch.float32, torch.bfloat16) if device.type == "cpu" else (request.dtype,):
        ways = {name: way for name, way in _WAYS.items() if way.graphs or device.type == "cuda"}
        contenders = {name: functools.partial(_ours, request, workload, dtype, way) for name, way in ways.items()}
        contenders["transformers"] = functools.partial(_transformers, request, workload, dtype)
        if device.type == "cuda":
            contenders["compiled transformers"] = functools.partial(contenders["transformers"], "static")
        else:
            contenders["llama.cpp"] = functools.partial(_llama_cpp, request, workload, dtype)
        title = f"Decoding {workload.model} in {dtype_name(dtype)}, {_NEW_TOKENS} tokens after {_PROMPT_TOKENS}"
        yield Table(title, request.rows(lambda measure: measure(), contenders), dtype_name(dtype), note)


def _model(request: Request, workload: Workload, dtype: torch.dtype) -> Any:
    return workload.random_model(request.device, dtype, eos_token_id=None).eval()


def prepared(model: Any, way: Way) -> generator.Generator:
    """As `tinsmith generate` has it. The head is quantized with the layers, unless there is an adapter."""
    if way.scheme:
        tinsmith.quantize(model, way.scheme)
    if way.adapter:
        from tinsmith.models.adapters.injection import AdapterOptions, add_adapter  # peft takes seconds to import

        add_adapter(model, AdapterOptions("lora"), seed=0)
    prepare_for_decoding(model.requires_grad_(False).eval(), quantizes_head=bool(way.scheme) and not way.adapter)
    return generator.Generator(model, word_tokenizer(model), replay=way.replay, graphs=way.graphs)


def _ours(request: Request, workload: Workload, dtype: torch.dtype, way: Way) -> Row:
    model = _model(request, workload, dtype)
    made = prepared(model, way)

    @torch.inference_mode()
    def write(prompts: torch.Tensor, writer: generator.Generator = made) -> list[list[int]]:
        requests = [generator.Request(prompt, _NEW_TOKENS) for prompt in prompts.tolist()]
        return [answer.tokens for answer in writer.answers(requests, way.rows)]

    row, prompts = _timed(request, model, write, way.rows), _prompts(model, way.rows)
    check(made.why_eager is None, f"it was not replayed: {made.why_eager}")
    eager = generator.Generator(model, word_tokenizer(model), replay=False)
    check(write(prompts) == write(prompts, eager), "it wrote other tokens than without replay")
    return row


def _transformers(request: Request, workload: Workload, dtype: torch.dtype, cache: str | None = None) -> Row:
    """With a static cache, it compiles its step into CUDA graphs."""
    model = _model(request, workload, dtype)
    options = {"do_sample": False, "max_new_tokens": _NEW_TOKENS, "pad_token_id": 0, "cache_implementation": cache}

    def write(prompts: torch.Tensor) -> Any:
        prompts = prompts.to(model.device)
        return model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)[:, _PROMPT_TOKENS:].tolist()

    return _timed(request, model, write, 1)


def _prompts(model: Any, rows: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (rows, _PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))


def _timed(request: Request, model: Any, write: _Writer, rows: int) -> Row:
    action = functools.partial(write, _prompts(model, rows))
    for _ in range(_WARM_UPS if request.device.type == "cuda" else 1):
        check(all(len(answer) == _NEW_TOKENS for answer in action()), "an answer ended early")
    return Row(figures={"tokens/s a row": 1e3 * _NEW_TOKENS / median_milliseconds(action, request.device)})


def _llama_cpp(request: Request, workload: Workload, dtype: torch.dtype) -> Row:
    """The same model through Tinsmith's export, on as many threads. Unlike the others, it chooses no tokens."""
    if (program := shutil.which("llama-bench")) is None:
        raise NotMeasuredError("not installed (llama-bench)")
    with request.folder() as folder:
        workload.save_random(folder / "model", request.device, dtype)
        exported = folder / "model.gguf"
        request.tinsmith("export", folder / "model", dtype=_LLAMA_CPP_TYPES[dtype], out=exported)
        options = {"-m": exported, "-t": torch.get_num_threads(), "-pg": f"{_PROMPT_TOKENS},{_NEW_TOKENS}", "-r": 3}
        options |= {"-p": 0, "-n": 0, "-o": "json", "-ngl": 0 if request.device.type == "cpu" else 99}
        command = [program, *(str(each) for pair in options.items() for each in pair)]
        (result,) = json.loads(subprocess.run(command, capture_output=True, check=True, text=True).stdout)
    seconds = sorted(result["samples_ns"])[1] / 1e9
    return Row(figures={"tokens/s a row": _NEW_TOKENS / seconds})
