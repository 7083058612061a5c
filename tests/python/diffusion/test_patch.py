import copy
import importlib
import inspect
import pickle
import pkgutil
from unittest import mock

import diffusers
import peft
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.diffusion.dispatch import redirected_methods
from tinsmith.ops.attention import portable

from support import pipelines, runners

TRANSFORMERS = ("flux", "flux2", "z_image", "qwen_image")
ARCHITECTURES = ("sd", "sdxl", *TRANSFORMERS)


def built(family, device="cpu"):
    torch.manual_seed(0)
    return pipelines.denoiser(family).to(device)


def loss_and_gradients(model, inputs):
    loss = torch.stack(list(model(**inputs).sample)).float().square().mean()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return loss, torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained, materialize_grads=True)])


def assert_same(model, reference, inputs):
    torch.testing.assert_close(
        loss_and_gradients(model, inputs), loss_and_gradients(reference, inputs), rtol=1e-4, atol=1e-5
    )


def runs_our_attention(model, inputs):
    """In every attention layer."""
    with tinsmith.use_backend("torch"), mock.patch.object(portable, "forward", wraps=portable.forward) as ours:
        model(**inputs)
    return ours.call_count == len(model.attn_processors)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_loss_and_gradients_match_the_unpatched_model(family, runner):
    reference = built(family, runner.device)
    model = copy.deepcopy(reference)
    report = tinsmith.patch(model)
    model.enable_gradient_checkpointing()
    assert not report.left
    # On the CPU, attention is torch's own kernel.
    kernels = ["rope", "rms_norm"] * (family in TRANSFORMERS) + ["attention"] * (runner.counted_as != "cpu")
    with runner.running(*kernels), torch.backends.cudnn.flags(enabled=False):
        assert_same(model, reference, pipelines.denoiser_inputs(family, runner.device))


@pytest.mark.parametrize("device", runners.DEVICES)
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_in_bf16_they_are_as_near_to_fp32_as_the_unpatched_models(family, device):
    """By default a card's attention is cuDNN's, which only takes 16 bits, and keeps its plans from block to block."""
    plain = built(family, device).bfloat16()
    model, exact = copy.deepcopy(plain), copy.deepcopy(plain).float()
    tinsmith.patch(model)
    model.enable_gradient_checkpointing()
    inputs = pipelines.denoiser_inputs(family, device, torch.bfloat16)
    _, expected = loss_and_gradients(exact, tree_map_only(torch.Tensor, torch.Tensor.float, inputs))
    with sdpa_kernel(SDPBackend.MATH):
        allowed = 1.5 * (loss_and_gradients(plain, inputs)[1] - expected).norm()
    assert (loss_and_gradients(model, inputs)[1] - expected).norm() < allowed


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_an_adapters_gradients_match_on_one_image(family):
    """There a modulation is the weight of its norm, and the gates are frozen."""
    inputs = pipelines.denoiser_inputs(family)
    inputs |= {name: each[:1] for name, each in inputs.items() if len(each) == 2}
    reference = built(family)
    reference.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v", "to_out.0"], init_lora_weights=False))
    model = copy.deepcopy(reference)
    tinsmith.patch(model)
    model.enable_gradient_checkpointing()
    assert_same(model, reference, inputs)


def test_every_transformer_that_uses_the_dispatcher_has_its_calls_redirected():
    package, callers = diffusers.models.transformers, []
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        kinds = [each for each in vars(importlib.import_module(found.name)).values() if inspect.isclass(each)]
        for kind in (each for each in kinds if each.__module__ == found.name):
            functions = (inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each))
            callers += [
                (kind, each.__name__) for each in functions if "dispatch_attention_fn" in each.__code__.co_names
            ]
    assert len(callers) > 40
    assert [(kind, name) for kind, name in callers if name not in redirected_methods(kind)] == []


def test_a_transformer_of_no_family_runs_on_our_attention():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 16, "num_layers": 1, "freq_dim": 8}
    reference = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, text_dim=8, **sizes)
    inputs = {"hidden_states": torch.randn(1, 4, 2, 4, 4), "encoder_hidden_states": torch.randn(1, 3, 8)}
    inputs["timestep"] = torch.tensor([500])
    model = copy.deepcopy(reference)
    assert not tinsmith.patch(model).left
    assert runs_our_attention(model, inputs)
    assert_same(model, reference, inputs)


