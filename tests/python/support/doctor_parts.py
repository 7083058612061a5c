"""Parts for a report that go wrong in each way. They import no torch, so their process starts at once."""

import ctypes
import os
import socket
import time
from pathlib import Path

from tinsmith.doctor import Part


def listing(_context, *names):
    return (Part(name, f"{__name__}:{name}", is_alone=name == "alone") for name in names)


def sound(context):
    yield {"process": os.getpid(), "scratch": len(list(context.scratch.iterdir())), "loss": float("nan")}


alone = sound


def skipping(_context):
    yield {"skipped": "no such device"}


def raising(context):
    yield from sound(context)
    raise ValueError("no good")


def crashing(context):
    yield from sound(context)
    os.write(2, b"failed assertion in the driver\n")
    ctypes.string_at(0)


def exiting(_context):
    os._exit(0)


def hanging(context):
    yield from sound(context)
    time.sleep(600)


def telling(context):
    """Names the user and the host, in a finding, in a compiler's log and in a traceback."""
    home = Path.home()
    yield {"nested": [{"name": f"{os.environ['USER']}@{socket.gethostname()}"}]}
    yield {"failure": f"{home}/Secret Plans/glu.metal:3:1: error: no type\n  -I{home}/Secret -o {context.scratch}/out"}
    users_own = compile("open(home / 'Secret.txt')", f"{Path.cwd()}/Secret.py", "exec")
    exec(users_own)
