"""The kinds of weights that a GGUF file can have, and llama.cpp's quantizer, which makes most of them."""

import shutil
import subprocess
from pathlib import Path

from tinsmith.errors import Phrase, Setting, UsageError

# Bits for each weight. For the quantizer's kinds, which are mixtures, a bound to reserve disk by.
WRITTEN = {"f16": 16, "bf16": 16, "f32": 32, "q8_0": 8.5}
QUANTIZED = {
    **dict.fromkeys(("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "iq4_xs", "iq4_nl", "q4_0", "q4_k_s", "q4_k_m"), 6.5),
    **dict.fromkeys(("q4_1", "q5_0", "q5_1", "q5_k_s", "q5_k_m", "q6_k"), 8.5),
}
_PROGRAM = "llama-quantize"


def find_quantizer(kind: str) -> str:
    if (program := shutil.which(_PROGRAM)) is None:
        install = "install it with `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`"
        cause = Phrase("{} needs llama.cpp's {}, which is not on PATH", Setting("dtype", kind), _PROGRAM)
        raise UsageError(cause, Phrase("{}, or give {dtype:q8_0}, which needs nothing", install))
    return program


def quantize_file(source: Path, target: Path, kind: str) -> None:
    command = [find_quantizer(kind), str(source.absolute()), str(target.absolute()), kind.upper()]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        lines = result.stderr.strip().splitlines() or [f"status {result.returncode}"]
        cause = next((line for line in lines if "failed" in line), lines[-1])
        remedy = Phrase("upgrade llama.cpp, make room on the disk, or give {dtype:q8_0}")
        raise UsageError(f"{_PROGRAM} failed ({cause})", remedy)
