"""Private: the ops of a mixture of experts. None waits for the device, and no shape depends on the routing.

A pair is one of a token's choices of an expert. Activations stay in the tokens' order, as `[tokens, choices, width]`.
"""

from tinsmith.ops.experts.combine import combine
from tinsmith.ops.experts.glu import Gate, expert_glu
from tinsmith.ops.experts.matmul import expert_matmul, quantized_expert_matmul
from tinsmith.ops.experts.sort import Routing, sort_pairs

__all__ = ["Gate", "Routing", "combine", "expert_glu", "expert_matmul", "quantized_expert_matmul", "sort_pairs"]
