"""`tinsmith finetune` in processes of its own, forked from one that has the slow imports behind it."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from tinsmith.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("tinsmith.cli.finetune", "tinsmith.training.run", "tinsmith.language.task"),
        *("transformers.models.llama.modeling_llama", "transformers.models.gpt2.modeling_gpt2"),
        *("torch.distributed.fsdp", "peft", "peft.tuners.lora.bnb", "pytest"),
    ]
)
_FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree")
_PATIENCE_SECONDS = 300


def _finetune(options, environment, prepare, output):
    from tinsmith.training import run

    gc.freeze()  # or a full collection would copy every page that the imports have filled
    os.environ.update(environment)
    run.plot_loss = lambda *arguments: None
    with Path(output).open("w", buffering=1) as file, redirect_stdout(file), redirect_stderr(file):
        if prepare:
            prepare()
        sys.exit(main(["finetune", *map(str, options)]))


def start(options, prepare=None, output="output.txt", **environment):
    """`prepare` is called first in the new process, so it must be a function that this folder's modules define."""
    # Some of the imports start CUDA's driver, or on a Mac Objective-C and Metal, and a fork can use none of them.
    context = multiprocessing.get_context("spawn") if "cuda" in options or sys.platform == "darwin" else _CONTEXT
    process = context.Process(target=_finetune, args=(options, os.environ | environment, prepare, output), daemon=True)
    process.start()
    return process


def status_of(process):
    process.join(_PATIENCE_SECONDS)
    status = process.exitcode
    process.kill()
    return status


def as_torchrun(count, options, prepare=None):
    """Each process's exit status and output, with the environment that torchrun gives."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1]), "WORLD_SIZE": str(count)}
    common |= {"TORCHELASTIC_RUN_ID": "test", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [str(rank) for rank in range(count)]
    processes = [start(options, prepare, f"rank-{rank}.txt", RANK=rank, LOCAL_RANK=rank, **common) for rank in ranks]
    return [status_of(each) for each in processes], [Path(f"rank-{rank}.txt").read_text() for rank in ranks]


def kill_at_file_operation(number):
    """A real SIGKILL, just before the process touches the folder "run" for the `number`th time."""
    seen = []

    def count(event, arguments):
        # A folder is emptied by names relative to a descriptor.
        if event in _FILE_EVENTS and (str(arguments[0]).startswith("run") or event == "os.remove"):
            seen.append(event)
            if len(seen) == number:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)


def work_on_a_disk_of_its_own():
    Path(os.environ["RANK"]).mkdir()
    os.chdir(os.environ["RANK"])


def keep_each_replica(*, through_host=False, terminate_rank=None):
    """Every process leaves its weights in replica-RANK.safetensors. `through_host` takes the path that MPS does."""
    from safetensors.torch import save_file

    from tinsmith.training import parallel, run, sharding

    real, rank = run.train, os.environ["RANK"]
    if through_host:
        parallel.HAS_COLLECTIVES = ()

    def train(task, *arguments, **options):
        for record in real(task, *arguments, **options):
            if rank == terminate_rank and record.step == 3:
                signal.raise_signal(signal.SIGTERM)
            parts = {name: sharding.own_part(each).clone() for name, each in task.model.named_parameters()}
            save_file(parts, f"replica-{rank}.safetensors")
            yield record

    run.train = train


def score_in_turn(losses):
    """The held-out rows are scored as ever, but these are taken for their losses."""
    from tinsmith.training import run

    real, left = run.held_out_scores, iter(losses)
    run.held_out_scores = lambda *arguments: real(*arguments) | {"loss": next(left)}
