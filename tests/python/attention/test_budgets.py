"""What attention may take of a Metal lane's registers and of group memory, and what the planner counts for it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tinsmith.native import library
from tinsmith.ops import attention
from tinsmith.planning.dry_run import dry_run

LINT = Path(__file__).parents[3] / "tools" / "msl_lint.py"
MOST_WORDS = 112


def metal_sources():
    names = library.ops()._kernel_names("metal").split()
    passes = [name for name in names if re.match("attention_(forward|decoding|backward)", name)]
    return {name: library.ops()._kernel_source(name, "metal") for name in passes}


def test_a_lane_holds_no_matrices_but_its_members_and_its_steps():
    """The next test counts those two. `sums` is returned into the step, and `no_slopes` is never read."""
    for source in metal_sources().values():
        variables = re.findall(
            r"^ +(?:const )?(?:Own|Sums|Result|Member|Step)<[^;(]*> (\w+)(?:\[.*\])? ?[=;]", source, re.M
        )
        fields = {"own", "results", "of"}
        assert {"member", "step"} <= set(variables) <= fields | {"member", "step", "sums", "no_slopes"}


def test_every_metal_variant_fits_a_lane_and_a_group(tmp_path):
    """The compiler measures the types of each variant. One more assertion is false, to show that they are checked."""
    sources = metal_sources()
    shapes = {name: re.search("using Scratch = AttentionScratch<(.*)>;", text)[1] for name, text in sources.items()}
    assert {name.rpartition("_")[2] for name in shapes} == {"64", "128", "256", "512"}
    words = "(sizeof(Member<{0}>) + sizeof(Step<{0}>)) / 4".format
    rules = {f"{name} has too many words": f"{words(shape)} <= {MOST_WORDS}" for name, shape in shapes.items()}
    rules |= {
        f"{name} has too much memory": f"sizeof(AttentionScratch<{shape}>) <= 32768" for name, shape in shapes.items()
    }
    rules["the planted one"] = f"{words(shapes['attention_backward_keys_bf16_512'])} < {MOST_WORDS}"
    asserts = "".join(f'static_assert({rule}, "{message}");\n' for message, rule in rules.items())
    path = tmp_path / "budgets.metal"
    path.write_text(f"{sources['attention_forward_bf16_64']}namespace tinsmith {{ namespace lanes {{\n{asserts}}} }}\n")

    result = subprocess.run([sys.executable, LINT, path], capture_output=True, text=True)
    if "clang 19 or later" in result.stderr and not os.environ.get("CI"):
        pytest.skip(f"the MSL checker cannot run: {result.stderr}")
    assert ["the planted one" in line for line in result.stdout.splitlines()] == [True], result.stdout + result.stderr


@pytest.mark.parametrize(("width", "value_width"), [(512, 512), (192, 128)])
def test_a_dry_run_counts_the_results_and_no_scores(width, value_width):
    length, count = 32768, 8
    shapes = [(1, count, length, width), (1, 1, length, width), (1, 1, length, value_width), (count,)]
    model = torch.nn.ParameterList(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    peaks = dry_run(model, lambda: attention(*model[:3], causal=True, sinks=model[3]).sum(), "mps")
    output_and_statistics = count * length * (2 * value_width + 8)
    assert peaks.keeping == pytest.approx(output_and_statistics + sum(each.nbytes for each in model), rel=0.001)
