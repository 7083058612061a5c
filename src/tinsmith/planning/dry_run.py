"""What a run holds at its peak, from a forward and backward pass on torch's meta device, which has no memory.

The pass runs the code that training runs, so it follows any model, adapter or checkpointing without a formula for each.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tinsmith.allocators import OVERHEADS
from tinsmith.backends import use_backend
from tinsmith.models.sharded_loading import loads_in_shards
from tinsmith.nn.deferred import DeferredParameter
from tinsmith.ops.attention import replace_sdpa
from tinsmith.ops.cross_entropy_chunks import logit_bytes
from tinsmith.ops.gated_delta.kernel import workspace_bytes
from tinsmith.ops.quantization.trainable import Int8Weight, as_stored
from tinsmith.optim.accumulation import reduces_in_fp32, residual_bytes
from tinsmith.optim.offload_file import buffer_bytes
from tinsmith.planning.tapes import LayerUse, LayerWatch
from tinsmith.runs.optimizers import factor_bytes, moment_bytes
from tinsmith.runs.settings import Settings

_DDP_BUCKET_BYTES = 25 << 20  # torch's default


class ActivationPeaks(NamedTuple):
    """The most bytes that a pass holds at once, beside the weights and the optimizer's state."""

    releasing: int  # if each gradient is freed once it is complete
    keeping: int  # if all are kept for the step
    clipping: int  # if each is freed, once a clipped copy has been made of it
    layer: LayerUse = LayerUse()


def dry_run(
    model: nn.Module,
    loss_of: Callable[[], Tensor],
    device_type: str,
    fp32_matmuls: bool = False,
    layers: Sequence[nn.Module] = (),
) -> ActivationPeaks:
    """`loss_of` runs the forward pass of `model`, which is on the meta device, as it would on a `device_type`.

    `fp32_matmuls` says that bf16 matmuls are made from fp32 copies there. `layers` are those that may be replayed.
    """
    with ExitStack() as stack:
        watch = LayerWatch(layers, stack)
        tracker = _MemoryTracker(device_type, fp32_matmuls, watch)
        stack.enter_context(use_backend("auto"))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if device_type != "mps":  # there, as on the meta device, torch's attention stores its scores
            stack.callback(replace_sdpa().remove)
        for parameter in model.parameters():
            if parameter.requires_grad:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(tracker.release))
        with torch.enable_grad(), tracker:
            loss_of().backward()
    return ActivationPeaks(tracker.releasing, tracker.keeping, max(tracker.releasing, tracker.clipping), watch.use)


