"""The gated delta rule: the linear attention of Qwen3.5 and its kin."""

from tinsmith.ops.gated_delta.interface import gated_delta as gated_delta
