"""An int8 output head. Beside quantized layers, a 16-bit one can be half of all that a decoding step reads."""

import functools
from typing import Any

from torch import Tensor, nn

from tinsmith.nn.quantized import QuantizedLinear
from tinsmith.ops.quantization import quantize_weight
from tinsmith.ops.quantization.format import BLOCK
from tinsmith.ops.quantization.portable import int8_steps
from tinsmith.ops.quantization.weights import is_quantizable

_SCHEME = "int8"  # whatever the layers have: a head's errors go straight into the logits
_ZERO = 128  # the code


def quantize_head(model: Any) -> None:
    """An embedding that is tied to the head looks its rows up in the same bytes. An adapted head stays as it is."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or type(head.weight) is not nn.Parameter or not is_quantizable(head.weight):
        return
    sharing = [each for each in model.modules() if each is not head and each._parameters.get("weight") is head.weight]
    is_table = all(isinstance(each, nn.Embedding) and each.max_norm is None for each in sharing)
    if sharing and not (is_table and head.in_features % BLOCK == 0):
        return  # the floats would have to stay beside the bytes
    QuantizedLinear.convert(head, quantize_weight(head.weight, _SCHEME), _SCHEME)
    for table in sharing:
        _TiedEmbedding.convert(table, head)


class _TiedEmbedding(nn.Embedding):
    """It takes the place of `nn.Embedding` among a layer's classes, so a subclass that scales its rows still does."""

    head: QuantizedLinear
    steps: Tensor  # [rows, blocks, 1]: what one code is worth

    @classmethod
    def convert(cls, table: Any, head: Any) -> None:
        del table.weight
        # Without what `patch` has given it for training, which would call `nn.Embedding` directly.
        original: Any = getattr(table, "_tinsmith_original", table.__class__)
        table.__class__ = _with_tied_rows(original)
        vars(table)["head"] = head  # which is not its child
        steps = int8_steps(head.quantized, head.layout).view(head.out_features, -1, 1)
        table.register_buffer("steps", steps, persistent=False)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.head.weight

    def forward(self, input: Tensor) -> Tensor:
        head, rows = self.head, input.flatten()
        codes = head.layout.codes(head.quantized).view(head.out_features, -1, BLOCK).index_select(0, rows)
        values = (codes - float(_ZERO)) * self.steps.index_select(0, rows)
        return values.to(head.weight_dtype).view(*input.shape, head.in_features)


@functools.cache
def _with_tied_rows(kind: type) -> type:
    bases = (_TiedEmbedding,) if kind is nn.Embedding else (kind, _TiedEmbedding)
    return type(kind.__name__, bases, {"_tinsmith_original": kind})  # which a probe's stand-in has