class _MemoryTracker(TorchDispatchMode):
    def __init__(self, device_type: str, fp32_matmuls: bool, watch: LayerWatch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.releasing = self.keeping = self.clipping = 0
        self._device_type, self._fp32_matmuls, self._watch = device_type, fp32_matmuls, watch
        self._held = self._released = 0

    def release(self, parameter: Tensor) -> None:
        self.clipping = max(self.clipping, self._held + parameter.nbytes)
        self._released += parameter.nbytes
        parameter.grad = None

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            # Models look at values to ask whether all of a mask or of the positions is as usual.
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        result = func(*args, **(kwargs or {}))
        for key in (made := _storages(result)).keys() - _storages((args, kwargs)).keys():
            self._held += made[key].nbytes()
            weakref.finalize(made[key], self._free, made[key].nbytes())
        held = self._held + self._workspace(func, args, result)
        self._watch.see(held)
        self.releasing, self.keeping = max(self.releasing, held), max(self.keeping, held + self._released)
        return result

    def _workspace(self, func: Any, args: tuple[Any, ...], result: Any) -> int:
        """What an op uses within itself, where that is large."""
        widening = 2 * self._fp32_matmuls  # fp32 beside bf16
        if func is torch.ops.tinsmith.linear_cross_entropy.default:
            hidden, head = args[:2]
            logits = logit_bytes(len(hidden), head, self._device_type)
            # A CPU keeps the head's gradient of a single chunk in bf16, where the meta device has made it in fp32.
            is_single = logits >= len(hidden) * len(head) * head.element_size()
            return logits + widening * int(logits + head.nbytes // (1 + is_single))
        if func is torch.ops.tinsmith.gated_delta.default:
            return workspace_bytes(args[1], args[2], backward=False)
        if func is torch.ops.tinsmith.gated_delta_backward.default:
            return workspace_bytes(args[3], args[4], backward=True)
        if func is torch.ops.tinsmith.expert_matmul.default and isinstance(args[2], Int8Weight):
            return args[2].nbytes
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            return widening * sum(each.nbytes for each in (*args, result) if isinstance(each, Tensor))
        return 0

    def _free(self, size: int) -> None:
        self._held -= size


def _storages(tree: object) -> dict[int, torch.UntypedStorage]:
    storages = [
        as_stored(leaf).untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta
    ]
    return {id(storage): storage for storage in storages}


@dataclass(frozen=True)
class MemoryUse:
    """Bytes in one process. The first four add up to the peak of the tensors, and the total has all but the disk's."""

    weights: int
    state: int
    gradients: int
    activations: int  # what they add to the peak: gradients are made as activations are freed
    allocator: int
    process: int
    state_on_disk: int
    tapes: int = 0  # what replaying the layers adds

    @property
    def peak(self) -> int:
        return self.weights + self.state + self.gradients + self.activations

    @property
    def total(self) -> int:
        return self.peak + self.tapes + self.allocator + self.process


def memory_use(
    model: nn.Module, peaks: ActivationPeaks | None, settings: Settings, device: str, processes: int, in_backward: bool
) -> MemoryUse:
    """In each of so many `processes` on a `device` of that type. Without `peaks`, activations are left out."""
    shards, offloads = processes if settings.parallel == "fsdp" else 1, settings.offload_dir is not None
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = _bytes_in_memory(model)
    gradients = sum(parameter.nbytes for parameter in trained)
    state = moment_bytes(trained, settings) // shards
    releasing, keeping, clipping, _ = peaks or ActivationPeaks(0, 0, 0)
    loaded = 0 if loads_in_shards(model) else weights
    reduced = 2 * (_DDP_BUCKET_BYTES + max((parameter.nbytes for parameter in trained), default=0))  # two buckets
    if shards > 1:
        whole = _gathered(model, weights)
        reduced = whole * gradients // weights
        weights, gradients = weights // shards + whole, gradients // shards + reduced
    if reduces_in_fp32(processes) and any(parameter.dtype == torch.bfloat16 for parameter in trained):
        gradients += 2 * min(reduced, gradients)
    gradients += sum(residual_bytes(parameter, settings.grad_accum) for parameter in trained) // shards
    if in_backward:
        gradients = max((parameter.nbytes for parameter in trained), default=0)
        passing = clipping if settings.clipping_norm else releasing
    elif settings.grad_accum > 1 or processes > 1:  # DDP's buckets outlive the step
        passing = gradients + releasing
    else:
        passing = keeping
    held = buffer_bytes(state, host=device in ("cpu", "mps")) if offloads and state else state
    held += factor_bytes(trained, settings)
    activations = max(0, passing - gradients, loaded - weights - held - gradients)
    overhead = OVERHEADS.get(device, OVERHEADS["cuda"])
    slack = overhead.slack(weights + held, gradients + activations)
    return MemoryUse(weights, held, gradients, activations, slack, overhead.process, state if offloads else 0)


def _bytes_in_memory(module: nn.Module) -> int:
    held = (each for each in module.parameters() if not isinstance(each, DeferredParameter))
    return sum(as_stored(tensor).nbytes for tensor in (*held, *module.buffers()))


def _gathered(model: nn.Module, weights: int) -> int:
    """FSDP holds whole what is in no block, the block that runs, and the one that it fetches meanwhile."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    inner = {id(part) for each in lists for block in each for part in block.modules()}
    blocks = [block for each in lists if id(each) not in inner for block in each]
    sizes = sorted(map(_bytes_in_memory, blocks))
    return max(0, weights - sum(sizes[:-2]))
