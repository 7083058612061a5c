"""How a run takes a transformer's blocks: each may be recomputed in the backward pass, and replayed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.nn.checkpoint import checkpoint
from tinsmith.nn.instances import override_methods
from tinsmith.replay.layers import Layers, most_elements

_TAPES = "__tinsmith_replay__"  # which a snapshot passes over
# Of the limit on a language model's layer. With its modulations and gates, a block makes far more calls.
REPLAYED_SHARE = 2


def blocks_of(transformer: nn.Module) -> list[nn.Module]:
    return [block for each in transformer.children() if isinstance(each, nn.ModuleList) for block in each]


def checkpoint_blocks(blocks: Sequence[Any]) -> None:
    """Each is then recomputed while its `gradient_checkpointing` is set, as in transformers."""
    for block in blocks:
        override_methods(block, _passes)
        block.gradient_checkpointing = True


def replay_blocks(blocks: Sequence[nn.Module]) -> Layers:
    """In training passes of one image, where the host would be slower than the device."""
    tapes = Layers(lambda _: False, graphs=False, share=REPLAYED_SHARE)
    for block in blocks:
        override_methods(block, _passes)
        vars(block)[_TAPES] = tapes
    return tapes


def _passes(base: Any) -> dict[str, Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        count, names, inputs = len(args), tuple(kwargs), (*args, *kwargs.values())

        def run(*given: Any) -> Any:
            return base.forward(self, *given[:count], **dict(zip(names, given[count:], strict=True)))

        def eager(*given: Any) -> Any:
            return checkpoint(run, *given) if self.gradient_checkpointing else run(*given)

        def joined(*given: Any) -> tuple[Tensor, int | None]:
            """A tape has one result that takes a gradient, so the text goes in front of the image."""
            result = eager(*given)
            return (result, None) if isinstance(result, Tensor) else (torch.cat(result, 1), result[0].shape[1])

        image, tapes = inputs[0], vars(self).get(_TAPES)
        gains = len(image) == 1 and image.numel() <= REPLAYED_SHARE * most_elements(image.device.type)
        if tapes is None or not gains or not torch.is_grad_enabled():
            return eager(*inputs)
        with tapes.gate:
            result, length = tapes.run(self, joined, (count, names), inputs, {})
        return result if length is None else result.split([length, result.shape[1] - length], 1)

    return {"forward": forward, "gradient_checkpointing": False}
