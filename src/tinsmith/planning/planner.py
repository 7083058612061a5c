"""Turns a run's settings into the memory that it needs, and makes the choices that were left open."""

import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from tinsmith import devices
from tinsmith.allocators import OVERHEADS, metal_share
from tinsmith.errors import Setting
from tinsmith.models.loading import keep_activations
from tinsmith.planning.dry_run import ActivationPeaks, MemoryUse, dry_run, memory_use
from tinsmith.planning.streaming import StreamUse, all_blocks, fewest_within, stream_uses
from tinsmith.planning.tapes import LayerUse
from tinsmith.precision import choose_precision
from tinsmith.processes import launched
from tinsmith.runs.settings import Settings
from tinsmith.sizes import GIB

Changes = dict[str, Any]  # to the fields of `Settings`

# The rest is for other programs.
_COMFORTABLE_SHARE = 0.75
_AMPLE_SHARE = 0.85  # up to which layers are kept, and not recomputed
_ROOMY_SHARE = 0.95  # up to which CUDA graphs may take memory
# Stepping in the backward pass costs a launch for each parameter, which a smaller saving does not pay for.
_WORTHWHILE_SHARE = 0.9
# A pass of so many tokens keeps a device busy, so splitting down to it costs less than checkpointing.
_BUSY_TOKENS = 2048
# Of its tensors, what a run that must stream leaves free besides. One more layer to read costs it little.
_STREAMING_MARGIN = 0.15


@dataclass(frozen=True)
class Budget:
    """The memory that a run may use."""

    size: int
    source: str  # ends the phrase "the 21.3 GiB ..."
    taken: int = 0  # by other programs, which may yet give it back
    is_a_card: bool = False  # whose host has a memory of its own

    def charge(self, needs: MemoryUse) -> int:
        """What of a run's total counts against it."""
        return needs.total - self.is_a_card * needs.process


