"""`tinsmith plan`."""

import argparse
import json
import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from tinsmith.checkpoint_models import as_model
from tinsmith.cli import images
from tinsmith.cli.options import add_run_options, given_options, source_of, with_defaults
from tinsmith.diffusion.pipeline import is_pipeline
from tinsmith.errors import Setting, UsageError
from tinsmith.sizes import parse_size, show_size

if TYPE_CHECKING:
    from tinsmith.planning.dry_run import MemoryUse
    from tinsmith.planning.plan import Plan
    from tinsmith.planning.planner import Planner, Workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mac", metavar="SIZE", help="plan for a Mac with this much memory, such as 32GB")
    parser.add_argument("--processes", type=int, default=1, metavar="N", help="plan for one of N under torchrun")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with sizes in bytes")
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    given = given_options(arguments)
    settings = with_defaults(given)
    mac = None if arguments.mac is None else parse_size(arguments.mac, Setting("mac"))
    if mac and settings.memory_limit:
        raise UsageError("--mac and --memory-limit both say how much memory there is", "give only one")
    if arguments.processes < 1:
        raise UsageError(f"--processes must be at least 1, not {arguments.processes}")
    if settings.resume:
        remedy = "for a run that has begun, give --config the settings.toml in its folder"
        raise UsageError("a plan is not resumed", remedy)
    if sys.stderr.isatty():
        print("making a dry run without the weights; this takes some seconds", file=sys.stderr)

    def planner_for(workload: "Workload") -> "Planner":
        import torch

        from tinsmith.planning.planner import Planner, mac_budget, planner_here

        if mac:
            return Planner(workload, mac_budget(mac), torch.device("mps"), arguments.processes)
        return planner_here(workload, settings, processes=arguments.processes)

    name, settings = settings.model, replace(settings, model=as_model(settings.model))
    if is_pipeline(settings.model):
        reading = replace(settings, caption=settings.caption or "")
        examples = images.examples_in(settings.data, reading, settings.data_options)[0] if "data" in given else []
        images.silence_logging()

        from tinsmith.diffusion.workload import diffusion_workload
        from tinsmith.planning.plan import make_plan

        plan = make_plan(planner_for(diffusion_workload(settings, examples)), settings)
    else:
        images.refuse_for_language(settings)
        source = source_of(settings) if "data" in given else None

        from tinsmith.language.task import plan_language
        from tinsmith.models.opening import silence_logging

        silence_logging()
        plan = plan_language(settings, source, planner_for)
    print(json.dumps({"model": name} | _as_data(plan), indent=2) if arguments.json else f"{name}, {_as_text(plan)}")
    return 0


def _as_data(plan: "Plan") -> dict[str, Any]:
    needs = plan.choice.needs
    remedies = [] if plan.fits else plan.remedies()
    return {
        "device": plan.planner.device.type,
        "dtype": str(plan.planner.dtype(plan.settings)).removeprefix("torch."),
        **{f"{name}_bytes": size for name, size in asdict(needs).items()},
        **_sums(needs),
        "available_bytes": plan.planner.budget.size,
        "fits": plan.fits,
        "activation_checkpointing": plan.choice.checkpoints,
        "kept_layers": plan.choice.kept_layers,
        "step_in_backward": plan.choice.steps_in_backward,
        "replay": plan.choice.replays and plan.choice.layer.layers > 0,
        "streamed_layers": plan.choice.stream.layers,
        "read_bytes_per_step": plan.planner.bytes_read_per_step(plan.settings, plan.choice),
        "rows_in_a_pass": plan.choice.pass_rows,
        "notes": plan.notes,
        "remedies": [
            {"options": each.options, **_sums(each.needs), "exact": each.is_exact, "costs": each.costs}
            for each in remedies
        ],
    }


def _sums(needs: "MemoryUse") -> dict[str, int]:
    return {"peak_bytes": needs.peak, "total_bytes": needs.total}


def _as_text(plan: "Plan") -> str:
    from tinsmith.planning.plan import NO_REMEDY

    needs, settings = plan.choice.needs, plan.settings
    dtype = str(plan.planner.dtype(settings)).removeprefix("torch.")
    sizes = {"weights": needs.weights, "optimizer state": needs.state, "gradients": needs.gradients}
    sizes |= {"activations": needs.activations, "tapes": needs.tapes, "allocator's slack": needs.allocator}
    sizes |= {"Python and torch": needs.process, "total": needs.total}
    batch = plan.planner.workload.describe_batch(settings)
    lines = [f"--method {settings.method}, {dtype} on {plan.planner.device.type}, {batch}"]
    lines += [f"  {name:<18}{show_size(size):>10}" for name, size in sizes.items() if size or name != "tapes"]
    if needs.state_on_disk:
        lines.append(f"the state takes {show_size(needs.state_on_disk)} of disk, and each step writes all of it")
    lines += [*plan.notes, plan.verdict]
    if not plan.fits:
        remedies = [f"  {remedy}" for remedy in plan.remedies()]
        lines += ["add one of these:", *remedies] if remedies else [NO_REMEDY]
    return "\n".join(lines)
