"""Experts on Tinsmith's ops, quantized or not and with LoRA or not, against transformers' loop and peft."""

import copy
import math
import pickle

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.errors import UsageError
from tinsmith.models.layer_names import quantized_layers
from tinsmith.models.loading import checkpoint_activations
from tinsmith.models.published import published_config
from tinsmith.nn.experts import OnKernels
from tinsmith.nn.instances import has_overrides
from tinsmith.ops.experts import Gate

from support.mixtures import (
    MIXTURES,
    TOKENS,
    assert_near,
    experts_of,
    is_stack,
    logits_of,
    loss_and_gradients,
    mixture,
    rounded_to,
)
from support.runners import CPU, REAL_GPUS, name_of

each_mixture = pytest.mark.parametrize("name", MIXTURES)
on_devices = pytest.mark.parametrize("runner", [CPU, *REAL_GPUS], ids=name_of, indirect=True)
ROUTING = ("expert_sort", "expert_matmul", "expert_combine", "expert_combine_backward")


def reasons(report):
    return [part.reason for part in (*report.fused, *report.left) if part.kind == "experts"]


def with_lora(model):
    """On the experts and on attention's output, with nothing left at zero."""
    stacks = {".".join(name.split(".")[-2:]) for name, _ in model.named_parameters() if is_stack(name)}
    config = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=["o_proj"], target_parameters=sorted(stacks), init_lora_weights=False
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return peft.get_peft_model(model, config)


@on_devices
@each_mixture
def test_full_training_matches_the_loop(runner, name):
    model = mixture(name).to(runner.device)
    assert set(reasons(tinsmith.patch(model))) == {""}
    gate = () if name == "nemotron_h" else ("expert_glu", "expert_glu_backward")
    with runner.running(*ROUTING, "expert_gradient", *gate), tinsmith.use_backend("auto"):
        got = loss_and_gradients(model)
    assert_near(got, loss_and_gradients(mixture(name)))


@on_devices
@each_mixture
def test_qlora_on_experts_matches_peft_on_dequantized_weights(runner, name):
    scheme = "int8" if name in ("mixtral", "deepseek_v3") else "nf4"
    model = tinsmith.quantize(mixture(name), scheme)
    names = list(quantized_layers(model))
    assert sum(map(is_stack, names)) == 2 * len(experts_of(model))
    assert not [each for each in names if "router" in each or "gate.weight" in each]
    model = with_lora(model).to(runner.device)
    tinsmith.patch(model)
    checkpoint_activations(model)
    with runner.running(*ROUTING, "expert_gradient"), tinsmith.use_backend("auto"):
        got = loss_and_gradients(model)
    assert_near(got, loss_and_gradients(with_lora(rounded_to(scheme, mixture(name), names))))


@on_devices
@pytest.mark.parametrize("scheme", [None, "nf4"])
def test_a_checkpoint_leaves_out_the_last_matmul_of_frozen_experts(runner, scheme):
    model = mixture("qwen3_moe") if scheme is None else tinsmith.quantize(mixture("qwen3_moe"), scheme)
    reference = rounded_to(scheme, mixture("qwen3_moe"), quantized_layers(model))
    for each in (model, reference):
        for name, parameter in each.named_parameters():
            parameter.requires_grad_("gate.weight" in name or "norm" in name)
    tinsmith.patch(model.to(runner.device))
    checkpoint_activations(model)
    with tinsmith.use_backend("auto"):
        loss_and_gradients(model)  # a GPU's self-tests count as launches
        model.zero_grad()
        before = runner.launches("expert_matmul")
        got = loss_and_gradients(model)
    assert runner.launches("expert_matmul") - before == 5 * len(experts_of(model))
    assert_near(got, loss_and_gradients(reference))


