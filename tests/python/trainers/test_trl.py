"""trl's trainers take the same steps on a patched model as on the eager one."""

import copy

import datasets
import pytest
import torch
import trl

from support.families import counting_ops, eager_model, patched_copy
from support.tiny_model import tiny_tokenizer

ANSWERS = {"bronze": "Copper and tin.", "brass": "Copper and zinc.", "steel": "Iron.", "solder": "Tin, and often lead."}
PROMPTS = [f"What is {name}? " for name in ANSWERS]


def sft(model, shared, **options):
    data = datasets.Dataset.from_dict({"prompt": PROMPTS, "completion": list(ANSWERS.values())})
    return trl.SFTTrainer(
        model, trl.SFTConfig(**shared, **options), train_dataset=data, processing_class=tiny_tokenizer()
    )


def sft_reading_logits(model, shared):
    return sft(model, shared, loss_type="nll")


def dpo(model, shared):
    data = datasets.Dataset.from_dict({"prompt": PROMPTS, "chosen": list(ANSWERS.values()), "rejected": ["Wood."] * 4})
    reference, arguments = copy.deepcopy(model), trl.DPOConfig(**shared)
    return trl.DPOTrainer(model, reference, arguments, train_dataset=data, processing_class=tiny_tokenizer())


def grpo(model, shared):
    def reward(completion_ids, **_):
        return [sum(each) / 1000 for each in completion_ids]

    data = datasets.Dataset.from_dict({"prompt": PROMPTS})
    arguments = trl.GRPOConfig(
        **shared | {"per_device_train_batch_size": 4}, num_generations=2, max_completion_length=6
    )
    return trl.GRPOTrainer(model, reward, arguments, train_dataset=data, processing_class=tiny_tokenizer())


@pytest.mark.parametrize("make", [sft, sft_reading_logits, dpo, grpo])
def test_three_steps_match(tmp_path, make):
    shared = {
        "output_dir": tmp_path,
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
    }
    shared |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none", "logging_steps": 1}
    # Adam would blow the rounding errors of gradients near zero up to whole steps.
    shared |= {"optim": "sgd", "learning_rate": 0.1}

    def train(model):
        start = copy.deepcopy(model.state_dict())
        with torch.random.fork_rng():
            trainer = make(model, shared)
            trainer.train()
        logged = [(each["loss"], each["grad_norm"]) for each in trainer.state.log_history if "loss" in each]
        return torch.tensor(logged), {name: each - start[name] for name, each in model.state_dict().items()}

    eager = eager_model()
    with counting_ops() as calls:
        logged, changes = train(patched_copy(eager))
    expected_log, expected_changes = train(eager)
    assert calls.keys() >= {"attention", "rope", "rms_norm", "glu"}
    assert len(logged) == 3
    assert all(each.any() for each in expected_changes.values())
    torch.testing.assert_close(logged, expected_log)
    # A weight near 1 holds its change to 2^-23 in each step; the changes themselves are some thousandths.
    torch.testing.assert_close(changes, expected_changes, rtol=0, atol=3 * 2.0**-22)
