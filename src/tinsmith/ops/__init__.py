"""Fused training ops, each with its backward pass."""

from tinsmith.ops.attention import attention as attention
from tinsmith.ops.attention import scaled_dot_product_attention as scaled_dot_product_attention
from tinsmith.ops.causal_conv import causal_conv as causal_conv
from tinsmith.ops.cross_entropy import linear_cross_entropy as linear_cross_entropy
from tinsmith.ops.gated_delta import gated_delta as gated_delta
from tinsmith.ops.gated_rms_norm import gated_rms_norm as gated_rms_norm
from tinsmith.ops.glu import glu as glu
from tinsmith.ops.rms_norm import rms_norm as rms_norm
from tinsmith.ops.rope import rope as rope

__all__ = [name for name, value in globals().items() if callable(value)]
