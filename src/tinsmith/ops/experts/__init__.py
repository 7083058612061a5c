"""Private: the ops of a mixture of experts. None waits for the device, and no shape depends on the routing.

A pair is one of a token's choices of an expert. Activations stay in the tokens' order, as `[tokens, choices, width]`.
"""

from tinsmith.ops.experts.combine import combine
from tinsmith.ops.experts.combined_matmul import combined_matmul
from tinsmith.ops.experts.glu import Gate, expert_glu
from tinsmith.ops.experts.matmul import ExpertWeight, expert_matmul, quantized_expert_matmul
from tinsmith.ops.experts.sort import Routing, sort_pairs

__all__ = [
    "ExpertWeight",
    "Gate",
    "Routing",
    "combine",
    "combined_matmul",
    "expert_glu",
    "expert_matmul",
    "quantized_expert_matmul",
    "sort_pairs",
]