def device_budget(device: torch.device, local_processes: int = 1) -> Budget:
    size = devices.usable_memory(device)
    source = "that Metal recommends here" if device.type == "mps" else f"of {device} ({devices.device_name(device)})"
    if local_processes > 1 and device.type != "cuda":  # on CUDA, each process has a card of its own
        return Budget(size // local_processes, f"that each of {local_processes} processes has on {device}")
    if device.type == "cuda":
        taken = size - torch.cuda.mem_get_info(device)[0] - torch.cuda.memory_reserved(device)
        return Budget(size, source, taken, is_a_card=True)
    return Budget(size, source)


def mac_budget(memory: int) -> Budget:
    size = f"{memory / GIB:g}"
    article = "an" if size.startswith("8") or size in ("11", "18") else "a"
    return Budget(metal_share(memory), f"that Metal grants on {article} {size} GB Mac")


@dataclass(frozen=True, eq=False)
class MetaStep:
    """A model on the meta device, set up as for training, and its loss on a batch of the largest size."""

    model: nn.Module
    loss: Callable[[], Tensor]
    host_bytes: int = 0  # that the run keeps beside the model, such as its tokenizer
    layers: Sequence[nn.Module] = ()  # each of which can be replayed, or checkpointed
    streamable: nn.Module | None = None  # the part whose blocks can stream, if not the whole model
    earlier_bytes: int = 0  # the tensors of a phase before the model loads, such as a vision tower's
    replayed_share: int = 1  # of the usual limit on the input of a layer that is replayed
    has_graphs: bool = True
    convolves: bool = False  # at any time in the run


class Workload(Protocol):
    """What planning needs from a kind of model."""

    @property
    def can_checkpoint(self) -> bool: ...

    @property
    def can_shard(self) -> bool: ...

    @property
    def splits(self) -> bool:
        """Whether a batch may take several passes."""

    @property
    def length(self) -> int:
        """Of the longest row, if it `splits`."""

    def meta_step(self, settings: Settings, dtype: torch.dtype, rows: int, checkpoints: bool) -> MetaStep:
        """Build the model on the meta device, with a batch of `rows` of the largest size."""

    def describe_batch(self, settings: Settings) -> str: ...

    def smaller_rows(self) -> Iterator[Changes]:
        """Ever smaller ones: fewer tokens, or fewer pixels."""


@dataclass(frozen=True)
class Choice:
    checkpoints: bool
    steps_in_backward: bool
    needs: MemoryUse
    knows_activations: bool
    pass_rows: int | None = None  # how many of the longest rows one process takes in a pass, if not its whole share
    layer: LayerUse = LayerUse()  # noqa: RUF009
    kept_layers: int = 0  # that are not recomputed, although it `checkpoints`
    replays: bool = False
    graphs: bool = False
    stream: StreamUse = StreamUse()  # noqa: RUF009
    earlier_bytes: int = 0  # as `MetaStep` has them

    def streaming(self, use: StreamUse) -> "Choice":
        """From a choice that keeps all its weights in memory."""
        needs = replace(self.needs, weights=self.needs.weights - use.saved, process=self.needs.process + use.host)
        return replace(self, needs=_at_least(needs, self.earlier_bytes), stream=use)


class Fit(NamedTuple):
    needs: MemoryUse
    bytes_read: int  # of streamed weights, at each step


def _at_least(needs: MemoryUse, peak: int) -> MemoryUse:
    return replace(needs, activations=needs.activations + max(peak - needs.peak, 0))


class Planner:
    def __init__(self, workload: Workload, budget: Budget, device: torch.device, processes: int = 1) -> None:
        """`device` need not exist: only its kind is asked for."""
        self.workload, self.budget, self.device, self.processes = workload, budget, device, processes
        self._meta_step = functools.cache(workload.meta_step)
        self._peaks = functools.cache(self._dry_run)
        self._stream_uses = functools.cache(self._count_streams)

    def choose(self, settings: Settings) -> Choice:
        """The fastest way that leaves memory to spare, or else the leanest. None of them changes a result."""
        choice, ample = self._choose_passes(settings), _AMPLE_SHARE * (self.budget.size - self.budget.taken)
        is_open = choice.checkpoints and choice.knows_activations and settings.activation_checkpointing == "auto"
        if is_open and self.budget.charge(choice.needs) < ample:
            choice = self._keeping_layers(self._in_passes(settings, choice.pass_rows), choice, ample)
        if self.budget.charge(choice.needs) > self.budget.size:
            choice = self._streaming_within(settings, choice, self.budget.size - self.budget.taken)
        if (
            settings.replay == "off"
            or settings.trains_int8
            or choose_precision(self.device, settings.dtype).fp32_matmuls
        ):
            return choice
        step = self._step_for(self._in_passes(settings, choice.pass_rows), choice.checkpoints)
        layer, charge = choice.layer, self.budget.charge(choice.needs)
        # A replayed layer hands over its gradients together, and its first replay is held against a second set.
        tapes = 2 * layer.gradients
        gains = layer.gains(self.device.type, rows_vary=self.workload.splits, share=step.replayed_share)
        if not gains or charge + tapes > self.budget.size:
            return choice
        room = _ROOMY_SHARE * (self.budget.size - self.budget.taken) - charge - tapes
        for_graphs = layer.graph_bytes(rows_vary=self.workload.splits)
        # Under FSDP2 the weights move, and a graph is tied to their addresses. Layers that stream wait for the disk.
        is_fixed = settings.parallel != "fsdp" and not choice.stream.layers
        graphs = self.device.type == "cuda" and step.has_graphs and is_fixed and for_graphs <= room
        needs = replace(choice.needs, tapes=tapes + graphs * for_graphs)
        return replace(choice, needs=needs, replays=True, graphs=graphs)

    def _choose_passes(self, settings: Settings) -> Choice:
        comfortable = _COMFORTABLE_SHARE * (self.budget.size - self.budget.taken)
        tried = []

        def cost(choice: Choice) -> int:
            return self.budget.charge(choice.needs)

        for checkpoints, pass_rows in self._ways(settings):
            way = self._in_passes(settings, pass_rows)
            choice = self.estimate(way, checkpoints, settings.step_in_backward == "on")
            if self._may_step_in_backward(way):
                leaner = self.estimate(way, checkpoints, True)
                saves = leaner.needs.peak <= _WORTHWHILE_SHARE * choice.needs.peak
                is_usual = settings.optimizer == "adafactor" and settings.method == "full"
                if saves or is_usual or comfortable < cost(choice) > cost(leaner):
                    choice = leaner
            tried.append(replace(choice, pass_rows=pass_rows))
            if choice.knows_activations and cost(choice) <= comfortable:
                return tried[-1]
        tried = [each for each in tried if each.checkpoints == checkpoints]
        if not choice.knows_activations:
            share, length = -(-settings.batch_size // self.processes), self.workload.length
            return next((each for each in tried if (each.pass_rows or share) * length <= _BUSY_TOKENS), tried[-1])
        # More passes are slower, so they must save something.
        least = min(map(cost, tried))
        enough = max(least, min(least / _WORTHWHILE_SHARE, self.budget.size))
        return next(each for each in tried if cost(each) <= enough)

    def _streaming_within(self, settings: Settings, choice: Choice, size: int) -> Choice:
        """Where that is left open, streams no more layers than it must. It is the last of the ways."""
        if settings.stream_weights != "auto" or settings.obstacle_to_streaming:
            return choice

        def cost(use: StreamUse) -> float:
            needs = choice.streaming(use).needs
            return self.budget.charge(needs) + _STREAMING_MARGIN * needs.peak

        way = self._in_passes(settings, choice.pass_rows)
        return choice.streaming(fewest_within(self._stream_uses(self._step_for(way, choice.checkpoints)), cost, size))

    def bytes_read_per_step(self, settings: Settings, choice: Choice) -> int:
        """Of streamed weights, by one process, if every batch takes as many passes as the largest."""
        return choice.stream.both * self._in_passes(settings, choice.pass_rows).grad_accum

    def _keeping_layers(self, settings: Settings, leanest: Choice, size: float) -> Choice:
        """Recomputes no more layers than it must to stay within `size`.

        Each layer that is kept costs at least as much as the one before. So a straight line from none to all of them
        overstates the need, and one dry run nearly always confirms its answer.
        """
        charge, in_backward = self.budget.charge, leanest.steps_in_backward
        kept, tried = leanest.layer.layers, self.estimate(settings, False, in_backward)
        while kept and (cost := charge(tried.needs)) > size:
            kept = int(kept * (size - charge(leanest.needs)) / (cost - charge(leanest.needs)))
            tried = self.estimate(settings, True, in_backward, kept_layers=kept)
        return replace(tried, pass_rows=leanest.pass_rows) if kept and tried.knows_activations else leanest

    def fits(self, settings: Settings, size: int) -> Fit | None:
        """The least that the settings can do with, if that is within `size`. Layers stream only as far as they must."""
        found: list[Fit] = []
        charge = self.budget.charge
        checkpoints, fewest_rows = self._ways(settings)[-1]
        for way in dict.fromkeys([self._in_passes(settings, fewest_rows), settings]):
            in_backward = way.step_in_backward == "on" or self._may_step_in_backward(way)
            estimate = functools.partial(self.estimate, way, checkpoints, in_backward)
            least = self._streaming_within(way, estimate(with_activations=False), 0)
            if (in_backward or not found) and charge(least.needs) <= size:
                choice = estimate()
                choice = self._streaming_within(way, choice, size) if charge(choice.needs) > size else choice
                found.append(Fit(choice.needs, self.bytes_read_per_step(way, choice)))
        fitting = (each for each in found if charge(each.needs) <= size)
        return min(fitting, key=lambda each: (each.bytes_read, charge(each.needs)), default=None)

    def estimate(
        self,
        settings: Settings,
        checkpoints: bool,
        in_backward: bool,
        *,
        with_activations: bool = True,
        kept_layers: int = 0,
    ) -> Choice:
        if self.processes > 1:
            settings.check_distributed(self.device.type)
        meta_step = self._step_for(settings, checkpoints)
        fp32_matmuls = choose_precision(self.device, settings.dtype).fp32_matmuls
        peaks = self._peaks(meta_step, fp32_matmuls, kept_layers if checkpoints else None) if with_activations else None
        needs = memory_use(meta_step.model, peaks, settings, self.device.type, self.processes, in_backward)
        kernels = meta_step.convolves * OVERHEADS.get(self.device.type, OVERHEADS["cuda"]).convolutions
        needs = replace(needs, process=needs.process + meta_step.host_bytes + kernels)
        needs = _at_least(needs, meta_step.earlier_bytes)
        choice = Choice(
            checkpoints,
            in_backward,
            needs,
            peaks is not None,
            layer=peaks.layer if peaks else LayerUse(len(meta_step.layers)),
            kept_layers=kept_layers,
            earlier_bytes=meta_step.earlier_bytes,
        )
        return choice.streaming(all_blocks(self._stream_uses(meta_step))) if settings.stream_weights == "on" else choice

    def _step_for(self, settings: Settings, checkpoints: bool) -> MetaStep:
        # Settings that differ only in the update, or in where the weights are, share a dry run.
        plain = replace(settings, state_bits=8, offload_dir=None, step_in_backward="off", grad_accum=1, batch_size=1)
        plain = replace(plain, optimizer="adamw", momentum=None, lr=1.0, min_lr=None, stream_weights="auto")
        rows = -(-settings.batch_size // self.processes)
        return self._meta_step(plain, self.dtype(settings), rows, checkpoints)

    def _count_streams(self, meta_step: MetaStep) -> list[StreamUse]:
        return stream_uses(meta_step.streamable or meta_step.model, self.device.type, frozen_only=True)

    def dtype(self, settings: Settings) -> torch.dtype:
        return choose_precision(self.device, settings.dtype).dtype

    def obstacle_to_stepping_in_backward(self, settings: Settings) -> str | None:
        if self.processes > 1:
            return "several processes must add up their gradients"
        if settings.grad_accum > 1:
            return f"{Setting('grad_accum')} adds them up"
        if settings.step_in_backward == "off":
            return f"{Setting('step_in_backward')} is off"
        return None if settings.clipping_norm is None else "clipping needs the norm of them all"

    def _may_step_in_backward(self, settings: Settings) -> bool:
        return settings.step_in_backward == "auto" and self.obstacle_to_stepping_in_backward(settings) is None

    def _ways(self, settings: Settings) -> list[tuple[bool, int | None]]:
        """Whether to checkpoint, and `Choice.pass_rows`; the fastest first."""
        rows, fewer = -(-settings.batch_size // self.processes), list[int]()
        while self.workload.splits and settings.step_in_backward != "on" and (rows := rows // 2):
            fewer.append(rows)
        is_open = settings.activation_checkpointing == "auto" and self.workload.can_checkpoint
        last = is_open or settings.activation_checkpointing == "on"
        busy = [rows for rows in fewer if rows * self.workload.length >= _BUSY_TOKENS]
        return [(False, rows) for rows in (None, *busy) if is_open] + [(last, rows) for rows in (None, *fewer)]

    def _in_passes(self, settings: Settings, rows: int | None) -> Settings:
        """Settings that need the same memory."""
        if rows is None:
            return settings
        passes = -(-settings.batch_size // (rows * self.processes))
        return replace(settings, batch_size=rows * self.processes, grad_accum=settings.grad_accum * passes)

    def _dry_run(self, meta_step: MetaStep, fp32_matmuls: bool, kept_layers: int | None) -> ActivationPeaks | None:
        if kept_layers is not None:
            keep_activations(meta_step.layers, kept_layers)
        try:
            return dry_run(meta_step.model, meta_step.loss, self.device.type, fp32_matmuls, meta_step.layers)
        # A model whose sizes depend on its values cannot run without any, and fails in its own way.
        except Exception:
            logging.getLogger(__name__).debug("the dry run failed", exc_info=True)
            return None


def planner_here(
    workload: Workload, settings: Settings, device: torch.device | None = None, processes: int | None = None
) -> Planner:
    """For a device of this machine, and by default for the processes that torchrun has started."""
    device = device or devices.device(settings.device)
    processes = processes or launched().count
    if limit := settings.memory_bytes():
        budget = Budget(limit, f"of {Setting('memory_limit')}")
    else:
        budget = device_budget(device, min(processes, int(os.environ.get("LOCAL_WORLD_SIZE", processes))))
    return Planner(workload, budget, device, processes)
