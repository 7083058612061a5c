"""The documented way to use the optimizers with transformers' Trainer."""

import pytest
import torch
import transformers
from accelerate import Accelerator

from tinsmith.errors import UsageError
from tinsmith.optim import AdamW, AdamW8bit, step_in_backward

from support.adam import assert_same_state
from support.runners import CPU


def make_trainer(folder, **options):
    config = transformers.LlamaConfig(
        vocab_size=96, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    data = [{"input_ids": row, "labels": row} for row in torch.randint(96, (8, 12))]
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, learning_rate=1e-2, per_device_train_batch_size=2, use_cpu=True, **options
    )
    optimizer = AdamW8bit(model.parameters(), lr=arguments.learning_rate, weight_decay=0.0)
    return transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))


def train(folder, checkpoint=None, *, in_backward=False, **options):
    trainer = make_trainer(folder, **options)
    model, optimizer = trainer.model, trainer.optimizer
    if in_backward:
        step_in_backward(optimizer)
    with CPU.running("adam"):
        trainer.train(resume_from_checkpoint=checkpoint)
    return model, optimizer


def test_a_resumed_trainer_repeats_the_unbroken_run(tmp_path):
    with torch.random.fork_rng():
        model, optimizer = train(tmp_path / "whole")
        resumed, resumed_optimizer = train(tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-2"))
    assert optimizer.param_groups[0]["initial_lr"] == 1e-2
    assert optimizer.state[model.lm_head.weight]["step"] == 4
    assert all(map(torch.equal, model.parameters(), resumed.parameters()))
    assert_same_state(optimizer.state_dict(), resumed_optimizer.state_dict())


def test_the_recipe_trains_as_trainer_does_and_resumes_its_checkpoint(tmp_path):
    def weights_after(ours, checkpoint=None):
        given = make_trainer(tmp_path / str(ours), weight_decay=0.5, adam_beta2=0.9, adam_epsilon=1e-3)
        model, arguments = given.model.float(), given.args
        betas = arguments.adam_beta1, arguments.adam_beta2
        options = {"lr": arguments.learning_rate, "betas": betas, "eps": arguments.adam_epsilon, "state_bits": 32}
        built = (AdamW, options) if ours else None
        trainer = transformers.Trainer(
            model, arguments, train_dataset=given.train_dataset, optimizer_cls_and_kwargs=built
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        return model.state_dict()

    with torch.random.fork_rng():
        expected = weights_after(False)
        for checkpoint in (None, str(tmp_path / "False" / "checkpoint-2")):
            torch.testing.assert_close(weights_after(True, checkpoint), expected)


def test_stepping_in_backward_changes_nothing_but_the_memory(tmp_path):
    options = {"max_grad_norm": 0, "save_strategy": "no"}
    with torch.random.fork_rng():
        plain, early = (train(tmp_path, in_backward=each, **options)[0] for each in (False, True))
    assert all(map(torch.equal, plain.parameters(), early.parameters()))


def test_trainers_accumulation_is_refused_before_any_step_in_backward(tmp_path):
    with torch.random.fork_rng():
        trainer = make_trainer(tmp_path, gradient_accumulation_steps=2)
        step_in_backward(trainer.optimizer)
        try:
            with pytest.raises(UsageError, match="gradient_accumulation_steps"):
                trainer.train()
        finally:
            trainer.accelerator.gradient_state._reset_state()  # which all accelerators share
    assert not trainer.optimizer.state


def test_so_is_accelerates_loss_scaling():
    accelerator, weights = Accelerator(), torch.nn.Parameter(torch.zeros(3))
    accelerator.scaler = torch.amp.GradScaler("cpu")  # which it makes by itself only for a GPU
    optimizer = accelerator.prepare(AdamW8bit([weights]))
    step_in_backward(optimizer)
    with pytest.raises(UsageError, match="GradScaler"):
        accelerator.backward(weights.sum())
    assert not weights.any()
