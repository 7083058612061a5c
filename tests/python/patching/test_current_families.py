"""Today's families, on each path that trains them, against the eager model with each sample in a row of its own."""

import copy
import functools

import pytest
import torch
from torch.utils._pytree import tree_map_only
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening, Trainer, TrainingArguments

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.errors import UsageError
from tinsmith.models.published import PUBLISHED
from tinsmith.models.scoring import Scorer

from support import sweep
from support.every_model import eager_twin, model_types
from support.families import assert_same, counting_ops, loss_and_gradients, padded_batch, patched_copy

_DENSE = {"attention", "rope", "rms_norm", "glu", "loss"}
_DELTA = _DENSE | {"linear_attention", "gated_norm"}
_GEMMA_MIXTURE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
# The type, the changes to its tiny configuration, and all that must be fused.
MODELS = {
    "qwen3_5": ("qwen3_5", {"towers": True}, _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe", {}, _DELTA | {"experts"}),
    "qwen3_moe": ("qwen3_moe", {}, _DENSE - {"glu"} | {"experts"}),
    "qwen3_vl": ("qwen3_vl", {}, _DENSE),
    "gemma4 with per-layer inputs": ("gemma4", {}, _DENSE),
    "gemma4 for text alone": ("gemma4_text", {}, _DENSE),
    "gemma4 with experts": ("gemma4", {"hidden_size_per_layer_input": 0, **_GEMMA_MIXTURE}, _DENSE | {"experts"}),
    "gemma4_unified": ("gemma4_unified", {}, _DENSE),
    "gpt_oss": ("gpt_oss", {}, _DENSE - {"glu"} | {"experts"}),
    "mistral3": ("mistral3", {}, _DENSE),
    "lfm2": ("lfm2", {}, _DENSE | {"linear_attention"}),
    "smollm3": ("smollm3", {}, _DENSE),
    "deepseek_v3": ("deepseek_v3", {}, _DENSE | {"experts"}),
    "nemotron_h": ("nemotron_h", {}, {"attention", "rms_norm", "experts", "loss"}),
    "granitemoehybrid": ("granitemoehybrid", {}, _DENSE | {"experts"}),
}
MAMBAS = ("nemotron_h", "granitemoehybrid")
TOLERANCE = 5e-5  # four layers of fp32 sums, relative to each tensor's largest value


@functools.cache
def eager_of(name):
    """The model, and its summed loss and gradients."""
    model_type, changes, _ = MODELS[name]
    eager = eager_twin(model_type, **changes)
    return eager, sweep.one_by_one(copy.deepcopy(eager))


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_packed_under_checkpoints_and_with_labels(name):
    (eager, alone), kinds = eager_of(name), MODELS[name][2]
    model = copy.deepcopy(eager)
    report = tinsmith.patch(model)
    assert {part.kind for part in report.fused} >= kinds
    assert not [part for part in report.left if part.kind in kinds and "visual" not in part.module], report
    assert Scorer(model).packs == (name not in MAMBAS)
    with counting_ops() as calls:
        found = loss_and_gradients(model, padded_batch())
    assert set(calls) == {"linear_cross_entropy" if kind == "loss" else kind for kind in kinds & _DENSE}
    assert sweep.largest_error(found, loss_and_gradients(copy.deepcopy(eager), padded_batch())) <= TOLERANCE
    if name not in MAMBAS:  # with a cache, under which transformers looks for no samples
        assert sweep.largest_error(sweep.padding_free(model), alone) <= TOLERANCE
    assert sweep.largest_error(sweep.as_finetune(model), alone) <= TOLERANCE


@pytest.mark.parametrize("name", PUBLISHED)
def test_at_its_published_size_all_is_fused_with_no_dense_mask_and_it_packs(name):
    model_type, sizes = PUBLISHED[name]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes), dtype=torch.bfloat16)
    assert not tinsmith.patch(model).left
    assert model.config._attn_implementation == "tinsmith"
    assert Scorer(model).packs


