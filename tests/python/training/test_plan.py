"""`tinsmith plan`, and what `finetune` does with the plan."""

import json
import re
import shlex
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tinsmith.bench.diffusion.architectures import write_configurations
from tinsmith.cli import main
from tinsmith.sizes import GIB, disk_size, parse_size

from support.pipelines import write_images
from support.runs import assert_same_weights
from support.tiny_model import CONTEXT_LENGTH, save_tiny_model

MISTRAL_7B = {"model_type": "mistral"}  # transformers' defaults are that model's
PARTS = ("weights", "state", "gradients", "activations")

pytestmark = pytest.mark.usefixtures("only_tensors")


@pytest.fixture
def plan(capsys):
    def run(*options):
        capsys.readouterr()
        assert main(["plan", "--json", *map(str, options)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="module")
def measurable(tmp_path_factory):
    """Options for a model in which every part of the plan is of some size, and rows that are all full."""
    folder = tmp_path_factory.mktemp("measurable")
    save_tiny_model(folder / "model", hidden_size=128, intermediate_size=384, head_dim=32, num_hidden_layers=6)
    (folder / "book.txt").write_text("x" * (12 * CONTEXT_LENGTH - 1))  # and EOS
    return ["--model", folder / "model", "--data", folder / "book.txt", "--device", "cpu", "--dtype", "fp32"]


def config_file(values):
    Path("config.json").write_text(json.dumps(values))
    return "config.json"


def peak_of(work):
    """The most bytes that torch's CPU allocator has handed out at once."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(
    "options",
    [
        "--batch-size 2",
        "--batch-size 1 --grad-accum 2 --optimizer lion --state-bits 32",
        "--batch-size 2 --activation-checkpointing on --step-in-backward on --state-bits 4",
        "--batch-size 2 --method lora --quantize nf4",
    ],
)
def test_the_plan_is_within_a_tenth_of_the_measured_peak(plan, finetune, measurable, options):
    # From scratch, since weights that are read from a file do not come from torch's allocator.
    options = [*measurable, *options.split(), "--from-scratch", "--steps", 2, "--keep-checkpoints", 0]
    planned = plan(*options)
    assert sum(planned[f"{part}_bytes"] for part in PARTS) == planned["peak_bytes"]
    assert planned["peak_bytes"] == pytest.approx(peak_of(lambda: finetune(*options)), rel=0.1)
    assert Path("run/final").is_dir()


def test_the_first_step_needs_all_that_was_planned(plan, finetune, measurable):
    """Its peak is in the forward pass, before the optimizer has had a gradient."""
    options = [*measurable, "--batch-size", 2, "--state-bits", 32, "--from-scratch", "--steps", 1]
    assert plan(*options)["peak_bytes"] == pytest.approx(peak_of(lambda: finetune(*options)), rel=0.1)


@pytest.mark.parametrize("long_row", ["never taken", "held out"])
def test_a_short_run_is_planned_for_the_rows_that_it_takes(plan, finetune, long_row):
    model = save_tiny_model("long", max_position_embeddings=2048)
    short, long = (
        [{"prompt": str(number), "completion": "tin " * words} for number in range(40)] for words in (9, 500)
    )
    is_held_out = long_row == "held out"
    for name, records in (
        ("train", short[1:] + long[: not is_held_out]),
        ("eval", (long if is_held_out else short)[:1]),
    ):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = ["--model", model, "--data", "train.jsonl", "--eval-data", "eval.jsonl", "--from-scratch"]
    options += ["--device", "cpu", "--dtype", "fp32", "--batch-size", 1, "--steps", 2]
    planned, measured = plan(*options), peak_of(lambda: finetune(*options))
    assert 0.9 * planned["peak_bytes"] <= measured <= planned["peak_bytes"] + planned["tapes_bytes"]
    assert Path("run/final").is_dir()


def test_a_configuration_alone_is_enough_to_plan_for_a_mac(plan):
    options = ["--model", config_file(MISTRAL_7B), "--seq-len", 2048, "--batch-size", 1, "--max-grad-norm", 0]
    planned = plan(*options, "--mac", "36GB", "--state-bits", 4)
    assert planned["weights_bytes"] == pytest.approx(2 * 7_241_732_096, abs=1000)
    assert planned["state_bytes"] == pytest.approx(1.094 * 7_241_732_096, rel=1e-3)
    assert planned["available_bytes"] == pytest.approx(30150.67e6, rel=1e-6)  # as llama.cpp reports it there
    assert (planned["device"], planned["dtype"]) == ("mps", "bfloat16")
    assert all(planned[name] for name in ("fits", "step_in_backward", "activation_checkpointing"))


def test_every_remedy_fits_and_finetune_names_the_same(plan, finetune, measurable):
    options = [*measurable, "--memory-limit", "11MB", "--batch-size", 1, "--activation-checkpointing", "on"]
    planned = plan(*options)
    assert not planned["fits"]
    assert len(planned["remedies"]) > 1
    status, _, stderr = finetune(*options)
    assert status == 2
    assert not Path("run").exists()
    for remedy in planned["remedies"]:
        assert remedy["options"] in stderr
        assert plan(*options, *shlex.split(remedy["options"]))["fits"]


def test_remedies_are_in_the_order_of_their_costs(plan):
    options = ["--model", config_file(MISTRAL_7B | {"num_hidden_layers": 8}), "--seq-len", 16, "--batch-size", 1]
    options += ["--activation-checkpointing", "on", "--mac"]
    remedies = plan(*options, "8GB")["remedies"]
    assert [each["options"] for each in remedies] == [
        "--optimizer adafactor",
        "--step-in-backward on --offload-dir DIR",
        "--method lora",
    ]
    assert ["to disk at each step" in each["costs"][-1] for each in remedies] == [False, True, False]

    full, streamed, *quantized = plan(*options, "5GB")["remedies"]
    assert (full["options"], streamed["options"]) == ("--optimizer adafactor --quantize int8", "--method lora")
    assert [each["options"].split()[-1] for each in quantized] == ["int8", "nf4"]
    read = disk_size(plan(*options, "5GB", "--method", "lora")["read_bytes_per_step"])
    assert streamed["costs"] == ["changes the result", f"slower, and reads {read} from disk at each step"]


@pytest.mark.parametrize(
    ("given", "first", "is_exact"),
    [
        ("--optimizer adafactor --grad-accum 4", "--step-in-backward on --batch-size 4 --grad-accum 1", True),
        ("--optimizer adafactor --grad-accum 4096", "--step-in-backward on --batch-size 512 --grad-accum 1", False),
        ("--optimizer adafactor --momentum 0.9", "--momentum 0", False),
        ("--optimizer sgd --momentum 0.9", "--optimizer adafactor --momentum 0", False),
    ],
)
def test_the_first_remedy_keeps_what_rows_it_can_and_spares_the_disk(plan, given, first, is_exact):
    options = ["--model", config_file(MISTRAL_7B | {"num_hidden_layers": 7}), "--seq-len", 16, "--batch-size", 1]
    options += ["--activation-checkpointing", "on", "--mac", "8GB", *given.split()]
    remedy = plan(*options)["remedies"][0]
    assert (remedy["options"], remedy["exact"]) == (first, is_exact)
    assert plan(*options, *first.split())["fits"]


def test_a_resumed_run_is_offered_its_steps_rows_in_one_batch(plan, finetune, measurable, command):
    options = [*measurable, "--optimizer", "adafactor", "--batch-size", 1, "--grad-accum", 2]
    assert finetune(*options, "--steps", 1)[0] == 0
    limit = 0.9 * plan(*options, "--activation-checkpointing", "on")["peak_bytes"] / 2**20
    resuming = ("--resume", "--out", "run", "--steps", 2, "--memory-limit", f"{limit:.1f}MB")
    remedy = "--step-in-backward on --batch-size 2 --grad-accum 1"
    assert f"add {remedy} (" in command(*resuming)[2]
    assert command(*resuming, *remedy.split())[0] == 0


@pytest.mark.parametrize("command", ["plan", "finetune"])
def test_an_image_models_int8_weights_do_not_train(command, capsys):
    model, data = write_configurations("klein", Path("klein")), write_images(Path("dog"), [(32, 32)])
    assert main([command, "--model", str(model), "--data", str(data), "--method", "full", "--quantize", "int8"]) == 2
    assert "only a language model's int8 weights can train; give --method lora" in capsys.readouterr().err
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.usefixtures("no_dry_run")
def test_options_for_a_state_that_is_not_there_are_pointed_out(plan, model_folder, momentum):
    options = ["--optimizer", "adafactor", "--momentum", momentum, "--state-bits", 4, "--offload-dir", "state"]
    notes = plan("--model", model_folder, *options)["notes"]
    assert any("nothing is saved by --state-bits or --offload-dir" in note for note in notes) == (not momentum)


def test_a_model_that_nothing_makes_fit_is_called_so(model_folder, capsys):
    assert main(["plan", "--model", str(model_folder), "--device", "cpu", "--memory-limit", "0.01MB"]) == 0
    assert capsys.readouterr().out.endswith("no option makes this model fit\n")


@pytest.mark.parametrize(
    ("options", "reason"),
    [("", "clipping"), ("--max-grad-norm 0 --grad-accum 2", "--grad-accum"), ("--step-in-backward off", "is off")],
)
def test_gradients_are_kept_where_freeing_them_would_change_the_maths(plan, measurable, options, reason):
    planned = plan(*measurable, "--memory-limit", "17MB", "--batch-size", 1, *options.split())
    assert planned["fits"]
    assert not planned["step_in_backward"]
    assert any(reason in note and "that adds" in note for note in planned["notes"])


def test_what_is_picked_is_said_and_changes_no_weight(finetune, measurable):
    options = [*measurable, "--steps", 2, "--max-grad-norm", 0, "--batch-size", 1]
    *_, roomy = finetune(*options, "--step-in-backward", "off", "--out", "roomy")
    *_, short = finetune(*options, "--memory-limit", "12MB", "--out", "short")
    for pick in ("activation checkpointing is on", "step-in-backward is on"):
        assert pick in short
        assert pick not in roomy
    expected, found = (load_file(f"{run}/final/model.safetensors") for run in ("roomy", "short"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_only_as_many_layers_are_recomputed_as_the_memory_demands(plan, finetune, method):
    Path("text.txt").write_text("tin and copper " * 100)
    options = ["--model", save_tiny_model("deep", num_hidden_layers=8), "--data", "text.txt", "--seq-len", 128]
    options += ["--device", "cpu", "--dtype", "fp32", "--steps", 2, "--replay", "off", "--method", method]
    most, least = (plan(*options, "--activation-checkpointing", each)["total_bytes"] for each in ("off", "on"))
    kept = []
    for share in (0.01, 0.95, 0.5):
        room = least + share * (most - least)
        limited = [*options, "--memory-limit", f"{room / 0.85 / 2**20:.3f}MB"]
        planned = plan(*limited)
        assert planned["total_bytes"] <= room
        kept.append(planned["kept_layers"])
    assert kept in ([0, 7, 3], [0, 7, 4])
    assert planned["peak_bytes"] == pytest.approx(peak_of(lambda: finetune(*limited)), rel=0.1)
    assert any(f"{8 - kept[-1]} of the 8 layers run again" in note for note in planned["notes"])
    finetune(*options, "--activation-checkpointing", "on", "--out", "all")
    assert_same_weights("run/final", "all/final")


def test_processes_share_a_sharded_model_unless_it_is_made_from_scratch(plan):
    options = ["--model", config_file(MISTRAL_7B | {"num_hidden_layers": 12}), "--memory-limit", "512GB"]
    options += ["--seq-len", 16, "--dtype", "bf16", "--parallel", "fsdp"]
    alone, sharded, scattered = (plan(*options, "--processes", count) for count in (1, 4, 1000))
    assert sharded["state_bytes"] == alone["state_bytes"] // 4
    assert alone["weights_bytes"] / 4 < sharded["weights_bytes"] < alone["weights_bytes"] * 0.6
    assert scattered["peak_bytes"] < sharded["peak_bytes"]
    options += ["--processes", 1000, "--method", "lora"]
    assert plan(*options)["peak_bytes"] < alone["weights_bytes"] / 3
    assert plan(*options, "--from-scratch")["peak_bytes"] > alone["weights_bytes"]


def test_a_step_of_many_passes_takes_a_byte_more_for_each_bf16_gradient(plan):
    options = ["--model", config_file(MISTRAL_7B | {"num_hidden_layers": 1}), "--memory-limit", "512GB"]
    options += ["--seq-len", 16, "--dtype", "bf16", "--grad-accum"]
    few, many = (plan(*options, passes) for passes in (4, 5))
    assert many["gradients_bytes"] == 1.5 * few["gradients_bytes"]
    assert many["peak_bytes"] - few["peak_bytes"] == few["gradients_bytes"] / 2


def test_one_long_row_does_not_count_as_a_batch_of_them(plan, model_folder):
    texts = ["x" * CONTEXT_LENGTH] * 3 + ["tin"] * 300
    Path("rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    options = ["--model", model_folder, "--batch-size", 64]
    assert plan(*options, "--data", "rows.jsonl")["peak_bytes"] < plan(*options)["peak_bytes"] / 4


def test_a_resumed_run_is_offered_only_what_it_takes(finetune, measurable):
    options = [*measurable, "--batch-size", 2, "--activation-checkpointing", "on"]
    assert finetune(*options, "--steps", 1)[0] == 0
    further = [*options, "--steps", 2, "--resume", "--memory-limit", "14MB"]
    status, _, stderr = finetune(*further)
    assert status == 2
    assert "--method" not in stderr
    assert "changes the result" in stderr
    assert finetune(*further, *re.findall(r"add (--.*?) \(", stderr)[0].split())[0] == 0


def test_a_model_that_has_no_dry_run_is_checkpointed_and_says_so(plan, model_folder, monkeypatch):
    monkeypatch.setattr("torch.nn.functional.embedding", lambda tokens, *_: tokens.nonzero().tolist())
    planned = plan("--model", model_folder)
    assert planned["activation_checkpointing"]
    assert any("not counted" in note for note in planned["notes"])


def test_a_model_that_cannot_checkpoint_says_so_only_if_asked(plan, finetune, model_folder, monkeypatch):
    monkeypatch.setattr("transformers.LlamaForCausalLM.supports_gradient_checkpointing", False)
    assert not plan("--model", model_folder, "--memory-limit", "0.1MB")["activation_checkpointing"]
    status, _, stderr = finetune("--activation-checkpointing", "on")
    assert status == 2
    assert "leave out --activation-checkpointing" in stderr


@pytest.mark.parametrize(
    "options", ["--processes 0", "--mac lots", "--mac 0GB", "--mac 8 --memory-limit 4GB", "--resume --out run"]
)
def test_mistakes_are_named(model_folder, capsys, options):
    assert main(["plan", "--model", str(model_folder), *options.split()]) == 2
    assert capsys.readouterr().err.startswith("tinsmith: error: ")


def test_a_terminal_is_told_what_it_waits_for(model_folder, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert main(["plan", "--json", "--model", str(model_folder)]) == 0
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout)["fits"]
    assert stderr.startswith("making a dry run")


@given(st.integers(1, 1024), st.sampled_from(["", "G", "GB", " gb", "GiB"]))
def test_a_size_is_read_however_it_is_spelt(number, unit):
    assert parse_size(f"{number}{unit}", "--mac") == number * GIB


@pytest.mark.parametrize("options", ["--step-in-backward on", "--dtype bf16"])
def test_the_plan_counts_the_copies_of_a_large_tied_table(plan, finetune, monkeypatch, options):
    monkeypatch.setattr("tinsmith.devices.has_fast_bf16", lambda _: False)
    save_tiny_model("tied", vocab_size=20_000, tie_word_embeddings=True)
    Path("book.txt").write_text("x" * 255)
    options = ["--model", "tied", "--data", "book.txt", "--device", "cpu", "--dtype", "fp32", *options.split()]
    options += ["--seq-len", 16, "--batch-size", 1, "--from-scratch", "--steps", 2, "--keep-checkpoints", 0]
    assert plan(*options)["peak_bytes"] == pytest.approx(peak_of(lambda: finetune(*options)), rel=0.1)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("--processes 2 --step-in-backward on", "leave it out"),
        ("--processes 2 --parallel fsdp --mac 16GB", "--parallel ddp"),
        ("--processes 2 --parallel fsdp --method lora --quantize nf4", "--parallel ddp"),
        ("--batch-size 1000000000", "lower --batch-size"),
    ],
)
def test_what_cannot_run_gets_no_plan(model_folder, capsys, options, remedy):
    assert main(["plan", "--model", str(model_folder), *options.split()]) == 2
    assert remedy in capsys.readouterr().err


def test_remedies_suit_several_processes_and_the_exact_ones_come_first(plan, measurable):
    options = [*measurable, "--processes", 3, "--batch-size", 8, "--parallel", "fsdp"]
    remedies = plan(*options, "--memory-limit", f"{0.6 * plan(*options)['peak_bytes'] / 2**20:.1f}MB")["remedies"]
    assert [each["exact"] for each in remedies] == sorted((each["exact"] for each in remedies), reverse=True)
    for each in remedies:
        assert not re.search(r"--batch-size [12]\b", each["options"])
        assert ("--quantize" in each["options"]) == ("--parallel ddp" in each["options"])
