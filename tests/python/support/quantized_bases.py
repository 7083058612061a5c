"""Tiny checkpoints that other libraries have quantized. Each writer gives its library's dequantized tensors."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tinsmith.cli import main

from support.published import change_json, publish, read_json

BF16 = torch.bfloat16
_PROJECTION = re.compile(r"\.layers\.\d+\..*_proj\.weight$")


def requantize(folder, family, settings, convert, wanted=_PROJECTION.search):
    """`convert` takes a key and its tensor, and gives the tensors to store and the value that they stand for."""
    path = publish(family, folder, dtype=BF16) / "model.safetensors"
    stored, expected = {}, {}
    for key, tensor in load_file(path).items():
        parts, expected[key] = convert(key, tensor) if wanted(key) else ({key: tensor}, tensor)
        stored |= {name: each.contiguous().clone() for name, each in parts.items()}
    save_file(stored, path, metadata={"format": "pt"})
    change_json(Path(folder, "config.json"), quantization_config=settings)
    return expected


@torch.compiler.set_stance("force_eager")  # or bitsandbytes compiles for each shape
def four_bits(key, weight, kind="nf4", nested=True, block=64, storage=torch.uint8):
    from bitsandbytes import functional

    options = {"blocksize": block, "compress_statistics": nested, "quant_type": kind, "quant_storage": storage}
    codes, state = functional.quantize_4bit(weight, **options)
    parts = {f"{key}.{name}": each for name, each in state.as_dict(packed=True).items()}
    return parts | {key: codes}, functional.dequantize_4bit(codes, state).view(weight.shape)


def bitsandbytes_4bit(folder, family="llama", skip=(), **options):
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "llm_int8_skip_modules": ["lm_head", *skip]}
    settings["bnb_4bit_quant_type"] = options.get("kind", "nf4")

    def wanted(key):
        return _PROJECTION.search(key) and not any(f"{module}." in key for module in skip)

    return requantize(folder, family, settings, lambda *item: four_bits(*item, **options), wanted)


def llm_int8(folder, family="llama"):
    import bitsandbytes

    def convert(key, weight):
        layer = bitsandbytes.nn.Linear8bitLt(*reversed(weight.shape), bias=False, has_fp16_weights=False)
        layer.load_state_dict({"weight": weight})
        state = layer.to("cpu").state_dict()
        values = bitsandbytes.functional.int8_vectorwise_dequant(state["weight"], state["SCB"])
        return {key.removesuffix("weight") + name: each for name, each in state.items()}, values.to(BF16)

    return requantize(folder, family, {"quant_method": "bitsandbytes", "load_in_8bit": True}, convert)


def fp8(folder, family="llama", block=(16, 32)):
    """With no `block`, as Mistral's: a scalar for the weight, and one for the activations."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = {"quant_method": "fp8", "weight_block_size": block}
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt="float"))

    def convert(key, weight):
        parts = Fp8Quantize(quantizer).convert({key: [weight]})
        values = Fp8Dequantize(quantizer)._dequantize_one(parts[key], parts[f"{key}_scale_inv"], BF16)
        if block is None:
            parts[f"{key}_scale_inv"] = parts[f"{key}_scale_inv"].squeeze()
            parts[key.removesuffix("weight") + "activation_scale"] = torch.tensor(0.5)
        return parts, values

    return requantize(folder, family, settings, convert)


def compressed_fp8(folder, family="llama"):
    """A scale for each row."""
    from compressed_tensors.quantization import QuantizationConfig, dequantize, preset_name_to_scheme, quantize

    scheme = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="float-quantized", ignore=["lm_head"])

    def convert(key, weight):
        scale = weight.abs().amax(1, keepdim=True) / 448
        codes = quantize(weight, scale, None, scheme.weights, dtype=torch.float8_e4m3fn)
        return {key: codes, f"{key}_scale": scale}, dequantize(codes, scale, args=scheme.weights)

    return requantize(folder, family, config.model_dump(mode="json"), convert)


def mxfp4(folder):
    """gpt-oss. transformers quantizes only on a GPU, so the codes and the powers are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]

    def convert(key, stack):
        shape = (len(stack), stack.shape[2], stack.shape[1] // 32)
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 125, shape, generator=generator, dtype=torch.uint8)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    settings = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    expected = requantize(folder, "gpt_oss", settings, convert, lambda key: key.endswith(("gate_up_proj", "down_proj")))
    change_json(Path(folder, "config.json"), dtype=None)  # the real one names none
    return expected


def in_torch(array):
    import mlx.core

    dtype = getattr(torch, str(array.dtype).rpartition(".")[2])
    return torch.from_numpy(np.array(array.astype(mlx.core.float32))).to(dtype)


def convert_for_mlx(original, folder, **options):
    """mlx-lm's own conversion. It goes through an export, whose config.json has the keys that mlx-lm reads."""
    import mlx.core
    import mlx_lm

    mlx.core.disable_compile()  # which on a CPU runs a C++ compiler for seconds
    readable = Path(f"{folder}-readable")
    assert main(["export", str(original), "--out", str(readable), "--format", "mlx", "--device", "cpu"]) == 0
    mlx_lm.convert(str(readable), str(folder), **options)
    shutil.rmtree(readable)


def mlx(folder, family="llama", dtype=BF16, **options):
    """The tensors come under mlx-lm's names."""
    import mlx_lm
    from mlx.core import dequantize
    from mlx.utils import tree_flatten

    convert_for_mlx(publish(family, f"{folder}-original", dtype=dtype), folder, quantize=True, **options)
    model = mlx_lm.load(str(folder))[0]
    expected = {key: in_torch(each) for key, each in tree_flatten(model.parameters()) if "float" in str(each.dtype)}
    for name, layer in model.named_modules():
        if "scales" in layer:
            values = dequantize(
                layer.weight, layer.scales, layer.get("biases"), layer.group_size, layer.bits, layer.mode
            )
            expected[f"{name}.weight"] = in_torch(values)
    assert read_json(Path(folder, "config.json"))["quantization"]
    return {key: each for key, each in expected.items() if not key.endswith((".scales", ".biases"))}