def marks_of(positions):
    starts = (positions[0] == 0).nonzero()[:, 0]
    bounds = torch.cat((starts, torch.tensor([positions.shape[1]]))).int()
    return {
        "three rows of positions": {"position_ids": positions.expand(3, -1, -1)},
        "four rows of positions": {"position_ids": positions.expand(4, -1, -1)},
        "cu_seq_lens_q": {"position_ids": None, "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds},
        "seq_idx": {"position_ids": None, "seq_idx": ((positions == 0).cumsum(1) - 1).int()},
    }


@pytest.mark.parametrize("way", marks_of(torch.zeros(1, 1)))
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl"])
def test_samples_stay_apart_however_they_are_marked(name, way):
    eager, alone = eager_of(name)
    found = sweep.padding_free(patched_copy(eager), **marks_of(sweep.positions_in_one_row())[way])
    assert sweep.largest_error(found, alone) <= TOLERANCE


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_trainers_padding_free_batches_train_a_hybrid_as_padded_ones_do(tmp_path):
    rows = [{"input_ids": sample.tolist()} for sample in sweep.samples()]
    options = {"per_device_train_batch_size": len(rows), "gradient_checkpointing": True, "save_strategy": "no"}
    arguments = TrainingArguments(tmp_path, max_steps=1, learning_rate=1.0, optim="sgd", use_cpu=True, **options)

    def padded(batch):
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in batch], batch_first=True)
        return {"input_ids": tokens, "labels": tokens.where(tokens > 0, -100)}

    def step(model, collator):
        before = copy.deepcopy(model.state_dict())
        Trainer(model, arguments, collator, rows).train()
        return {name: each - before[name] for name, each in model.state_dict().items()}

    eager = eager_of("lfm2")[0]
    found = step(patched_copy(eager), DataCollatorWithFlattening())
    assert sweep.largest_error(found, step(copy.deepcopy(eager), padded)) <= TOLERANCE


def test_an_image_starts_no_sample():
    eager = eager_of("qwen3_5")[0]
    axes = torch.tensor([[0, 0, 0, 0, 2, 3, 4], [0, 0, 1, 1, 2, 3, 4], [0, 1, 0, 1, 2, 3, 4]])[:, None]
    batch = {"input_ids": sweep.samples()[0][None, :7], "labels": sweep.samples()[0][None, :7], "position_ids": axes}
    assert_same(loss_and_gradients(patched_copy(eager), batch), loss_and_gradients(copy.deepcopy(eager), batch))


@pytest.mark.parametrize("name", MAMBAS)
def test_a_model_that_would_leak_refuses_packed_rows(name):
    with pytest.raises(UsageError, match="would see the one before it"):
        sweep.padding_free(patched_copy(eager_of(name)[0]))


def test_layers_that_share_keys_get_no_dense_mask(monkeypatch):
    eager = eager_of("gemma4 for text alone")[0]
    model, batch = patched_copy(eager).eval(), padded_batch("left")
    del batch["labels"]
    monkeypatch.setattr(tinsmith.models.patching.masks.CausalMask, "dense", None)
    for kept in (0, 1, 3):
        found, expected = (each(**batch, logits_to_keep=kept).logits[:, -3:] for each in (model, eager))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_type", ["deepseek_v4", "inkling2_text"], ids=["adds to its mask", "makes its sinks"])
def test_attention_that_only_looks_like_ours_gives_the_eager_results(model_type):
    if model_type not in model_types():
        pytest.skip("this transformers lacks it")
    eager = eager_twin(model_type)
    found, expected = (loss_and_gradients(each, padded_batch()) for each in (patched_copy(eager), eager))
    assert sweep.largest_error(found, expected) <= TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4 with experts", "deepseek_v3"])
def test_patching_and_packed_training_are_valid_on_mps(name, monkeypatch):
    monkeypatch.setattr(tinsmith.models.patching.probing, "_verdicts", {})
    model = copy.deepcopy(eager_of(name)[0])
    model.config.get_text_config().output_router_logits = True
    with tinsmith.use_backend("torch"), mps_audit() as report:
        assert not tinsmith.patch(model.to("mps")).left
        tokens = sweep.scored_batch(packed=Scorer(model).packs)
        Scorer(model).cross_entropy(tree_map_only(torch.Tensor, lambda each: each.to("mps"), tokens)).backward()
    assert not report.findings, report
