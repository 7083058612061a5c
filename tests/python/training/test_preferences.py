"""DPO, ORPO and KTO: their losses against trl's trainers, shared prompts, and whole runs."""

import copy
import json
import math
import warnings
from pathlib import Path

import datasets
import pytest
import torch
import trl
from safetensors.torch import load_file

from tinsmith import objectives
from tinsmith.cli import main
from tinsmith.data.dataset import encoder_for, load_dataset
from tinsmith.data.rows.lengths import row_lengths
from tinsmith.data.sources import read_source
from tinsmith.language.task import LanguageTask
from tinsmith.precision import choose_precision
from tinsmith.training.task import Passes

from support.preferences import labelled, pairs, write_for, write_records
from support.runners import REAL_GPUS
from support.runs import assert_refused, assert_same_run, killed_after_step, losses, metrics
from support.tiny_model import CHAT_TEMPLATE, END_OF_TURN, tiny_model, tiny_tokenizer

FIXTURE = Path(__file__).with_name("fixtures") / "reference_format_1.safetensors"
each_objective = pytest.mark.parametrize("name", objectives.PREFERENCE_RATES)
pytestmark = pytest.mark.usefixtures("no_dry_run")


def tokenizer():
    """trl trains on what a template puts after a turn, and its ORPO adds an EOS. Here a turn ends with just that."""
    made = tiny_tokenizer(chat_template=CHAT_TEMPLATE.replace("<|end|>\n", "<|end|>"), adds_bos=False)
    made.eos_token = END_OF_TURN
    return made


def task_of(model, records, name, beta=None, device="cpu"):
    source = read_source(write_records("data.jsonl", records), objective=name)
    encoder = encoder_for(source, tokenizer(), [])
    dataset = load_dataset(source, encoder, row_lengths(None, 128, ""), 0)
    precision = choose_precision(torch.device(device), "fp32")
    return LanguageTask(model.to(device), encoder, dataset, precision, objective=name, beta=beta)


def mean_loss(task, rows):
    task.baselines.survey(task, [rows], False)
    task.model.train()
    batches = [task.batch(each) for each in task.passes.of(rows)]
    loss = sum(batch.summed_loss() for batch in batches) / len(rows)
    loss.backward()
    return loss.item(), sum(batch.figures["margin"].item() for batch in batches) / len(rows)


def assert_same_gradients(model, expected):
    for own, right in zip(model.parameters(), expected.parameters(), strict=True):
        if right.grad is not None:
            assert (own.grad.cpu() - right.grad).norm() <= 1e-4 * right.grad.norm() + 1e-7


def trls_trainer(name, model, reference, records):
    shared = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": "none", "beta": 0.3}
    shared |= {"per_device_train_batch_size": len(records)}
    data = {part: datasets.Dataset.from_list(records) for part in ("train_dataset", "eval_dataset")}
    if name == "orpo":
        with warnings.catch_warnings(action="ignore"):
            from trl.experimental.orpo import ORPOConfig, ORPOTrainer
        return ORPOTrainer(
            model, ORPOConfig(**shared, remove_unused_columns=False), processing_class=tokenizer(), **data
        )
    trainer, config = (trl.DPOTrainer, trl.DPOConfig) if name == "dpo" else (trl.KTOTrainer, trl.KTOConfig)
    return trainer(model, reference, config(**shared), processing_class=tokenizer(), **data)


@each_objective
@pytest.mark.parametrize("most_tokens", [None, 1])
def test_the_loss_and_its_gradients_are_trls_in_any_number_of_passes(name, most_tokens):
    records = labelled(3) if name == "kto" else pairs(3)  # of three rows, both take a mismatch from the one before
    reference, trained = tiny_model(initializer_range=0.1), tiny_model(seed=1)
    task = task_of(copy.deepcopy(reference), records, name, beta=0.3)
    task.passes = Passes(most_tokens, task.baselines.width)
    task.baselines.prepare(task, [[0, 1, 2]], 1, {})
    task.model.load_state_dict(trained.state_dict())
    loss, margin = mean_loss(task, [0, 1, 2])

    trainer = trls_trainer(name, trained, reference, records)
    expected = trainer.compute_loss(trained.train(), trainer.data_collator(list(trainer.eval_dataset)))
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(task.model, trained)
    logged = trainer._stored_metrics["train"] if name == "orpo" else trainer._metrics["train"]
    if name == "kto":
        assert logged["kl"][-1] > 0  # or the mismatched answers would not count
    else:
        assert margin == pytest.approx(float(logged["rewards/margins"][-1]), rel=1e-3)


