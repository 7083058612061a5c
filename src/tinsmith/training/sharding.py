"""A model under FSDP2: reading each process's rows, sharding the layers, and gathering them to be saved."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from tinsmith.devices import release_cache
from tinsmith.nn.deferred import DeferredParameter
from tinsmith.optim.accumulation import reduces_in_fp32
from tinsmith.processes import Processes


def is_sharded(tensor: Tensor) -> bool:
    """FSDP2's tensors are cut along their first axis, as `torch.chunk` cuts. Their module is slow to import."""
    return hasattr(tensor, "device_mesh")


def own_part(tensor: Any) -> Tensor:
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part


def own_rows(whole: Tensor, like: Any) -> Tensor:
    """The part of `whole` that this process holds of `like`."""
    if not is_sharded(like):
        return whole
    rows = -(-len(whole) // like.device_mesh.size())
    return whole[like.device_mesh.get_local_rank() * rows :][:rows]


def shard(root: nn.Module, model: nn.Module, device: torch.device, processes: Processes) -> set[str]:
    """Shards the `model` in `root`, a layer at a time. Returns the names of the weights that saving does not need."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (processes.count,))
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32 if reduces_in_fp32(mesh.size()) else None)
    blocks, unsaved = list(_blocks(model)), set()
    if hasattr(model, "peft_config"):
        in_blocks = {id(each) for block in blocks for each in block.parameters() if _is_unread_base(each)}
        unsaved = {name for name, each in model.named_parameters() if id(each) in in_blocks}
    on_disk: set[nn.Parameter] = {each for each in model.parameters() if _is_unread_base(each) and each.is_table}
    for module in (*blocks, root):
        _read_own_rows(module, on_disk, processes)
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=on_disk)
        release_cache(device)  # or the gaps that whole layers leave between the shards would add up
    return unsaved


@contextmanager
def gathered(model: nn.Module, processes: Processes, left: Collection[str]) -> Iterator[None]:
    """Within it the main process's model has whole weights on the host, but for those that are named in `left`."""
    wholes: dict[Tensor, nn.Parameter] = {}
    needed = (each for name, each in model.named_parameters() if name not in left)
    for parameter in filter(is_sharded, needed):
        whole = parameter.detach().full_tensor()  # type: ignore[attr-defined]
        if processes.is_main:
            wholes[parameter] = nn.Parameter(whole.cpu(), parameter.requires_grad)
    places = [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter in wholes
    ]
    for module, name, parameter in places:
        setattr(module, name, wholes[parameter])
    try:
        yield
    finally:
        for module, name, parameter in places:
            setattr(module, name, parameter)


def _is_unread_base(parameter: Tensor) -> TypeGuard[DeferredParameter]:
    return isinstance(parameter, DeferredParameter) and not parameter.requires_grad


def _read_own_rows(module: nn.Module, left: Collection[Tensor], processes: Processes) -> None:
    """Fills the deferred weights with the rows that FSDP2 keeps. It drops the others, which are never set."""
    for parameter in module.parameters():
        if isinstance(parameter, DeferredParameter) and parameter not in left:
            count = -(-len(parameter) // processes.count)
            own, values = (
                slice(processes.rank * count, (processes.rank + 1) * count),
                parameter.new_empty(parameter.shape),
            )
            values[own] = parameter.read(own)
            parameter.fill(values)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules: a model's layers."""
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        yield from (child,) if is_block else _blocks(child)
