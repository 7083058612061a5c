"""`tinsmith.patch`, which hands a model to the code for its library."""

from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel

from tinsmith import split_k
from tinsmith.errors import UsageError
from tinsmith.models import patching


def patch(model: nn.Module, *, keep_logits: bool = False, replay: bool = False) -> patching.PatchReport:
    """Move a model's attention, RoPE, RMSNorm, gated MLPs, loss and adapters onto the fused ops, in place.

    Only this instance changes, and its weights do not. A module that is not known to do the same maths is left alone.

    Args:
        model: A transformers model, with or without peft's wrapper; or a diffusers pipeline, UNet, VAE or transformer.
        keep_logits: Compute the [batch, length, vocab] logits in every training call that has `labels`. By default
            they are computed only if something reads them.
        replay: Record each kind of layer once for each shape, and replay it from C++, which is much faster on short
            rows. A layer that cannot be replayed runs as before, and the reason is printed once.

    Returns:
        A report of what was fused, and of what was left and why. Print it.

    Raises:
        UsageError: `model` is neither a module nor a diffusers pipeline.
    """
    split_k.enable()
    if _is_from_diffusers(model):
        from tinsmith.diffusion.patching import patch_diffusion

        report = patch_diffusion(model)
        unreplayed = [patching.Part("replay", "", "only a run of Tinsmith's own replays an image model")] * replay
        return replace(report, left=(*report.left, *unreplayed))
    if not isinstance(model, nn.Module):
        cause = f"tinsmith.patch takes a model, not a {type(model).__name__}"
        raise UsageError(cause, "of a pipeline, give its .model")
    return patching.patch(model, keep_logits=keep_logits, replay=replay)


def _is_from_diffusers(model: object) -> bool:
    """By the names of classes, since diffusers need not be installed."""
    if isinstance(model, PreTrainedModel) or not (isinstance(model, nn.Module) or hasattr(model, "components")):
        return False
    kinds = {type(each) for each in model.modules()} if isinstance(model, nn.Module) else {type(model)}
    return any(base.__module__.startswith("diffusers.") for kind in kinds for base in kind.__mro__)