@pytest.mark.parametrize("order", ["lora, patch", "patch, lora", "lora, quantize"])
def test_lora_makes_no_merged_copy_of_the_experts(order, monkeypatch):
    model, reference = mixture("gpt_oss"), mixture("gpt_oss")
    for step in order.split(", "):
        if step == "patch":
            tinsmith.patch(model)
        else:
            model = with_lora(model) if step == "lora" else tinsmith.quantize(model, "nf4")
    names = [each.removeprefix("base_model.model.") for each in quantized_layers(model)]
    expected = loss_and_gradients(with_lora(rounded_to("nf4", reference, names)))
    monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization")
    assert_near(loss_and_gradients(model), expected)
    with model.disable_adapter():
        torch.testing.assert_close(logits_of(model), logits_of(rounded_to("nf4", mixture("gpt_oss"), names)))


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("merge", [tinsmith.merge, lambda model: model.merge_and_unload()], ids=["ours", "peft's"])
def test_a_merged_model_is_saved_for_transformers(name, merge, tmp_path):
    model = with_lora(tinsmith.quantize(mixture(name), "nf4"))
    expected = logits_of(model)
    merge(model).save_pretrained(tmp_path)
    loaded, report = type(mixture(name)).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_near({"logits": logits_of(loaded)}, {"logits": expected})


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "gpt-oss-20b"])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_experts_of_the_published_sizes_are_fused_with_their_gate(name, implementation):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(published_config(name), experts_implementation=implementation)
    experts = experts_of(model)[0]
    assert reasons(tinsmith.patch(experts)) == [""]
    gate = Gate(interleaved=True, linear=1.702, limit=7.0, offset=1.0) if name == "gpt-oss-20b" else Gate()
    assert has_overrides(experts, OnKernels(gate))


def test_another_activation_gets_the_routing_and_the_matmuls():
    models = mixture("qwen3_moe"), mixture("qwen3_moe")
    for experts in (each for model in models for each in experts_of(model)):
        experts.act_fn = torch.nn.GELU()  # which is within 5e-4 of the form that is fused
    assert set(reasons(tinsmith.patch(models[0]))) == {""}
    before = CPU.launches("expert_glu")
    with CPU.running(*ROUTING):
        assert_near(*map(loss_and_gradients, models))
    assert CPU.launches("expert_glu") == before


def test_experts_with_other_maths_are_left_and_not_quantized():
    model = mixture("qwen3_moe")
    kind = type(experts_of(model)[0])

    class DoublingExperts(kind):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    experts_of(model)[0].__class__ = DoublingExperts
    assert sorted(map(bool, reasons(tinsmith.patch(model)))) == [False, True]
    assert sum(map(is_stack, quantized_layers(tinsmith.quantize(model, "int8")))) == 2


def test_decoding_a_token_at_a_time_gives_the_same_logits():
    model = tinsmith.quantize(mixture("qwen3_moe").eval(), "nf4")
    tinsmith.patch(model)
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    with CPU.running("expert_matmul"), torch.inference_mode():
        made = model.generate(TOKENS[:1], **options)
    reference = rounded_to("nf4", mixture("qwen3_moe"), quantized_layers(model))
    assert_near(
        {"logits": torch.cat(made.logits)}, {"logits": reference(made.sequences.clone()).logits[0, -4:-1].detach()}
    )


def test_quantized_experts_are_copied_cast_and_reloaded_as_their_bytes():
    model = tinsmith.quantize(mixture("gpt_oss"), "nf4")
    expected, state = logits_of(model), copy.deepcopy(model.state_dict())
    stacks = {name: each for name, each in state.items() if is_stack(name)}
    assert sum(each.nbytes for each in stacks.values()) < 0.53 * 2 * 4 * 3 * 64 * 128
    other = tinsmith.quantize(
        mixture("gpt_oss").apply(lambda part: [p.data.neg_() for p in part.parameters(False)]), "nf4"
    )
    other.load_state_dict(state)
    for each in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert logits_of(each).equal(expected)
    experts = experts_of(model.type(torch.bfloat16))[0]
    assert (experts.down_proj.dtype, experts.down_proj.shape) == (torch.bfloat16, (4, 128, 64))
    assert all(model.state_dict()[name].equal(each) for name, each in stacks.items())
    other.load_state_dict(mixture("gpt_oss").state_dict())
    assert not quantized_layers(other)
    assert_near({"logits": logits_of(other)}, {"logits": logits_of(mixture("gpt_oss"))})


def test_skip_leaves_the_experts_and_a_weight_that_is_not_finite_changes_nothing():
    assert not any(map(is_stack, quantized_layers(tinsmith.quantize(mixture("mixtral"), "nf4", skip=["experts"]))))
    model = mixture("mixtral")
    experts_of(model)[1].down_proj.data[3, 0, 0] = math.nan
    with pytest.raises(UsageError, match=r"layers\.1\.mlp\.experts\.down_proj: a weight that holds NaN"):
        tinsmith.quantize(model, "nf4")
    assert not quantized_layers(model)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_bf16_qlora_passes_the_mps_audit(name):
    model = with_lora(tinsmith.quantize(mixture(name).to(torch.bfloat16), "nf4"))
    tinsmith.patch(model)
    with mps_audit() as report:
        assert loss_and_gradients(model)["loss"].isfinite()
    assert not report.findings
