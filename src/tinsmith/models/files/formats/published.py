"""Tells from config.json how a model's weights are stored, so that a format is refused before any are fetched."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from tinsmith.errors import Phrase, UsageError
from tinsmith.models.files.formats import mlx, text_part

_KEYS = ("quantization", "quantization_config", "compression_config", "quantize_activations")
_NAMES = {"aqlm": "AQLM", "awq": "AWQ", "exl2": "EXL2", "exl3": "EXL3", "gptq": "GPTQ", "hqq": "HQQ"}
_SKIP_KEYS = ("llm_int8_skip_modules", "modules_to_not_convert", "ignored_layers", "ignore")
_OWNERS = re.compile(r"^(?:(?:language_)?model\.)+")  # which differ between a model's classes, and its files
_ORIGINAL = Phrase("give {model} the 16- or 32-bit original, or one quantized with bitsandbytes, FP8, MXFP4 or MLX")


@dataclass(frozen=True)
class Published:
    """How a model's files differ from those that transformers saves for floating-point weights. By default, not."""

    library: Literal["", "bitsandbytes", "FP8", "MXFP4", "MLX"] = ""
    bits: int = 16
    settings: dict[str, Any] = field(default_factory=dict)  # the library's own, from config.json
    text_type: str | None = None  # if only the text model of a multimodal one can be used, its type

    @property
    def scheme(self) -> str:
        """The smallest of Tinsmith's own that keeps the published values. nf4 would round other 4-bit levels again."""
        is_nf4 = self.bits == 4 and self.settings.get("bnb_4bit_quant_type") == "nf4"
        return "none" if not self.library else "nf4" if is_nf4 else "int8"

    def __str__(self) -> str:
        return self.library if self.library in ("FP8", "MXFP4") else f"{self.bits}-bit {self.library}"

    def not_skipped(self, weights: Iterable[str]) -> list[str]:
        """Of the names of a model's weights, those that its publisher did not leave unquantized on purpose."""
        listed = [each for key in _SKIP_KEYS for each in self.settings.get(key) or ()]
        listed += [key for key, each in self.settings.items() if each is False and self.library == "MLX"]
        patterns = [re.compile(_pattern(str(each))) for each in listed]
        layers = {name: name.removesuffix(".weight") for name in weights}
        return [name for name, layer in layers.items() if not any(each.search(layer) for each in patterns)]

    def plain_config(self, values: dict[str, Any]) -> dict[str, Any]:
        """The config.json of the dequantized model."""
        values = _without_quantization(values)
        values = values if self.text_type is None else text_part.text_config(values, self.text_type)
        parts = (values, values.get("text_config") or {})
        dtype = next((part[key] for part in parts for key in ("dtype", "torch_dtype") if part.get(key)), "bfloat16")
        # gpt-oss names none, which would mean fp32.
        return values | {"dtype": dtype} if self.library and not values.get("torch_dtype") else values


def _pattern(module: str) -> str:
    if module.startswith("re:"):
        return f"^(?:{module.removeprefix('re:')})"
    return r"(?<![^.])" + re.escape(_OWNERS.sub("", module)).replace(r"\*", "[^.]*") + r"(?![^.])"


def _without_quantization(values: dict[str, Any]) -> dict[str, Any]:
    kept = {key: each for key, each in values.items() if key not in _KEYS}
    return {
        key: _without_quantization(each) if key.endswith("_config") and isinstance(each, dict) else each
        for key, each in kept.items()
    }


def says_quantized(config: Any) -> bool:
    """Whether a configuration of transformers has any of the keys that `format_of` reads."""
    return any(getattr(part, key, None) for part in (config, config.get_text_config()) for key in _KEYS)


def format_of(values: dict[str, Any]) -> Published:
    """Of the model whose config.json has these values.

    Raises:
        UsageError: Its weights are quantized in a format that has no reader.
    """
    parts = (values, values.get("text_config") or {})
    settings = next((part[key] for key in _KEYS[:3] for part in parts if part.get(key)), None)
    if settings is None:
        return Published()
    try:
        found = _recognize(settings)
        if isinstance(found, Published):
            found.not_skipped(())
    except (AttributeError, KeyError, TypeError, ValueError, re.error):
        cause = "its config.json says that its weights are quantized, but its settings for that are damaged"
        raise UsageError(cause, "restore the model's own config.json") from None
    if isinstance(found, str):
        raise UsageError(f"its weights are quantized with {found}, which Tinsmith does not read", _ORIGINAL)
    return found


def _recognize(settings: dict[str, Any]) -> Published | str:
    """The format, or the name of one that has no reader."""
    method = str(settings.get("quant_method") or "").lower()
    if method.startswith("bitsandbytes") or (not method and settings.keys() & {"load_in_4bit", "load_in_8bit"}):
        return Published("bitsandbytes", 4 if settings.get("load_in_4bit") else 8, settings)
    if method == "mxfp4":
        return Published("MXFP4", 4, settings)
    if method in ("fp8", "fbgemm_fp8"):
        return (
            "FP8 and FP4 mixed"
            if settings.get("expert_dtype") == "fp4"
            else _fp8(settings, settings.get("weight_block_size"))
        )
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method or "group_size" not in settings:
        return _NAMES.get(method, method or "a method that config.json does not name")
    if (mode := settings.get("mode", "affine")) not in mlx.MODES:
        return f"MLX's {mode} mode"
    if settings["bits"] not in mlx.BITS or settings["group_size"] < 1:
        raise ValueError
    return Published("MLX", int(settings["bits"]), settings)


def _fp8(settings: dict[str, Any], block: Any) -> Published:
    if block is not None and (len(block) != 2 or not all(isinstance(each, int) and each > 0 for each in block)):
        raise ValueError
    return Published("FP8", 8, settings | {"weight_block_size": block})


def _compressed_tensors(settings: dict[str, Any]) -> Published | str:
    if settings.get("transform_config"):
        return "compressed-tensors' rotations"
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "compressed-tensors' sparse formats"
    weights = [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    for each in weights:
        if (each["type"], each["num_bits"]) != ("float", 8):
            return f"compressed-tensors' {each['num_bits']}-bit {each['type']} format"
    blocks = {tuple(each["block_structure"]) for each in weights if each.get("block_structure")}
    return _fp8(settings, blocks.pop() if len(blocks) == 1 else None)
