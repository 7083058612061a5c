"""What an exported file says of itself, in the keys of Stability's ModelSpec and of kohya's scripts."""

import json
from pathlib import Path
from typing import Any

from tinsmith.diffusion.families.base import Pipeline

_PREDICTIONS = {"epsilon": "epsilon", "v_prediction": "v"}


def of_model(pipeline: Pipeline, title: str) -> dict[str, str]:
    side = pipeline.geometry().resolution
    found = {
        "format": "pt",
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": pipeline.known_as()[0],
        "modelspec.implementation": "diffusers",
        "modelspec.title": title,
        "modelspec.resolution": f"{side}x{side}",
        "modelspec.prediction_type": _PREDICTIONS.get(pipeline.prediction() or ""),
        "modelspec.trigger_phrase": pipeline.trigger,
    }
    return {key: value for key, value in found.items() if value}


def of_adapter(pipeline: Pipeline, title: str, config: Any) -> dict[str, str]:
    """`config` is peft's. The file may be shared, so a base on this machine is named without its path."""
    base, is_lora, found = Path(pipeline.name), config.peft_type == "LORA", of_model(pipeline, title)
    found["modelspec.architecture"] += "/lora"
    found |= {
        "ss_output_name": title,
        "ss_sd_model_name": base.resolve().name if base.is_dir() else base.name if base.exists() else pipeline.name,
        "ss_base_model_version": pipeline.known_as()[1],
        "ss_network_module": "networks.lora" if is_lora else "lycoris.kohya",
        "ss_network_dim": str(config.r),
        "ss_network_alpha": str(config.lora_alpha if is_lora else config.alpha),
    }
    if not is_lora or config.use_dora:
        arguments = {"dora_wd": True} if is_lora else {"algo": "lokr", "factor": config.decompose_factor}
        found["ss_network_args"] = json.dumps(arguments)
    if pipeline.trigger:  # model browsers offer the most frequent tags as the words to prompt with
        found["ss_tag_frequency"] = json.dumps({title: {pipeline.trigger: 1}})
    return found
