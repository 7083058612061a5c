"""The devices, and the self-test of every kernel on them."""

import pkgutil
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

from tinsmith import devices, ops, optim
from tinsmith.backends import current_backend
from tinsmith.doctor import Context, Finding, Part, machine
from tinsmith.native import library, routing


def _find_ops() -> list[routing.Op]:
    """Each that a module of `tinsmith.optim` or `tinsmith.ops` holds."""
    found = [each for root in (optim, ops) for each in pkgutil.walk_packages(root.__path__, f"{root.__name__}.")]
    values = (value for module in found for value in vars(import_module(module.name)).values())
    return sorted({value for value in values if isinstance(value, routing.Op)}, key=lambda op: op.name)


OPS = _find_ops()


def examine() -> dict[str, Any]:
    """The versions, settings and devices, with the result of every kernel's self-test on each."""
    backend = current_backend()
    return {
        "versions": machine.versions() | {"cuda": torch.version.cuda},
        "settings": machine.settings(),
        "backend": backend,
        "library": _library(),
        "mps_error": devices.why_torch_lacks_mps(),
        "devices": [_device(device, backend) for device in devices.available_devices()],
    }


def describe_devices(_context: Context) -> Iterator[Finding]:
    found = _library()
    yield {"cuda": torch.version.cuda, "cpu_threads": torch.get_num_threads(), "cpu_isa": found["cpu_isa"]}
    if found["error"]:
        yield {"failure": found["error"]}
    if sys.platform == "darwin" and devices.available_devices()[0].type != "mps":
        yield {"failure": devices.why_torch_lacks_mps() or "torch finds no MPS device on this Mac"}
    for device in devices.available_devices():
        facts = _facts(device)
        cores = {"gpu_cores": torch.backends.mps.get_core_count()} if device.type == "mps" else {}
        yield {"summary": f"{device}: {facts['name']}", **facts, **cores}


def place_under_test() -> routing.Place:
    """The emulator if that is the back end, and else the best device."""
    if current_backend() == "emulator":
        return routing.Place(routing.CPU.device, emulate=True)
    return routing.Place(devices.available_devices()[0])


def parts(_context: Context) -> Iterator[Part]:
    for op in OPS:
        yield Part(f"self-test {op.name}", f"{__name__}:test", (op.name,))


def test(_context: Context, name: str) -> Iterator[Finding]:
    op, place = next(each for each in OPS if each.name == name), place_under_test()
    if place == routing.CPU or not routing.has_kernels(place.device):
        yield {"skipped": "only a GPU's kernels have self-tests"}
        return
    if place.emulate:
        library.load_emulator()
    for variant in op.variants:
        print(f"testing {variant}")  # in case it never returns
        failure = routing.try_variant(op, variant, place)
        yield {"variant": str(variant)} | ({} if failure is None else {"failure": failure})
    yield {"summary": f"{len(op.variants)} variant{'s' * (len(op.variants) > 1)} on {place}"}


def _library() -> dict[str, str | None]:
    try:
        return {"cpu_isa": library.ops()._cpu_isa(), "error": None}
    except (RuntimeError, ValueError) as error:
        return {"cpu_isa": None, "error": str(error)}


def _facts(device: torch.device) -> dict[str, Any]:
    return {
        "device": str(device),
        "name": devices.device_name(device),
        "fast_bf16": devices.has_fast_bf16(device),
        "usable_bytes": devices.usable_memory(device),
    }


def _device(device: torch.device, backend: str) -> dict[str, Any]:
    place = routing.Place(device, emulate=backend == "emulator" and device.type == "cpu")
    return _facts(device) | {"ops": {op.name: _op(op, place, backend) for op in OPS}}


def _op(op: routing.Op, place: routing.Place, backend: str) -> dict[str, Any]:
    """Runs the self-test of every variant. The CPU's kernels have none: they are what the others are held against."""
    if not routing.has_kernels(place.device):
        return {"backend": "portable", "passed": 0, "failures": {}}
    variants = op.variants[:1] if place == routing.CPU else op.variants
    try:
        if place.emulate:
            library.load_emulator()
        verdicts = {str(variant): routing.try_variant(op, variant, place) for variant in variants}
    except RuntimeError as error:  # no emulator, or no memory
        verdicts = {"all": str(error)}
    failures = {variant: verdict for variant, verdict in verdicts.items() if verdict is not None}
    kernel = "emulator" if place.emulate else {"mps": "metal"}.get(place.device.type, place.device.type)
    return {
        "backend": "portable" if failures or backend == "torch" else kernel,
        "passed": 0 if place == routing.CPU else len(verdicts) - len(failures),
        "failures": failures,
    }
