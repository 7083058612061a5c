"""`tinsmith.patch`: moves one transformers model onto Tinsmith's ops, and reports what it did.

Each file here that sets `KIND` is a part, and is found by itself. It has `is_candidate(module)`, and `fuse(module)`,
which returns None or the reason for leaving the module. Attention, RoPE and the loss also involve the whole model.
"""

import copy
import functools
import importlib
import pkgutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tinsmith.models.patching import (
    attention,
    attention_probes,
    checkpointing,
    loss,
    probing,
    replaying,
    rotary,
    samples,
)
from tinsmith.nn import adapter_layers
from tinsmith.nn.embedding_gradient import sum_lookups_in_fp32

_FILES: list[Any] = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
_PARTS = [each for each in _FILES if hasattr(each, "KIND")]
_KINDS = dict.fromkeys(
    ("attention", "rope", "rms_norm", "glu", *(each.KIND for each in _PARTS), "loss", "adapter", "replay")
)
_NO_INTERFACE = "it does not use transformers' attention interface; if it calls torch's, use tinsmith.replace_sdpa()"
_NO_LAYERS = "it has none of the layers that transformers can checkpoint"
_ROUNDED_FREQUENCIES = (
    "casting the whole model has rounded its RoPE frequencies to 16 bits, which shifts the phases of distant "
    "positions; give from_pretrained the dtype instead"
)


@dataclass(frozen=True)
class Part:
    """One piece of a model that `patch` looked at."""

    kind: str
    module: str
    reason: str = ""  # why it was left


@dataclass(frozen=True)
class PatchReport:
    """The parts of a model that now run on Tinsmith's ops, and those that were left as they were.

    `str(report)` counts the fused parts by kind, and has a line for each reason and each note.

    Attributes:
        fused: The parts that were patched. Each has a `kind`, such as "attention", "rope", "rms_norm", "glu", "loss",
            "adapter" or "replay", and a `module`, which is its name in `model.named_modules()`.
        left: The parts that were not. Each also has a `reason`.
        notes: Advice about the model, such as that a cast has rounded its RoPE frequencies.
    """

    fused: tuple[Part, ...]
    left: tuple[Part, ...]
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        counts = Counter(part.kind for part in self.fused)
        lines = ["fused: " + (", ".join(f"{kind} ({counts[kind]})" for kind in _KINDS if counts[kind]) or "nothing")]
        alike: dict[tuple[str, str], list[str]] = {}
        for part in self.left:
            alike.setdefault((part.kind, part.reason), []).append(part.module or "the model")
        for (kind, reason), (first, *others) in alike.items():
            lines.append(f"left: {kind} in {first}{f' and {len(others)} more' if others else ''}: {reason}")
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def patch(model: nn.Module, *, keep_logits: bool = False, replay: bool = False) -> PatchReport:
    """`tinsmith.patch` for a transformers model, or for any module that holds some."""
    modules = list(_modules_with_owners(model))
    parts = _fuse_attention(model, modules)
    for name, module, owner in modules:
        if (reason := rotary.fuse_rope(module, owner)) is not None:
            parts.append(Part("rope", name, reason))
        parts += [Part(each.KIND, name, each.fuse(module) or "") for each in _PARTS if each.is_candidate(module)]
        if adapter_layers.patch_adapter(module):
            parts.append(Part("adapter", name))
        if module is owner and loss.has_language_head(module):
            parts.append(Part("loss", name, loss.fuse_loss(module, keep_logits=keep_logits) or ""))
    sum_lookups_in_fp32(model)
    if replay:
        parts += [Part("replay", name) for name in replaying.replay_layers(model)] or [Part("replay", "", _NO_LAYERS)]
    fused = tuple(part for part in parts if not part.reason)
    if fused:
        _mark_samples(modules, fused)
        for outermost in _outermost_models(model):
            checkpointing.patch_checkpointing(outermost)
            attention.patch_paged_cache(outermost)
    rounded = any(rotary.has_rounded_frequencies(module) for _, module, _ in modules)
    return PatchReport(fused, tuple(part for part in parts if part.reason), (_ROUNDED_FREQUENCIES,) if rounded else ())


def _mark_samples(modules: list[tuple[str, Any, Any]], fused: tuple[Part, ...]) -> None:
    kinds = {each.KIND for each in _PARTS if getattr(each, "READS_SEQ_IDX", False)}
    mixing, attending = ({part.module for part in fused if part.kind in each} for each in (kinds, {"attention"}))
    owned: dict[Any, dict[str, nn.Module]] = {}
    for name, module, owner in modules:
        owned.setdefault(owner, {})[name] = module
    for owner, own in owned.items():
        attends = any(getattr(own[name], "is_causal", False) for name in own.keys() & attending)
        if owner is not None:
            samples.mark_samples(owner, own.values(), {own[name] for name in own.keys() & mixing}, attends=attends)


def _modules_with_owners(model: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """Each module, with its name and the innermost transformers model that it is in, if any."""
    owners: dict[str, PreTrainedModel | None] = {}
    for name, module in model.named_modules():
        owners[name] = module if isinstance(module, PreTrainedModel) else owners.get(name.rpartition(".")[0])
        yield name, module, owners[name]


def _outermost_models(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def _fuse_attention(model: nn.Module, modules: list[tuple[str, Any, Any]]) -> list[Part]:
    users = [entry for entry in modules if entry[2] is not None and attention_probes.uses_interface(entry[1])]
    if not users:
        return [Part("attention", "", _NO_INTERFACE)]
    # The choice is stored in a configuration, so it holds for all the modules that share one, or for none.
    obstacles: dict[int, str] = {}
    implementation_for = functools.cache(attention_probes.implementation_for)
    for _, module, owner in users:
        if reason := attention_probes.obstacle(module, owner) or (
            "" if implementation_for(owner) else probing.differs(owner)
        ):
            obstacles.setdefault(id(getattr(module, "config", None)), reason)
    parts = [Part("attention", name, obstacles.get(id(getattr(each, "config", None)), "")) for name, each, _ in users]
    chosen = [(module, owner) for (_, module, owner), part in zip(users, parts, strict=True) if not part.reason]
    if not obstacles:
        chosen += [(outer, outer) for outer in _outermost_models(model) if attention_probes.suits_outer_model(outer)]
    if any(module.config._attn_implementation != implementation_for(owner) for module, owner in chosen):
        _copy_configurations(model)
        for module, owner in chosen:
            # The public setter would also reach those parts of a composite model that were left.
            module.config._attn_implementation_internal = implementation_for(owner)
    return parts


def _copy_configurations(model: nn.Module) -> None:
    """Gives the model its own, since another model may have been built from the same objects."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                setattr(module, name, copy.deepcopy(value, copies))
