"""A model with quantized layers in the hands of peft and transformers."""

import copy

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import tinsmith
from tinsmith.nn.quantized import QuantizedLinear

from support.families import stir, tokens_of
from support.tiny_model import save_tiny_model, tiny_model


def logits(model):
    return model.eval()(tokens_of()).logits


def quantized_count(model):
    return sum(isinstance(each, QuantizedLinear) for each in model.modules())


def trainer_of(model, folder):
    arguments = TrainingArguments(folder, max_steps=1, use_cpu=True, save_strategy="no", dataloader_pin_memory=False)
    return Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens_of()])


def test_trainer_refuses_one_without_an_adapter(tmp_path):
    loaded = tinsmith.from_pretrained(save_tiny_model(tmp_path / "base"), quantize="nf4", device="cpu")
    quantized = tinsmith.quantize(tiny_model(), "int8")
    for model in (loaded, copy.deepcopy(quantized).half().float()):
        with pytest.raises(ValueError, match="attach trainable adapters"):
            trainer_of(model, tmp_path)
    assert trainer_of(tinsmith.merge(quantized), tmp_path).train().global_step == 1


@pytest.mark.parametrize("quantized_first", [True, False])
@pytest.mark.parametrize("adapter", ["lora", "prompt"])
def test_trainer_takes_one_with_an_adapter(tmp_path, adapter, quantized_first):
    config = peft.LoraConfig() if adapter == "lora" else peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2)
    config.task_type = "CAUSAL_LM"
    model = peft.get_peft_model(tinsmith.quantize(tiny_model(), "nf4") if quantized_first else tiny_model(), config)
    tinsmith.quantize(model, "nf4", skip=["prompt_encoder"] * (adapter == "prompt"))
    trained = [(each, each.clone()) for each in model.parameters() if each.requires_grad]
    trainer_of(model, tmp_path).train()
    assert not all(torch.equal(*pair) for pair in trained)


@pytest.mark.parametrize("start", ["pissa", "olora"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_start_that_is_taken_out_of_the_weights_leaves_them_quantized(tmp_path, family, start):
    def adapted(model):
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=start))

    model = tinsmith.from_pretrained(save_tiny_model(tmp_path / "base", family), quantize="nf4", device="cpu")
    count = quantized_count(model)
    # peft's own way: start on plain weights, and quantize what is left of them.
    expected = tinsmith.quantize(adapted(tinsmith.merge(model)), "nf4")
    model = adapted(model)
    assert quantized_count(model) == count
    assert_close(logits(model), logits(expected))
    stir(model, "lora_").save_pretrained(tmp_path / "adapter")
    assert_close(logits(tinsmith.from_pretrained(tmp_path / "adapter", device="cpu")), logits(model))


@pytest.mark.parametrize(("family", "targets"), [("llama", "all-linear"), ("llama", ["q_proj"]), ("gpt2", ["c_fc"])])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_transformers_loads_what_peft_merged(tmp_path, family, targets):
    model = peft.get_peft_model(tinsmith.quantize(tiny_model(family), "nf4"), peft.LoraConfig(target_modules=targets))
    expected = logits(stir(model, "lora_"))
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected)