FAMILIES = {
    "llama": (True, {}),
    "gemma2": (True, {"sliding_window": 5, "attn_logit_softcapping": 2.0}),
    "gpt2": (True, {}),
    "lfm2": (False, {"layer_types": ["conv", "full_attention"]}),
    "bloom": (False, {}),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("device", sorted({"cpu", *(each.device.type for each in REAL_GPUS)}))
def test_a_prompt_is_computed_once_where_that_changes_nothing(family, device):
    is_shared, changes = FAMILIES[family]
    eager, rows = tiny_model(family, initializer_range=0.1, attn_implementation="eager", **changes).eval(), [0, 8, 3, 4]
    task = task_of(copy.deepcopy(eager), pairs(9), "dpo", device=device)
    task.baselines.tensors["reference/1"].zero_()
    loss, _ = mean_loss(task, rows)

    samples = [each for row in rows for each in task._dataset.train.samples(row).values()]
    sums = []
    for sample in samples:
        tokens = torch.from_numpy(sample.tokens)
        log_probs = eager(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
        sums.append(log_probs[sample.trained[1:]].sum())
    expected = -torch.nn.functional.logsigmoid(0.1 * (torch.stack(sums[::2]) - torch.stack(sums[1::2]))).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(task.model, eager)
    prompts = sum(int(each.trained.argmax()) for each in samples[::2])
    assert task.batch(rows).token_count == sum(len(each) - 1 for each in samples) - is_shared * prompts


@pytest.mark.parametrize(("name", "method"), [("dpo", "full"), ("kto", "lora")])
def test_auto_goes_by_the_data_and_resumes_without_scoring_the_reference_again(finetune, name, method, monkeypatch):
    options = ("--data", write_for(name), "--held-out", 3, "--method", method, "--steps", 6, "--save-every", 2)
    _, stdout, stderr = finetune(*options, "--out", "unbroken")
    assert f"the objective is {name}, since the data has" in stderr
    assert "held-out accuracy: 0.5000 before, 1.0000 after" in stdout
    assert losses("unbroken")[0] == pytest.approx(math.log(2) if name == "dpo" else 0.5, abs=1e-5)
    assert metrics("unbroken")[-1]["held_out_margin"] > 0 < metrics("unbroken")[-1]["margin"]
    summary = json.loads(Path("unbroken/summary.json").read_text())
    assert summary["settings"]["lr"] == objectives.PREFERENCE_RATES[name][method]

    with killed_after_step(3):
        finetune(*options)
    monkeypatch.setenv("TINSMITH_CACHE_DIR", "cleared")
    status, resumed, stderr = finetune("--data", "judged.jsonl", "--resume", "--objective", "auto")
    assert (status, resumed) == (0, stdout.replace("unbroken", "run"))
    assert "as the reference" not in stderr
    assert_same_run("run", "unbroken")


def test_a_run_that_is_made_longer_scores_its_new_rows_with_the_starting_weights(finetune):
    options = ("--data", write_for("dpo"), "--lr", 1e-3, "--schedule", "constant", "--warmup-steps", 0)
    finetune(*options, "--steps", 4, "--out", "unbroken")
    assert "scoring 8 rows" in finetune(*options, "--steps", 2)[2]
    assert "scoring 8 rows" in finetune(*options, "--steps", 4, "--resume")[2]
    assert_same_run("run", "unbroken")


def test_a_reference_of_format_1_is_read():
    """The fixture is the tensor of a checkpoint after a step of two rows, on six pairs of which two are held out."""
    (saved,) = load_file(FIXTURE).items()
    source = read_source(write_for("dpo", count=6), objective="dpo")
    encoder = encoder_for(source, tiny_tokenizer(), [])
    dataset = load_dataset(source, encoder, row_lengths(None, 128, ""), 2)
    task = LanguageTask(tiny_model(), encoder, dataset, choose_precision(torch.device("cpu"), "fp32"), objective="dpo")
    known = ~saved[1].isnan()
    assert known.sum() == 8
    task.baselines.prepare(task, [[0, 1, 2, 3]], 2, {})
    torch.testing.assert_close(task.baselines.tensors[saved[0]][known], saved[1][known], rtol=1e-5, atol=0)
    task.baselines.prepare(task, [], 2, {saved[0]: saved[1] + 1})
    torch.testing.assert_close(task.baselines.tensors[saved[0]], saved[1] + 1, equal_nan=True, rtol=0, atol=0)


def test_eval_scores_a_run_against_its_base_and_the_plot_has_three_panels(finetune, drawing, capsys):
    drawing()
    finetune("--data", write_for("dpo"), "--objective", "orpo", "--lr", 3e-3, "--epochs", 2)
    assert Path("run/loss.png").read_bytes()[16:24] == (960).to_bytes(4) + (1080).to_bytes(4)
    for data in ("judged.jsonl", write_for("kto", "labelled.jsonl")):
        assert main(["eval", "--model", "run", "--data", str(data), "--device", "cpu", "--json"]) == 0
        scores = json.loads(capsys.readouterr().out)
        assert (scores["accuracy"], scores["reward_accuracy"], scores["rows"]) == (1, 1, 20)
        assert scores["margin"] > scores["base"]["margin"]
        assert scores["loss"] < scores["base"]["loss"]
    assert main(["eval", "--model", "run", "--data", "judged.jsonl", "--device", "cpu"]) == 0
    assert "reward_margin" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("records", "options", "words"),
    [
        (pairs(), ("--objective", "sft"), "this is preference data"),
        (labelled(), ("--objective", "dpo"), "give --objective kto"),
        (labelled(3)[1:], (), "every answer is marked good"),
        (pairs(), ("--train-on", "all"), "--train-on all has no meaning"),
        ([{"prompt": "q", "completion": "a"}], ("--objective", "orpo"), 'orpo needs "chosen" and "rejected"'),
        ([{"prompt": "q", "completion": "a"}], ("--beta", 0.2), "--beta is for preference data"),
        (pairs(), ("--beta", 0), "--beta must be"),
        (pairs(), ("--seq-len", 8), "skipped 20 whose prompt alone fills"),
    ],
)
def test_a_mistake_is_refused(finetune, records, options, words):
    assert_refused(finetune("--data", write_records("data.jsonl", records), *options), words)
