"""What a run holds at its peak, by kind."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from tinsmith.optim.offload_file import buffer_bytes
from tinsmith.optim.state import state_bytes
from tinsmith.planning.dry_run import ActivationPeaks


class UpdateOptions(NamedTuple):
    """How the weights are updated, as far as memory goes."""

    state_bits: int
    moments: int
    in_backward: bool = False
    accumulates: bool = False
    offloads: bool = False
    shards: int = 1
    shares_host_memory: bool = True
    clips: bool = False


@dataclass(frozen=True)
class MemoryUse:
    """Bytes in one process. The first four add up to the peak."""

    weights: int
    state: int
    gradients: int
    activations: int  # what they add to the peak: gradients are made as activations are freed
    state_on_disk: int

    @property
    def peak(self) -> int:
        return self.weights + self.state + self.gradients + self.activations


def memory_use(model: nn.Module, peaks: ActivationPeaks | None, update: UpdateOptions) -> MemoryUse:
    """Without `peaks`, activations are left out."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    gradients = sum(parameter.nbytes for parameter in trained)
    state = sum(state_bytes(each.numel(), update.state_bits, update.moments) for each in trained) // update.shards
    releasing, keeping, clipping = peaks or (0, 0, 0)
    loaded = weights  # a model is sharded only once it is whole
    if update.shards > 1:
        whole = _gathered(model, weights)
        weights, gradients = (size // update.shards + whole * size // loaded for size in (weights, gradients))
    if update.in_backward:
        gradients = max((parameter.nbytes for parameter in trained), default=0)
        passing = clipping if update.clips else releasing
    elif update.accumulates or update.shards > 1:
        passing = gradients + releasing
    else:
        passing = keeping
    held = buffer_bytes(state, host=update.shares_host_memory) if update.offloads else state
    activations = max(0, passing - gradients, loaded - weights - held - gradients)
    return MemoryUse(weights, held, gradients, activations, state if update.offloads else 0)


def _gathered(model: nn.Module, weights: int) -> int:
    """FSDP holds whole what is in no block, the block that runs, and the one that it fetches meanwhile."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    inner = {id(part) for each in lists for block in each for part in block.modules()}
    blocks = [block for each in lists if id(each) not in inner for block in each]
    sizes = sorted(sum(tensor.nbytes for tensor in (*block.parameters(), *block.buffers())) for block in blocks)
    return max(0, weights - sum(sizes[:-2]))