@pytest.mark.parametrize("family", ["sd", "flux"])
def test_a_patched_model_compiles_whole(family):
    model, inputs = built(family), pipelines.denoiser_inputs(family)
    expected = model(**inputs).sample
    tinsmith.patch(model)
    compiled = torch.compile(model, backend="eager", fullgraph=torch.__version__ >= "2.14")
    torch.testing.assert_close(compiled(**inputs).sample, expected)


def test_a_vae_matches_and_other_instances_are_untouched():
    reference, images = pipelines.vae(), torch.rand(2, 3, 16, 24)
    model = copy.deepcopy(reference)
    assert str(tinsmith.patch(model)) == "fused: attention (2)"
    torch.testing.assert_close(model(images).sample, reference(images).sample)
    assert runs_our_attention(model, {"sample": images})
    assert not runs_our_attention(reference, {"sample": images})


@pytest.mark.parametrize("change", ["fuse_qkv_projections", "set_default_attn_processor", "set_attention_slice"])
def test_processors_that_are_set_later_run_on_our_attention_too(change):
    reference, inputs = built("sd"), pipelines.denoiser_inputs("sd")
    inputs["encoder_attention_mask"] = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
    model = copy.deepcopy(reference)
    tinsmith.patch(model)
    getattr(model, change)()
    assert runs_our_attention(model, inputs)
    torch.testing.assert_close(model(**inputs).sample, reference(**inputs).sample)


def test_flux_honours_a_mask_over_the_keys():
    reference, inputs = built("flux"), pipelines.denoiser_inputs("flux")
    inputs["joint_attention_kwargs"] = {"attention_mask": torch.arange(34).view(2, 17) % 5 > 0}
    model = copy.deepcopy(reference)
    tinsmith.patch(model)
    assert_same(model, reference, inputs)


def test_an_unknown_processor_is_left_and_reported():
    class Halving(AttnProcessor2_0):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs) / 2

    reference = built("sd")
    reference.mid_block.attentions[0].transformer_blocks[0].attn1.set_processor(Halving())
    model = copy.deepcopy(reference)
    (left,) = tinsmith.patch(model).left
    assert "Halving" in left.reason
    assert_same(model, reference, pipelines.denoiser_inputs("sd"))


@pytest.mark.parametrize("family", ["sd", "flux"])
def test_adapters_on_attention_get_their_gradients(family):
    model, reference = built(family), built(family)
    tinsmith.patch(model)
    for each in (model, reference):
        torch.manual_seed(2)
        each.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False))
    assert_same(model, reference, pipelines.denoiser_inputs(family))


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_a_transformer_passes_the_audit_only_when_patched(family):
    model, inputs = built(family).bfloat16(), pipelines.denoiser_inputs(family, dtype=torch.bfloat16)
    with mps_audit() as before:
        loss_and_gradients(model, inputs)
    tinsmith.patch(model)
    with mps_audit() as after:
        loss_and_gradients(model, inputs)
    assert ("float64" if "flux" in family else "stored-scores") in {finding.kind for finding in before.findings}
    assert not after.findings, after


def test_a_whole_pipeline_is_patched_and_still_saves_and_pickles(tmp_path):
    pipeline, inputs = pipelines.pipeline("flux"), pipelines.denoiser_inputs("flux")
    report = tinsmith.patch(pipeline)
    owners = {part.module.split(".")[0] for part in report.fused if part.kind == "attention"}
    assert owners >= {"vae", "text_encoder", "transformer"}
    assert tinsmith.patch(pipeline) == report
    pipeline.save_pretrained(tmp_path)
    expected = pipeline.transformer(**inputs).sample
    torch.testing.assert_close(type(pipeline).from_pretrained(tmp_path).transformer(**inputs).sample, expected)
    assert torch.equal(pickle.loads(pickle.dumps(pipeline.transformer))(**inputs).sample, expected)
