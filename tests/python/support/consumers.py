"""The programs that exports are for. A test that needs one is skipped without it, but never in CI."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def _needs(is_there, what):
    return pytest.mark.skipif(not (is_there or os.environ.get("CI")), reason=f"{what} is not installed")


needs_llama_cpp = _needs(all(map(shutil.which, ("llama-tokenize", "llama-debug", "llama-simple"))), "llama.cpp")
needs_ollama = _needs(shutil.which("ollama"), "Ollama")
needs_mlx = _needs(importlib.util.find_spec("mlx_lm"), "mlx-lm")
if sys.platform == "darwin" and importlib.util.find_spec("mlx"):
    import mlx.core

    mlx.core.set_default_device(mlx.core.cpu)  # as an oracle, it must not depend on the GPU that is under test


def run(*command, text="", **options):
    result = subprocess.run(command, input=text.encode(), capture_output=True, timeout=120, **options)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout


def llama_cpp_logits(path, prompt):
    """Those after the prompt's last token."""
    path = Path(path)
    options = ["-t", "1", "--no-warmup", "--save-logits", "--logits-output-dir", path.parent]
    run("llama-debug", "-m", path, "-p", prompt, *options)
    return torch.frombuffer(bytearray(path.with_name(f"llamacpp-{path.stem}.bin").read_bytes()), dtype=torch.float32)


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())
